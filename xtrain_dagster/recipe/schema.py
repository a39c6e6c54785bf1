"""The whole recipe, and the sections that every stage may read."""

from contextlib import suppress
from pathlib import Path
from typing import Literal, Self

from pydantic import Field, JsonValue, ValidationError, field_validator, model_validator

from xtrain_dagster.recipe.automation import Automation
from xtrain_dagster.recipe.data import Data
from xtrain_dagster.recipe.evaluation import VALIDATION_LOSS, Eval, Quantize
from xtrain_dagster.recipe.predict import Predict
from xtrain_dagster.recipe.release import Publish, ReceiptSection, ServeSection
from xtrain_dagster.recipe.section import Section
from xtrain_dagster.recipe.teacher import Teacher
from xtrain_dagster.recipe.telemetry import Telemetry
from xtrain_dagster.recipe.train import Precision, Train

CARD_ARCHS = {"mi300x": "gfx942", "mi325x": "gfx942", "mi350x": "gfx950", "mi355x": "gfx950"}
ANY_DEVICE = ("local", "consumer_gpu")
LLAMA_CPP, DEFAULT_GGUF = "llama.cpp", "gguf_q8_0"


class Meta(Section):
    project: str = Field(min_length=1)
    """The project that owns the model."""
    run_name: str = Field(min_length=1)
    """The name the model is served under."""
    seed: int = Field(default=2048, ge=0)
    """Fixes the split, the order of the rows and the initial weights."""
    license: str | None = None
    """The licence that the model card states. Without it, the card states none."""
    description: str = ""
    """Published in the model card and the receipt."""


class Hardware(Section):
    name: Literal["mi300x", "mi325x", "mi350x", "mi355x", "consumer_gpu", "local"] = "mi300x"
    """If written, a run stops without this card. `local` and `consumer_gpu` accept any device."""
    gfx_arch: Literal[
        "gfx900",
        "gfx90c",
        "gfx942",
        "gfx950",
        "gfx1030",
        "gfx1100",
        "gfx1101",
        "gfx1102",
        "gfx1103",
    ] = "gfx942"
    """If written, a run stops without it. It is `gfx950` for `mi350x` and `mi355x`."""
    gpus: Literal[0, 1, 8, "auto"] = 1
    """Cards to train on, on each node. 0 is the CPU, and `auto` the whole training pool."""
    nodes: int = Field(default=1, ge=1, le=1024)
    """Machines that share one training run, on Kubernetes."""
    cpu_processes: int = Field(default=1, ge=1, le=256)
    """Processes that share training on the CPU, on each node. Each counts as a device."""
    wait_minutes: float = Field(default=360, ge=0, allow_inf_nan=False)
    """How long a stage waits for its cards before the run fails."""
    expected_hbm_gb: int = Field(default=192, ge=8)
    """Memory the card must have, less 10%."""

    @model_validator(mode="before")
    @classmethod
    def _architecture_follows_the_name(cls, fields: object) -> object:
        if not isinstance(fields, dict):
            return fields
        default = cls.model_fields["gfx_arch"].default
        arch = CARD_ARCHS.get(str(fields.get("name")), default)
        return fields if arch == default else {"gfx_arch": arch, **fields}

    @field_validator("gpus", mode="before")
    @classmethod
    def _refuse_uneven_subsets(cls, gpus: object) -> object:
        if gpus in (2, 4):
            raise ValueError(
                f"{gpus} GPUs are refused, because xGMI bandwidth is uneven within "
                "such a subset of a node. Use 0 (the CPU), 1, 8 or auto"
            )
        return gpus


class Autotune(Section):
    enabled: bool = True
    """Probe the model on the device before training."""
    plan_path: Path = Path("out/mindxtrain.tuned.yaml")
    """Gets a copy of the plan, relative to the working directory."""
    budget_seconds: int = Field(default=60, ge=10, le=600)
    """The most time the probes may take."""
    policy: Literal["aot_only"] = "aot_only"
    """Nothing tunes itself during training."""


class Model(Section):
    name: str
    """A Hub id (`hf://` rules out a folder), a model or adapter folder, or `release:<recipe>`."""
    revision: str | None = None
    """A Hub branch, tag or commit. The run resolves it to a commit."""
    attn_implementation: Literal["flash_attention_2", "sdpa", "eager"] = "flash_attention_2"
    """On a GPU in half precision, torch's own flash kernel if no other is installed. Otherwise
    `sdpa`, with a notice."""
    torch_dtype: Precision = "bfloat16"
    """The type the weights are held in, where the device does well in it."""
    trust_remote_code: bool = False
    """Allow the model's repository to run its own code."""
    chat_template: str | None = None
    """A Jinja template in place of the tokenizer's own."""
    chat_template_kwargs: dict[str, JsonValue] = {}
    """Template variables, such as `enable_thinking`, for training, evaluation and serving."""


