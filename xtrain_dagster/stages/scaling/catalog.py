"""Finding a study by its file or its name, and reading it."""

from dataclasses import dataclass
from pathlib import Path

from xtrain_dagster.base.errors import UsageError
from xtrain_dagster.base.home import Home
from xtrain_dagster.base.record import Stored
from xtrain_dagster.recipe.document import Document
from xtrain_dagster.recipe.load import read_document, recipe_name, validate_document
from xtrain_dagster.stages.scaling.config import Experiment, optimizer_warnings
from xtrain_dagster.stages.scaling.study import Study

SOURCE = "source.json"
STUDY_SUFFIXES = (".yaml", ".yml", ".json")


@dataclass(frozen=True)
class StudyFile:
    name: str
    path: Path
    """Relative inputs are looked for beside it."""
    study: Study
    warnings: tuple[str, ...]


class StudySource(Stored):
    """A study's file, and the options that stand in for a file or change it."""

    name: str
    file: Path | None = None
    data: str | None = None
    tokenizer: str | None = None
    budget_seconds: float | None = None

    def load(self) -> StudyFile:
        path = self.file or Path(self.name)
        document = read_document(path, "study")[0] if self.file else Document({})
        if isinstance(content := document.content, dict):
            options = self.model_dump(include={"tokenizer", "budget_seconds"}, exclude_none=True)
            if self.data:
                section = content.get("data")
                section = section if isinstance(section, dict) else {}
                options["data"] = {**section, "source": "local", "hf_id": "", "path": self.data}
            document.content = content | options
        study = validate_document(Study, document, path, "study")
        warnings = (*document.notices, *optimizer_warnings(study.training.optimizer_config))
        return StudyFile(self.name, path.absolute(), study, warnings)

    def remember(self, home: Home) -> None:
        self.write(home.studies / self.name / SOURCE)


def load_experiment(path: Path) -> tuple[Experiment, list[str]]:
    """The config, from JSON or YAML, and its warnings."""
    document = read_document(path, "config")[0]
    config = validate_document(Experiment, document, path, "config")
    return config, [*document.notices, *optimizer_warnings(config.optimizer_config)]


def study_names(home: Home) -> list[str]:
    return sorted(path.parent.name for path in home.studies.glob(f"*/{SOURCE}"))


def remembered(home: Home, name: str) -> StudySource:
    if name not in (names := study_names(home)):
        known = f" The studies are {', '.join(names)}." if names else ""
        raise UsageError(f"{name}: no such file, and no study of that name has run.{known}")
    try:
        return StudySource.read(path := home.studies / name / SOURCE)
    except ValueError:
        raise UsageError(f"{path} is damaged. Remove it, and give the study's file.") from None


def study_name(argument: str) -> str:
    path = Path(argument)
    is_file = path.suffix.lower() in STUDY_SUFFIXES
    return recipe_name(path.stem if is_file else path.name)[:100] or "study"


def is_study(home: Home, path: Path) -> bool:
    """As against a file of runs. JSON may be either, and is a study only if it has run as one."""
    if path.suffix.lower() != ".json":
        return path.suffix.lower() in STUDY_SUFFIXES or not (path.suffix or path.is_file())
    name = study_name(path.name)
    file = remembered(home, name).file if name in study_names(home) else None
    return file is not None and file.resolve() == path.resolve()


def find_study(
    home: Home,
    argument: str | None,
    data: str | None = None,
    tokenizer: str | None = None,
    budget_seconds: float | None = None,
) -> StudySource:
    """`argument` is a file or a name. Without one, the study is named after its data."""
    if not argument and not data:
        raise UsageError("Say what to train on, with --data PATH or --study STUDY.")
    name = study_name(argument or Path(data or "").absolute().stem)
    path = Path(argument or "").expanduser()
    if argument and (path.is_file() or path.suffix.lower() in STUDY_SUFFIXES):
        source = StudySource(name=name, file=path.absolute())
    elif data and name not in study_names(home):
        source = StudySource(name=name)
    else:
        source = remembered(home, name)
    if data and "://" not in data:
        data = str(Path(data).expanduser().absolute())
    if tokenizer and (local := Path(tokenizer).expanduser()).exists():
        tokenizer = str(local.absolute())
    options = {"data": data, "tokenizer": tokenizer, "budget_seconds": budget_seconds}
    return source.model_copy(update={k: v for k, v in options.items() if v is not None})
