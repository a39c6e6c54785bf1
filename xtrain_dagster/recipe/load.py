"""From a YAML file to a validated recipe."""

import hashlib
import re
from collections.abc import Mapping
from pathlib import Path
from typing import TypeVar

from pydantic import BaseModel, ValidationError

from xtrain_dagster.base.charsets import decode
from xtrain_dagster.base.errors import UsageError
from xtrain_dagster.base.record import Record
from xtrain_dagster.recipe.document import MAX_BYTES, Document, Place, parse
from xtrain_dagster.recipe.fields import is_under
from xtrain_dagster.recipe.overrides import apply_overrides, with_value
from xtrain_dagster.recipe.problems import explain, text_expected
from xtrain_dagster.recipe.schema import Recipe

MAX_PROBLEMS_SHOWN = 8

Root = TypeVar("Root", bound=BaseModel)


class RecipeFile(Record):
    name: str
    path: Path
    sha256: str
    recipe: Recipe
    notices: tuple[str, ...] = ()
    overridden: tuple[str, ...] = ()
    """The fields that were set from outside the file."""

    def is_overridden(self, *fields: str) -> bool:
        """Whether one of them was, or a part of one, or a section around one."""
        is_in_part = any(is_under(each, fields) for each in self.overridden)
        return is_in_part or any(is_under(field, self.overridden) for field in fields)

    def resolve(self, path: str | Path) -> Path:
        """An input path: beside the recipe or, where nothing is there, in the working directory."""
        given = Path(path).expanduser()
        for base in (self.path.parent, Path.cwd()):
            if (base / given).exists():
                return (base / given).resolve()
        return self.path.parent / given


def recipe_name(stem: str) -> str:
    """A file's stem as a name that Dagster accepts."""
    return re.sub(r"[^A-Za-z0-9_]", "_", stem)


def read_document(path: Path, noun: str = "recipe") -> tuple[Document, bytes]:
    """A YAML or JSON file that users call a `noun`, and its bytes."""
    try:
        with path.open("rb") as file:
            content = file.read(MAX_BYTES + 1)
        if len(content) > MAX_BYTES:
            raise UsageError(f"{path}: a {noun} may hold 1 MiB.")
        return parse(decode(content), str(path)), content
    except OSError as error:
        raise UsageError(f"{path}: cannot read the {noun}: {error.strerror}.") from None
    except UnicodeError:
        raise UsageError(f"{path}: damaged, or not a text file. Save it as UTF-8.") from None


def validate_document(root: type[Root], document: Document, path: Path, noun: str) -> Root:
    try:
        return root.model_validate(document.content)
    except ValidationError as error:
        raise _refusal(explain(error, root, noun), path, document, {}) from None


def load_recipe(path: Path, overrides: Mapping[str, object] | None = None) -> RecipeFile:
    overrides = overrides or {}
    document, content = read_document(path)
    try:
        recipe = _validate(document, overrides)
    except ValidationError as error:
        raise _refusal(explain(error), path, document, overrides) from None
    return RecipeFile(
        name=recipe_name(path.stem),
        path=path.parent.resolve() / path.name,
        sha256=hashlib.sha256(content).hexdigest(),
        recipe=recipe,
        notices=tuple(document.notices),
        overridden=tuple(overrides),
    )


def _validate(document: Document, overrides: Mapping[str, object]) -> Recipe:
    """Where a field wants text and YAML saw a number or a switch (`1.10`, `no`), use the text."""
    content = apply_overrides(document.content, overrides)
    try:
        return Recipe.model_validate(content)
    except ValidationError as error:
        for place, value in text_expected(error):
            path = [str(part) for part in place]
            name = ".".join(path)
            if is_under(name, overrides):
                typed = overrides.get(name, value)
            else:
                typed = document.typed.get(place, value)
            content = with_value(content, path, str(typed), name)
    return Recipe.model_validate(content)


def _refusal(
    found: list[tuple[Place, str]], path: Path, document: Document, overrides: Mapping[str, object]
) -> UsageError:
    problems = [f"{_where(place, path, document, overrides)}: {text}" for place, text in found]
    if (more := len(problems) - MAX_PROBLEMS_SHOWN) > 0:
        problems[MAX_PROBLEMS_SHOWN:] = [f"… and {more} more."]
    return UsageError("\n".join(problems))


def _where(place: Place, path: Path, document: Document, overrides: Mapping[str, object]) -> str:
    dotted = ".".join(map(str, place)) + "."
    for name in overrides:
        new_section = f"{name}.".startswith(dotted) and place not in document.lines
        if dotted.startswith(f"{name}.") or new_section:
            return f"override {name}"
    line = document.line_of(place)
    return f"{path}:{line}" if line else str(path)
