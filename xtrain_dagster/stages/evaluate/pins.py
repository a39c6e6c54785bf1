"""What evaluation depends on outside the recipe, checked and frozen before a run starts."""

import glob
import re
from collections.abc import Iterator
from importlib.metadata import version
from pathlib import Path

import yaml
from pydantic import JsonValue

from xtrain_dagster.base.errors import UsageError
from xtrain_dagster.base.files import files_under
from xtrain_dagster.base.hashing import hash_value
from xtrain_dagster.base.record import Record
from xtrain_dagster.core.invocation import Invocation
from xtrain_dagster.core.stage import Pins
from xtrain_dagster.inference.programs import find_program
from xtrain_dagster.models.hub import local_folder
from xtrain_dagster.models.weights import Weights
from xtrain_dagster.recipe.evaluation import Harness, Suite
from xtrain_dagster.recipe.functions import code_of, function_file
from xtrain_dagster.recipe.user_code import UserCode
from xtrain_dagster.stages.data.exclude_file import read_exclusions
from xtrain_dagster.stages.data.sources.pinned import Code
from xtrain_dagster.stages.data.transform import pin_transform
from xtrain_dagster.stages.evaluate import catalog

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

    def content(self) -> JsonValue:
        transform = [self.transform.reference, self.transform.digest] if self.transform else None
        return [self.sha256, self.metric, self.metric_sha256, [*self.slices], [*(transform or ())]]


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

    def content(self) -> dict[str, JsonValue]:
        return {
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

    @property
    def engine(self) -> str:
        return "vllm" if self.vllm else "transformers"

    def content(self) -> dict[str, JsonValue]:
        return {
            "the baseline model": self.baseline.identity,
            "the scoring device": f"{self.engine} on {self.device} in {self.dtype}",
            "validation loss counts": self.supervised,
            "scoring with the chat template": self.chat,
        }


def pin_items(invocation: Invocation) -> ItemPins:
    harness = invocation.recipe.eval.harness
    tasks, left_out = [], []
    for task in pin_tasks(invocation, harness) if harness.tasks else ():
        if isinstance(task, str):
            left_out.append(task)
        else:
            tasks.append(task)
    suites = tuple(_pin_suite(invocation, suite) for suite in invocation.recipe.eval.suites)
    excluded = tuple(sorted(read_exclusions(invocation.file)))
    return ItemPins(
        suites=suites, harness=tuple(tasks), left_out=tuple(left_out), excluded=excluded
    )


def pin_scoring(invocation: Invocation) -> ScorePins:
    recipe, on_gpu = invocation.recipe, invocation.device.kind in ("rocm", "cuda")
    named = recipe.eval.regression.baseline
    base = invocation.base_model()
    is_base = named in ("", recipe.model.name)
    return ScorePins(
        items=pin_items(invocation),
        base=base,
        baseline=base if is_base else invocation.model(named, "eval.regression.baseline"),
        vllm=find_program("vllm") if on_gpu else None,
        device=invocation.device.kind,
        dtype=scoring_dtype(invocation),
        supervised=recipe.train.is_supervised,
        chat=_is_chat(invocation),
    )


def scoring_dtype(invocation: Invocation) -> str:
    if invocation.device.kind not in ("rocm", "cuda"):
        return "float32"
    held_in = invocation.recipe.model.torch_dtype
    return held_in if "float" in held_in else "bfloat16"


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
    def digest(path: Path | None) -> str | None:
        try:
            return invocation.store.digests([path])[0] if path else None
        except OSError as error:
            raise UsageError(f"eval.suites: cannot read {path}: {error.strerror}.") from None

    path = suite.path and invocation.file.resolve(suite.path)
    if path and not path.is_file():
        raise UsageError(f"eval.suites: suite {suite.name} has no file {path}. Check its path.")
    place, transform = metric_place(suite.metric, suite.name), invocation.recipe.data.transform
    module = function_file(suite.metric, invocation.file, place) if ":" in suite.metric else None
    code = code_of(suite.metric, module, place) if module else None
    transforms = path and suite.transform
    return SuitePin(
        name=suite.name,
        metric=suite.metric,
        path=path,
        sha256=digest(path),
        slices=suite.slices,
        transform=pin_transform(transform, "data.transform", invocation.file)
        if transform and transforms
        else None,
        metric_file=module,
        metric_code=code,
        metric_sha256=code.digest if code else None,
    )


def pin_tasks(invocation: Invocation, harness: Harness) -> Iterator[HarnessPin | str]:
    """Each task's pin, or only its name if it is left out."""
    code_allowed = (
        invocation.recipe.eval.harness.allow_code_execution or invocation.allow_code_execution
    )
    data_dir = _folder(invocation, harness.data_dir, "data_dir")
    own_folder = _folder(invocation, harness.include_path, "include_path")
    known = catalog.stock_catalog(invocation.store.cache_folder("tasks"))
    if own_folder:
        known = known | catalog.read_catalog(own_folder)
    for name in harness.tasks:
        parts = catalog.definitions(name, known)
        runs_code = any(part.runs_code for part in parts)
        if runs_code and not code_allowed:
            if "tasks" in harness.model_fields_set:
                raise UsageError(
                    f"{catalog.FIELD}: {name} runs the code that a model writes. To consent, set "
                    "eval.harness.allow_code_execution: true or pass --allow-code-execution."
                )
            yield name
            continue
        asked_as = name
        if (
            name in CHAT_FORMS
            and not Path(parts[0].file or "").is_absolute()
            and _is_chat(invocation)
        ):
            name = CHAT_FORMS[name]
            parts = catalog.definitions(name, known)
        named = [Path(part.file) for part in parts if part.file]
        folders = sorted({catalog.stock_folder() / f.parent for f in named if not f.is_absolute()})
        if unboxed := [p for p in parts if p.runs_code and _runs_code_itself(p)]:
            raise UsageError(
                f"{catalog.FIELD}: {name} would run generated code outside xtrain's sandbox, "
                f"with the run's secrets ({unboxed[0].file}). Use humaneval or mbpp."
            )
        files = []
        if own_folder and any(file.is_absolute() for file in named):
            folders.append(own_folder)
            files += [file for file in files_under(own_folder) if file.suffix != ".pyc"]
        for dataset, patterns in dict.fromkeys((p.dataset, p.data_files) for p in parts):
            files += _data_files(name, dataset, patterns, data_dir)
        yield HarnessPin(
            name=name,
            asked_as=asked_as,
            folders=tuple(folders),
            data_dir=data_dir,
            runs_code=runs_code,
            digest=hash_value([version("lm_eval"), invocation.store.digests(files)]),
        )


def _runs_code_itself(task: catalog.Definition) -> bool:
    """Among stock tasks. A user's own task files are code that the user chose to run."""
    file = Path(task.file or "")
    return not file.is_absolute() and file.parts[0] not in CODE_EVAL_TASKS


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
