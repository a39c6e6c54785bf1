"""What evaluation depends on outside the recipe, checked and frozen before a run starts."""

import glob
import re
from importlib.metadata import version
from pathlib import Path

import yaml
from pydantic import JsonValue

from xtrain_dagster.base.errors import UsageError
from xtrain_dagster.base.files import files_under
from xtrain_dagster.base.hashing import hash_text, hash_value
from xtrain_dagster.base.record import Record
from xtrain_dagster.core.invocation import Invocation
from xtrain_dagster.core.stage import Pins
from xtrain_dagster.inference.programs import find_program
from xtrain_dagster.models.hub import local_folder
from xtrain_dagster.models.weights import Weights, keyed_dtype
from xtrain_dagster.personal_data.redaction import Redaction, redaction_identity
from xtrain_dagster.programs.llama_cpp import require_llama_cpp
from xtrain_dagster.programs.table import LLAMA_CPP
from xtrain_dagster.recipe.evaluation import Harness, Suite
from xtrain_dagster.recipe.functions import Code, function_file, pin_function
from xtrain_dagster.recipe.schema import Recipe
from xtrain_dagster.recipe.user_code import UserCode, read_code
from xtrain_dagster.stages.data.answer_schema import pin_answer_schema
from xtrain_dagster.stages.data.exclude_file import read_exclusions
from xtrain_dagster.stages.evaluate import catalog
from xtrain_dagster.stages.evaluate.checks import BASELINE, check_scoring
from xtrain_dagster.stages.evaluate.judging.pins import JudgePin, pin_judge

FILE_READERS = ("json", "csv", "parquet", "text", "arrow")
# The stock tasks that run code through `code_eval`, which the sandbox stands in for.
CODE_EVAL_TASKS = ("humaneval", "humaneval_infilling", "mbpp")
CHAT_FORMS = {"humaneval": "humaneval_instruct", "mbpp": "mbpp_instruct"}
"""A chat model fences its code, which the plain task fails whatever the code is."""


class SuitePin(Record):
    name: str
    metric: str
    path: Path | None = None
    """None for the rows of `data.test_split`."""
    sha256: str | None = None
    slices: tuple[str, ...] = ()
    transform: Code | None = None
    metric_file: Path | None = None
    metric_code: UserCode | None = None
    metric_sha256: str | None = None
    """Of its code, or of its rubric."""
    rubric: str | None = None
    answer_schema: str | None = None
    """For a suite with a `path`, whose rows are read under it."""

    def content(self) -> JsonValue:
        transform = [self.transform.reference, self.transform.digest] if self.transform else []
        schema = [hash_text(self.answer_schema)] if self.answer_schema else []
        return [self.sha256, self.metric, self.metric_sha256, [*self.slices], [*transform], *schema]


class HarnessPin(Record):
    name: str
    asked_as: str
    """The name in the recipe, which differs where a chat model gets the task's chat form."""
    folders: tuple[Path, ...]
    """Where its task files are, so that lm-eval need not index all the others."""
    data_dir: Path | None
    runs_code: bool
    digest: str
    """Of lm-eval's version, the user's task files and the local data."""


class ItemPins(Pins):
    suites: tuple[SuitePin, ...]
    harness: tuple[HarnessPin, ...]
    left_out: tuple[str, ...]
    """Default tasks that run code, without the consent for it."""
    excluded: tuple[str, ...] = ()
    redaction: Redaction | None = None

    @property
    def redacted(self) -> dict[str, JsonValue]:
        return {"what is redacted": redaction_identity(self.redaction)} if self.redaction else {}

    def content(self) -> dict[str, JsonValue]:
        return {
            **self.redacted,
            **{f"suite {s.name}": s.content() for s in self.suites},
            **{f"task {task.name}": task.digest for task in self.harness},
            "tasks left out": list(self.left_out),
            "the excluded rows": hash_value(self.excluded),
        }


