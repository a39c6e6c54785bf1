"""A recipe's `data.redact`, with its model pinned."""

import json
import shutil
import tempfile
from pathlib import Path

from xtrain_dagster.base.errors import UsageError
from xtrain_dagster.base.home import Home
from xtrain_dagster.core.model_names import MODEL_SUFFIXES, WHOLE_WEIGHTS, parent_recipe, pin_model
from xtrain_dagster.models.hub import config_file
from xtrain_dagster.models.weights import Weights
from xtrain_dagster.personal_data.names import FIELD, person_labels
from xtrain_dagster.personal_data.redaction import NamesModel, Redaction
from xtrain_dagster.recipe.load import RecipeFile
from xtrain_dagster.store.store import Store

REMEDY = "Name one that marks people, such as dslim/bert-base-NER."


def pin_redaction(file: RecipeFile, home: Home) -> Redaction | None:
    if (redact := file.recipe.data.redact) is None:
        return None
    names = _pin_names(redact.names_model, file, home) if redact.names else None
    return Redaction(kinds=tuple(sorted(set(redact.kinds))), names=names)


def _pin_names(name: str, file: RecipeFile, home: Home) -> NamesModel:
    if parent_recipe(name):
        raise UsageError(f"{FIELD}: a release is no token classifier. {REMEDY}")
    weights = pin_model(name, None, FIELD, file, home, Store(home.store))
    _require_classifier(weights)
    if not weights.folder:
        return NamesModel(identity=weights.identity, hub_id=weights.name, commit=weights.commit)
    model = NamesModel(identity=weights.identity)
    if not model.copy_in(home).is_dir():
        _copy(weights.folder, model.copy_in(home))
    return model


def _require_classifier(weights: Weights) -> None:
    where = f"{FIELD}: {weights.name}"
    if weights.base:
        raise UsageError(f"{where} is an adapter. Merge it into its base, and name that folder.")
    try:
        config = json.loads(config_file(weights).read_bytes())
        classes, people = (
            config.get("architectures") or (),
            person_labels(config.get("id2label", {})),
        )
    except (OSError, ValueError, AttributeError):
        raise UsageError(f"{where} has a config.json that cannot be read.") from None
    if not any(str(each).endswith("ForTokenClassification") for each in classes):
        raise UsageError(f"{where} is no token classifier. {REMEDY}")
    if not people:
        raise UsageError(f"{where} has no label for people, such as B-PER. {REMEDY}")
    if weights.folder and not any(any(weights.folder.glob(each)) for each in WHOLE_WEIGHTS):
        raise UsageError(f"{where} holds no weights, such as model.safetensors.")


def _copy(source: Path, target: Path) -> None:
    """A release must redact as it was trained, whatever becomes of the user's folder."""
    target.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=target.parent, prefix=".") as scratch:
        (copy := Path(scratch, target.name)).mkdir()
        for path in source.iterdir():
            if path.is_file() and path.suffix in MODEL_SUFFIXES:
                shutil.copyfile(path, copy / path.name)
        try:
            copy.rename(target)
        except OSError:
            if not target.is_dir():  # Or else another run has made the same copy.
                raise
