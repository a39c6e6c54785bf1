"""The dialect under `/v1`, which llama-stack-client 0.2.12 speaks."""

from typing import Literal

from pydantic import Field, model_validator

from xtrain_dagster.apps.api import wire
from xtrain_dagster.apps.api.datasets import Datasets
from xtrain_dagster.apps.api.settings import ApiSettings
from xtrain_dagster.apps.api.training_request import INSTRUCT_COLUMNS, TrainingRequest
from xtrain_dagster.base.errors import UsageError

PRECISIONS = {"bf16": "bfloat16", "fp16": "float16", "fp32": "float32"}
NO_FOLDER = (None, "", "null")
"""Upstream's own examples send the word."""


class DataConfig(wire.Body):
    dataset_id: wire.Name
    batch_size: wire.Count
    shuffle: bool | None = None
    data_format: Literal["instruct", "dialog"] = "dialog"
    validation_dataset_id: wire.Name | None = None
    packed: bool | None = None
    train_on_input: bool | None = None


class OptimizerConfig(wire.OptimizerRequest):
    num_warmup_steps: int | None = Field(default=None, ge=0, le=10**9)


class TrainingConfig(wire.Body):
    n_epochs: wire.Epochs
    max_steps_per_epoch: wire.Count | None = None
    gradient_accumulation_steps: wire.Count | None = None
    max_validation_steps: int | None = None
    dtype: Literal["bf16", "fp16", "fp32", "bfloat16", "float16", "float32"] | None = None
    data_config: DataConfig
    optimizer_config: OptimizerConfig | None = None
    efficiency_config: wire.Efficiency | None = None


class LoraConfig(wire.LoraRequest):
    type: Literal["LoRA"] = "LoRA"
    use_dora: bool | None = None
    quantize_base: bool | None = None

    @model_validator(mode="before")
    @classmethod
    def _is_not_qat(cls, config: object) -> object:
        if isinstance(config, dict) and config.get("type") == "QAT":
            raise ValueError("quantization-aware training is not supported. Use the type LoRA")
        return config


class V1Submission(wire.JobSubmission):
    training_config: TrainingConfig

    def _common(
        self, model: str, field: str, settings: ApiSettings, *, supervised: bool
    ) -> TrainingRequest:
        request, config, at = TrainingRequest(model, field), self.training_config, "training_config"
        request.set("train.schedule.epochs", config.n_epochs, f"{at}.n_epochs")
        steps, accumulated = config.max_steps_per_epoch, config.gradient_accumulation_steps
        request.set("train.schedule.max_steps_per_epoch", steps, f"{at}.max_steps_per_epoch")
        request.set("train.batch.grad_accum", accumulated, f"{at}.gradient_accumulation_steps")
        if config.dtype:
            request.set(
                "train.precision", PRECISIONS.get(config.dtype, config.dtype), f"{at}.dtype"
            )
        if config.max_validation_steps is not None:
            request.ignored[f"{at}.max_validation_steps"] = "all validation rows are always scored"
        if optimizer := config.optimizer_config:
            request.optimizer(optimizer, f"{at}.optimizer_config")
            warm_up = f"{at}.optimizer_config.num_warmup_steps"
            request.set("train.schedule.warmup_steps", optimizer.num_warmup_steps, warm_up)
        if config.efficiency_config:
            request.efficiency(config.efficiency_config, f"{at}.efficiency_config")
        _data(config.data_config, request, Datasets(settings), supervised=supervised)
        return request


class V1Sft(V1Submission):
    model: str | None = None
    checkpoint_dir: str | None = Field(default=None, description="Where to load the model from.")
    algorithm_config: LoraConfig | None = None

    def as_request(self, settings: ApiSettings) -> TrainingRequest:
        field = "model" if self.checkpoint_dir in NO_FOLDER else "checkpoint_dir"
        if not (model := self.model if field == "model" else self.checkpoint_dir):
            raise UsageError("Give model or checkpoint_dir: the weights to start from.")
        request = self._common(model, field, settings, supervised=True)
        if self.model and field != "model":
            request.ignored["model"] = "the weights come from checkpoint_dir"
        request.set("train.method.kind", _method(self.algorithm_config), "algorithm_config.type")
        if self.algorithm_config:
            request.adapter(self.algorithm_config)
        return request


class V1Dpo(V1Submission):
    finetuned_model: wire.Url
    algorithm_config: wire.DpoRequest = wire.DpoRequest()

    def as_request(self, settings: ApiSettings) -> TrainingRequest:
        request = self._common(self.finetuned_model, "finetuned_model", settings, supervised=False)
        request.dpo(self.algorithm_config)
        return request


def _method(config: LoraConfig | None) -> str:
    if config is None:
        return "full"
    if config.use_dora and config.quantize_base:
        raise UsageError("algorithm_config: choose use_dora or quantize_base, not both.")
    if config.use_dora:
        return "dora"
    return "qlora" if config.quantize_base else "lora"


def _data(
    config: DataConfig, request: TrainingRequest, datasets: Datasets, *, supervised: bool
) -> None:
    at = "training_config.data_config"
    for role, name in (("train", "dataset_id"), ("validation", "validation_dataset_id")):
        if identifier := getattr(config, name):
            request.sources[role] = datasets.source(identifier, f"{at}.{name}")
    request.set("train.batch.per_device", config.batch_size, f"{at}.batch_size")
    request.set("train.shuffle", config.shuffle, f"{at}.shuffle")
    if not supervised:
        for name in sorted({"data_format", "packed", "train_on_input"} & config.model_fields_set):
            request.ignored[f"{at}.{name}"] = "DPO trains on unpacked pairs of replies"
        return
    request.set("data.packing", config.packed, f"{at}.packed")
    request.set("train.train_on_input", config.train_on_input, f"{at}.train_on_input")
    # Rows without these columns are read in xtrain's own formats.
    is_dialog = config.data_format == "dialog"
    columns = {"messages": "dialog"} if is_dialog else INSTRUCT_COLUMNS
    request.set("data.columns", {**columns}, f"{at}.data_format")