def _written(section: object) -> dict[str, object] | None:
    """None for what is no section."""
    if isinstance(section, Section):
        return section.model_dump(exclude_unset=True)
    return section if isinstance(section, dict) else None


class Recipe(Section):
    meta: Meta
    hardware: Hardware = Hardware()
    autotune: Autotune = Autotune()
    model: Model
    data: Data
    teacher: Teacher | None = None
    """The model that writes rows for `data.generate`. A name alone stands for its `model`."""
    train: Train = Train()
    eval: Eval = Eval()
    quantize: Quantize = Quantize()
    serve: ServeSection = ServeSection()
    publish: Publish = Publish()
    predict: Predict | None = None
    """Rows for the live release to answer, as the asset `predictions`."""
    receipt: ReceiptSection = ReceiptSection()
    telemetry: Telemetry = Telemetry()
    automation: Automation = Automation()

    @model_validator(mode="before")
    @classmethod
    def _gguf_and_llama_cpp_imply_each_other(cls, fields: object) -> object:
        if not isinstance(fields, dict):
            return fields
        quantize, serve = _written(fields.get("quantize", {})), _written(fields.get("serve", {}))
        if quantize is None or serve is None:
            return fields
        if serve.get("backend") == LLAMA_CPP and "scheme" not in quantize:
            return fields | {"quantize": quantize | {"scheme": DEFAULT_GGUF}}
        with suppress(ValidationError):  # Its own section reports that.
            if "backend" not in serve and Quantize.model_validate(quantize).is_gguf:
                return fields | {"serve": serve | {"backend": LLAMA_CPP}}
        return fields

    @model_validator(mode="after")
    def _the_server_reads_the_weights(self) -> Self:
        if self.quantize.is_gguf and self.serve.backend != LLAMA_CPP:
            raise ValueError(
                f"serve.backend: a {self.quantize.scheme} release is scored and served with "
                f"{LLAMA_CPP}, not {self.serve.backend}. Remove serve.backend, or choose another "
                "quantize.scheme"
            )
        if self.serve.backend == LLAMA_CPP and not self.quantize.is_gguf:
            raise ValueError(
                f"serve.backend: {LLAMA_CPP} reads only GGUF, and the release would be "
                f"{self.quantize.applied_scheme or 'unquantized safetensors'}. Enable quantize "
                f"with the scheme {DEFAULT_GGUF}, gguf_q4_k_m, or gguf_f16 for 16-bit weights"
            )
        return self

    @model_validator(mode="after")
    def _held_out_rows_have_a_suite(self) -> Self:
        pathless = [suite.name for suite in self.eval.suites if suite.path is None]
        if pathless and not self.data.test_split:
            raise ValueError(f"eval.suites: {pathless[0]} needs a path, or else data.test_split")
        if self.data.test_split and not pathless:
            raise ValueError(
                "data.test_split holds out rows that no test uses. Add an entry without a path "
                "to eval.suites"
            )
        return self

    @model_validator(mode="after")
    def _generating_has_a_teacher(self) -> Self:
        if self.data.generate and not self.teacher:
            raise ValueError("data.generate needs a teacher: a model's name, or a url and a model")
        if self.teacher and not self.data.generate:
            raise ValueError("teacher has nothing to write. Set data.generate, or remove teacher")
        return self

    @model_validator(mode="after")
    def _what_is_written_is_used(self) -> Self:
        method = self.train.method.kind
        if self.data.generate and (method == "cpt" or not self.train.is_supervised):
            raise ValueError(
                f"data.generate writes conversations, which {method} does not train on. Set "
                "train.method.kind to lora, qlora, dora or full"
            )
        if self.teacher and self.teacher.examples is not None and not self.data.labels:
            raise ValueError(
                "teacher.examples are shown for each label. Set data.labels, or remove it"
            )
        return self

    @property
    def gates_on_validation(self) -> bool:
        """Whether validation loss, if there are rows for it, can refuse a model."""
        own = self.eval.regression.per_task.get(VALIDATION_LOSS)
        return self.train.is_supervised and own != "report_only"

    @property
    def wants_cards(self) -> bool:
        return self.hardware.gpus != 0 and self.train.backend != "trl_cpu"

    @property
    def names_a_card(self) -> bool:
        """Whether it asks for a certain card itself, and not just by default."""
        is_written = bool({"name", "gfx_arch"} & self.hardware.model_fields_set)
        return self.wants_cards and is_written and self.hardware.name not in ANY_DEVICE
