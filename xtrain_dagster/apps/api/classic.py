"""The dialect of September 2024, which llama-stack-client 0.0.35 speaks."""

from typing import Literal

from pydantic import Field, JsonValue, ValidationInfo, field_validator

from xtrain_dagster.apps.api import wire
from xtrain_dagster.apps.api.settings import ApiSettings
from xtrain_dagster.apps.api.sources import source_at
from xtrain_dagster.apps.api.training_request import INSTRUCT_COLUMNS, TrainingRequest
from xtrain_dagster.base.errors import UsageError
from xtrain_dagster.stages.data.columns import KNOWN
from xtrain_dagster.stages.data.values import column_name

Columns = dict[wire.Name, Literal["dialog", "text", "media", "number", "json"]]


class TrainEvalDataset(wire.Body):
    columns: Columns = {}
    content_url: wire.Url
    metadata: dict[str, JsonValue] | None = None


class ClassicOptimizer(wire.OptimizerRequest):
    lr_min: float | None = Field(default=None, ge=0)


class ClassicTraining(wire.Efficiency):
    n_epochs: wire.Epochs
    batch_size: wire.Count
    shuffle: bool | None = None
    n_iters: wire.Count | None = None


class ClassicSubmission(wire.JobSubmission):
    dataset: TrainEvalDataset
    validation_dataset: TrainEvalDataset | None = None
    optimizer_config: ClassicOptimizer
    training_config: ClassicTraining

    def _common(self, model: str, field: str, settings: ApiSettings) -> TrainingRequest:
        request = TrainingRequest(model, field)
        optimizer, training = self.optimizer_config, self.training_config
        if (optimizer.lr_min or 0) > optimizer.lr:
            raise UsageError("optimizer_config.lr_min is above lr. It is the rate to decay to.")
        request.optimizer(optimizer, "optimizer_config")
        request.set("train.optimizer.lr_min", optimizer.lr_min, "optimizer_config.lr_min")
        request.efficiency(training, "training_config")
        request.set("train.schedule.epochs", training.n_epochs, "training_config.n_epochs")
        request.set("train.schedule.max_steps", training.n_iters, "training_config.n_iters")
        request.set("train.batch.per_device", training.batch_size, "training_config.batch_size")
        request.set("train.shuffle", training.shuffle, "training_config.shuffle")
        columns: dict[str, JsonValue] = {}
        for role, at, dataset in (
            ("train", "dataset", self.dataset),
            ("validation", "validation_dataset", self.validation_dataset),
        ):
            if dataset is not None:
                request.sources[role] = source_at(
                    dataset.content_url, f"{at}.content_url", settings
                )
                _map_columns(dataset, at, columns, request)
        request.set("data.columns", columns or None, "dataset.columns")
        return request


class ClassicSft(ClassicSubmission):
    model: str
    algorithm: Literal["full", "lora", "qlora", "dora"]
    algorithm_config: wire.LoraRequest | None = None

    @field_validator("algorithm_config", mode="before")
    @classmethod
    def _full_needs_no_adapter(cls, config: object, info: ValidationInfo) -> object:
        """The clients demand one even then, so callers send anything, such as a rank of 0."""
        return None if info.data.get("algorithm") == "full" else config

    def as_request(self, settings: ApiSettings) -> TrainingRequest:
        request = self._common(self.model, "model", settings)
        request.set("train.method.kind", self.algorithm, "algorithm")
        if self.algorithm == "full":
            if "algorithm_config" in self.model_fields_set:
                request.ignored["algorithm_config"] = "the algorithm full trains no adapter"
        elif self.algorithm_config is None:
            raise UsageError(f"algorithm_config is required for the algorithm {self.algorithm}.")
        else:
            request.adapter(self.algorithm_config)
        return request


class ClassicDpo(ClassicSubmission):
    finetuned_model: wire.Url
    algorithm: Literal["dpo"] = "dpo"
    algorithm_config: wire.DpoRequest = wire.DpoRequest()

    def as_request(self, settings: ApiSettings) -> TrainingRequest:
        request = self._common(self.finetuned_model, "finetuned_model", settings)
        request.dpo(self.algorithm_config)
        return request


def _map_columns(
    dataset: TrainEvalDataset, at: str, columns: dict[str, JsonValue], request: TrainingRequest
) -> None:
    """A column of the type `dialog` holds the turns. Any other is read if its name is known."""
    if dataset.metadata:
        request.ignored[f"{at}.metadata"] = "training does not read it"
    upstream = {theirs: ours for ours, theirs in INSTRUCT_COLUMNS.items()}
    for name, kind in dataset.columns.items():
        ours = upstream.get(name, "messages" if kind == "dialog" else None)
        if kind == "media":
            request.ignored[f"{at}.columns.{name}"] = "xtrain trains on text"
        elif column_name(name) in {*KNOWN, "tools"}:
            continue
        elif ours is None:
            request.ignored[f"{at}.columns.{name}"] = "no row format has a column of this name"
        elif columns.setdefault(ours, name) != name:
            raise UsageError(
                f"{at}.columns: {columns[ours]} and {name} are both dialogs. Both data sets must "
                "hold their turns in one column, of the same name."
            )
