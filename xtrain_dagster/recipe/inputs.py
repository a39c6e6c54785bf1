"""The recipe fields that name what a run reads. A `*` stands for any item of a list."""

import re
from collections.abc import Collection, Iterator

from xtrain_dagster.recipe.schema import Recipe
from xtrain_dagster.recipe.teacher import AskedModel

INPUT_PATHS = (
    "model.name",
    "data.path",
    "data.hf_id",
    "data.mix.*.path",
    "data.mix.*.hf_id",
    "data.eval_path",
    "data.exclude",
    "data.answer_schema",
    "data.dedupe.semdedup.model",
    "data.redact.names_model",
    "teacher.model",
    "eval.judge.model",
    "eval.judge.verdicts",
    "eval.harness.data_dir",
    "eval.harness.include_path",
    "eval.suites.*.path",
    "eval.regression.baseline",
)
"""Some may hold an address or a Hub name instead."""
FUNCTIONS = (
    "data.transform",
    "data.mix.*.transform",
    "train.method.rewards.*.name",
    "eval.suites.*.metric",
)
"""These may hold a `module:function`."""


def asked_models(recipe: Recipe) -> dict[str, AskedModel]:
    """Its teacher and its judge, by their fields."""
    specs = {"teacher": recipe.teacher, "eval.judge": recipe.eval.judge}
    return {field: spec for field, spec in specs.items() if spec}


def texts_in(recipe: Recipe, fields: Collection[str]) -> list[tuple[str, str]]:
    """The dotted name and the text of each of these fields that has one."""
    remote = {f"{field}.model" for field, spec in asked_models(recipe).items() if spec.url}
    fields = {*fields} - remote  # A name at an endpoint is no path here.
    texts = _texts(recipe.model_dump(mode="json"), "")
    return [(name, text) for name, text in texts if re.sub(r"\.\d+\.", ".*.", name) in fields]


def _texts(value: object, name: str) -> Iterator[tuple[str, str]]:
    if isinstance(value, list):
        value = dict(enumerate(value))
    if isinstance(value, dict):
        for key, each in value.items():
            yield from _texts(each, f"{name}.{key}".lstrip("."))
    elif isinstance(value, str) and value:
        yield name, value
