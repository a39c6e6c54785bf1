"""pydantic's validation errors, said in the recipe's own terms."""

import difflib
from collections.abc import Iterator
from typing import get_args

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from xtrain_dagster.recipe.document import Place
from xtrain_dagster.recipe.schema import Recipe


def explain(
    error: ValidationError, root: type[BaseModel] = Recipe, noun: str = "recipe"
) -> list[tuple[Place, str]]:
    """One sentence for each faulty place in a `root`, which users call a `noun`."""
    found: dict[Place, str] = {}
    for detail in error.errors():
        place, section = _locate(detail["loc"], root)
        found.setdefault(place, _sentence(detail, place, section, noun))
    return list(found.items())


def text_expected(error: ValidationError) -> list[tuple[Place, object]]:
    """The places that want text and hold a number or a switch, with their values."""
    return [
        (_locate(detail["loc"])[0], detail["input"])
        for detail in error.errors()
        if detail["type"] == "string_type"
        and isinstance(detail["input"], int | float)
        and "[key]" not in detail["loc"]
    ]


def _sentence(detail: ErrorDetails, place: Place, section: type[BaseModel], noun: str) -> str:
    name = ".".join(map(str, place)) or f"the {noun}"
    match detail["type"]:
        case "extra_forbidden":
            known = list(section.model_fields)
            if near := difflib.get_close_matches(str(place[-1]).strip().lower(), known, 1):
                return f"unknown key {name}. Did you mean {near[0]}?"
            return f"unknown key {name}. The keys here are {', '.join(known)}."
        case "missing":
            return f"{name} is required."
        case "value_error":
            return f"{name}: {detail['ctx']['error']}."
        case "union_tag_invalid":
            tags, tag = detail["ctx"]["expected_tags"], detail["ctx"]["tag"]
            return f"{name}.kind should be one of {tags}, not {tag!r}."
        case "model_type" | "model_attributes_type" | "dict_type":
            expected = "should be a section of `key: value` lines"
        case "tuple_type":
            expected = "should be a list"
        case _:
            expected = detail["msg"].removeprefix("Input ").removeprefix("String ")
    given = "empty" if detail["input"] is None else f"{detail['input']!r:.60}"
    return f"{name} {expected}, not {given}."


def _locate(loc: Place, root: type[BaseModel] = Recipe) -> tuple[Place, type[BaseModel]]:
    """Drop the union tags that pydantic puts in a location; find the section it ends in."""
    place: list[str | int] = []
    section, choices = root, [root]
    for part in loc:
        if len(choices) > 1 and isinstance(part, str):
            choices = [choice for choice in choices if _is_tag(choice, part)] or choices[:1]
            continue
        place.append(part)
        if choices and isinstance(part, str):
            section = choices[0]
            field = section.model_fields.get(part)
            choices = list(_sections_in(field.annotation)) if field else []
    return tuple(place), section


def _is_tag(section: type[BaseModel], tag: str) -> bool:
    kind = section.model_fields.get("kind")
    return section.__name__ == tag or (kind is not None and kind.default == tag)


def _sections_in(annotation: object) -> Iterator[type[BaseModel]]:
    if arguments := get_args(annotation):
        for argument in arguments:
            yield from _sections_in(argument)
    elif isinstance(annotation, type) and issubclass(annotation, BaseModel):
        yield annotation