class ScorePins(Pins):
    items: ItemPins
    base: Weights
    baseline: Weights
    vllm: Path | None
    """The program, where it does the scoring."""
    device: str
    dtype: str
    supervised: bool
    """Validation loss is a task only then."""
    chat: bool
    """Whether lm-eval's tasks go through the chat template."""
    judge: JudgePin | None = None

    @property
    def engine(self) -> str:
        """For any but GGUF weights."""
        return "vllm" if self.vllm else "transformers"

    def engine_of(self, weights: Weights) -> str:
        if weights.gguf:
            return f"{LLAMA_CPP} {require_llama_cpp(f'Scoring {weights.name}').version}"
        return self.engine

    def content(self) -> dict[str, JsonValue]:
        # Its chat template decides which held-out rows are scored.
        base = {} if self.base == self.baseline else {"the base model": self.base.identity}
        return {
            **base,
            **self.items.redacted,
            **(self.judge.content() if self.judge else {}),
            "the baseline model": self.baseline.identity,
            "the scoring device": f"{self.engine} on {self.device} in {keyed_dtype(self.dtype)}",
            "validation loss counts": self.supervised,
            "scoring with the chat template": self.chat,
        }


def pin_items(invocation: Invocation) -> ItemPins:
    tasks, left_out = pin_tasks(invocation, invocation.recipe.eval.harness)
    suites = tuple(_pin_suite(invocation, suite) for suite in invocation.recipe.eval.suites)
    excluded = tuple(sorted(read_exclusions(invocation.file)))
    return ItemPins(
        suites=suites,
        harness=tasks,
        left_out=left_out,
        excluded=excluded,
        redaction=invocation.redaction,
    )


def pin_scoring(invocation: Invocation) -> ScorePins:
    recipe, on_gpu = invocation.recipe, invocation.device.torch_name == "cuda"
    named = recipe.eval.regression.baseline
    base = invocation.base_model()
    baseline = base if named in ("", recipe.model.name) else invocation.model(named, BASELINE)
    items, dtype = pin_items(invocation), scoring_dtype(invocation)
    vllm = find_program("vllm") if on_gpu else None
    check_scoring(invocation, baseline, dtype, vllm)
    return ScorePins(
        items=items,
        base=base,
        baseline=baseline,
        vllm=vllm,
        device=invocation.device.kind,
        dtype=dtype,
        supervised=recipe.train.is_supervised,
        chat=_is_chat(invocation),
    )


def pin_marking(invocation: Invocation) -> ScorePins:
    """For a stage that may ask the judge."""
    return pin_scoring(invocation).model_copy(update={"judge": pin_judge(invocation)})


def scoring_dtype(invocation: Invocation) -> str:
    return float_dtype(invocation.recipe) if invocation.device.torch_name == "cuda" else "float32"


def float_dtype(recipe: Recipe) -> str:
    """The model's own type, unless that is a quantized one."""
    return recipe.model.torch_dtype if "float" in recipe.model.torch_dtype else "bfloat16"


def metric_place(metric: str, suite: str) -> str:
    return f"eval.suites: the metric {metric} of suite {suite}"


def _is_chat(invocation: Invocation) -> bool:
    if invocation.recipe.train.method.kind != "cpt":
        return True
    folder = local_folder(invocation.base_model(), with_tensors=False)
    config = folder / "tokenizer_config.json"
    return bool(
        invocation.recipe.model.chat_template
        or (folder / "chat_template.jinja").is_file()
        or (config.is_file() and re.search(rb'"chat_template":\s*["\[]', config.read_bytes()))
    )


def _pin_suite(invocation: Invocation, suite: Suite) -> SuitePin:
    path = suite.path and invocation.file.resolve(suite.path)
    sha256 = transform = module = code = None
    if path and not path.is_file():
        raise UsageError(f"eval.suites: suite {suite.name} has no file {path}. Check its path.")
    if ":" in suite.metric:
        place = metric_place(suite.metric, suite.name)
        module = function_file(suite.metric, invocation.file, place)
        code = read_code(suite.metric, module, place)
    if path:
        try:
            (sha256,) = invocation.store.digests([path])
        except OSError as error:
            raise UsageError(f"eval.suites: cannot read {path}: {error.strerror}.") from None
        if suite.transform and (name := invocation.recipe.data.transform):
            transform = pin_function(name, "data.transform", invocation.file)
    return SuitePin(
        name=suite.name,
        metric=suite.metric,
        path=path,
        sha256=sha256,
        slices=suite.slices,
        transform=transform,
        metric_file=module,
        metric_code=code,
        metric_sha256=code.digest if code else suite.rubric and hash_text(suite.rubric),
        rubric=suite.rubric,
        answer_schema=pin_answer_schema(invocation.file) if path else None,
    )


