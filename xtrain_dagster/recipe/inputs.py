"""The recipe fields that name what a run reads. A `*` stands for any item of a list."""

import re
from collections.abc import Collection, Iterator

from xtrain_dagster.recipe.schema import Recipe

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


def texts_in(recipe: Recipe, fields: Collection[str]) -> list[tuple[str, str]]:
    """The dotted name and the text of each of these fields that has one."""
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