def pin_tasks(
    invocation: Invocation, harness: Harness
) -> tuple[tuple[HarnessPin, ...], tuple[str, ...]]:
    """The tasks' pins, and the names of those that are left out."""
    if not harness.tasks:
        return (), ()
    code_allowed = (
        invocation.recipe.eval.harness.allow_code_execution or invocation.allow_code_execution
    )
    data_dir = _folder(invocation, harness.data_dir, "data_dir")
    own_folder = _folder(invocation, harness.include_path, "include_path")
    known = catalog.stock_catalog(invocation.store.cache_folder("tasks"))
    if own_folder:
        known = known | catalog.read_catalog(own_folder)
    pins, left_out = [], []
    for asked_as in harness.tasks:
        name, parts = asked_as, catalog.definitions(asked_as, known)
        runs_code = any(part.runs_code for part in parts)
        if runs_code and not code_allowed:
            if "tasks" in harness.model_fields_set:
                raise UsageError(
                    f"{catalog.FIELD}: {name} runs the code that a model writes. To consent, set "
                    "eval.harness.allow_code_execution: true or pass --allow-code-execution."
                )
            left_out.append(name)
            continue
        if name in CHAT_FORMS and not parts[0].is_own and _is_chat(invocation):
            name = CHAT_FORMS[name]
            parts = catalog.definitions(name, known)
        if unsafe := [part for part in parts if _runs_code_itself(part)]:
            raise UsageError(
                f"{catalog.FIELD}: {name} would run generated code outside xtrain's sandbox, "
                f"with the run's secrets ({unsafe[0].file}). Use humaneval or mbpp."
            )
        stock = {Path(part.file).parent for part in parts if part.file and not part.is_own}
        folders, files = [catalog.stock_folder() / each for each in sorted(stock)], []
        if own_folder and any(part.is_own for part in parts):
            folders.append(own_folder)
            files += [file for file in files_under(own_folder) if file.suffix != ".pyc"]
        for dataset, patterns in dict.fromkeys((p.dataset, p.data_files) for p in parts):
            files += _data_files(name, dataset, patterns, data_dir)
        pin = HarnessPin(
            name=name,
            asked_as=asked_as,
            folders=tuple(folders),
            data_dir=data_dir,
            runs_code=runs_code,
            digest=hash_value([version("lm_eval"), invocation.store.digests(files)]),
        )
        pins.append(pin)
    return tuple(pins), tuple(left_out)


def _runs_code_itself(task: catalog.Definition) -> bool:
    """Among stock tasks. A user's own task files are code that the user chose to run."""
    is_stock_code = task.runs_code and not task.is_own
    return is_stock_code and Path(task.file or "").parts[0] not in CODE_EVAL_TASKS


def _folder(invocation: Invocation, path: Path | None, field: str) -> Path | None:
    folder = path and invocation.file.resolve(path)
    if folder and not folder.is_dir():
        raise UsageError(f"eval.harness.{field}: {folder} is not a folder. Check the path.")
    return folder


def _data_files(
    task: str, dataset: str | None, patterns: tuple[str, ...], data_dir: Path | None
) -> list[Path]:
    """The local files that `datasets` will read for a task; none for a data set on the Hub."""
    root, files = data_dir or Path.cwd(), []
    if dataset and (root / dataset).is_dir():
        root /= dataset
        files = files_under(root)
        patterns += _card_patterns(root / "README.md")
    elif dataset and data_dir and dataset not in FILE_READERS:
        raise UsageError(f"eval.harness.data_dir: task {task} needs the folder {root / dataset}.")
    for pattern in patterns:
        found = [root / name for name in sorted(glob.glob(pattern, root_dir=root, recursive=True))]
        if not found and dataset in FILE_READERS and "://" not in pattern:
            raise UsageError(
                f"{catalog.FIELD}: task {task} reads {root / pattern}, which is absent."
            )
        files += [path for path in found if path.is_file()]
    return files


def _card_patterns(card: Path) -> tuple[str, ...]:
    """A data set's card may point at files outside its folder."""
    header = re.match(rb"---\r?\n(.*?)\n---", card.read_bytes(), re.S) if card.is_file() else None
    if not header or b".." not in header[1]:
        return ()
    return tuple(text for text in catalog.strings_in(yaml.safe_load(header[1])) if "../" in text)
