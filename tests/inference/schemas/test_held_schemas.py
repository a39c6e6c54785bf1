import json
import re
from datetime import date, timedelta
from enum import Enum
from typing import Annotated, Literal

import pytest
from llguidance import LLMatcher, LLTokenizer
from pydantic import BaseModel, Field

from xtrain_dagster.inference.schemas.held import ANY_OBJECT, SchemaError, held_schema, schema_text
from xtrain_dagster.inference.schemas.patterns import FORMATS, held_pattern

BYTES = LLTokenizer("byte")
TEXT = {"type": "string"}


def can_write(held, text):
    matcher = LLMatcher(BYTES, LLMatcher.grammar_from_json_schema(schema_text(held)), log_level=0)
    tokens = list(text.encode())
    return matcher.try_consume_tokens(tokens) == len(tokens) and matcher.is_accepting()


def with_field(field):
    return {"type": "object", "properties": {"a": field}, "required": ["a"]}


class Size(Enum):
    SMALL = "small"
    LARGE = "groß"


class Cat(BaseModel):
    kind: Literal["cat"]
    lives: int = Field(gt=0, le=9)


class Dog(BaseModel):
    kind: Literal["dog"]
    size: Size = Field(description="How large.")


class Owner(BaseModel):
    nickname: str | None = None
    pet: Annotated[Cat | Dog, Field(discriminator="kind")]
    since: date
    home: tuple[float, float]
    friends: list["Owner"] = []


def test_what_pydantic_writes_is_held_and_holding_it_again_changes_nothing():
    held = held_schema(Owner.model_json_schema())
    cat = {"pet": {"kind": "cat", "lives": 9}, "since": "2024-02-29", "home": [1.5, -2]}
    dog = cat | {"pet": {"kind": "dog", "size": "groß"}, "nickname": None, "friends": [cat]}
    assert can_write(held, json.dumps(dog, ensure_ascii=False))
    for wrong in ({"pet": {"kind": "cat", "lives": 0}}, {"since": "2023-02-29"}, {"home": [1]}):
        assert not can_write(held, json.dumps(cat | wrong))
    assert schema_text(held_schema(held)) == schema_text(held)
    assert held_schema({"type": "object"}) == held_schema({}) == ANY_OBJECT


def test_required_keys_come_first_and_others_need_additional_properties():
    schema = {"properties": {"z": TEXT, "y": TEXT, "x": TEXT}, "required": ["x", "y"]}
    held = held_schema(schema)
    assert can_write(held, '{"y":"","x":"","z":""}')
    assert not can_write(held, '{"z":"","y":"","x":""}')
    assert not can_write(held, '{"y":"","x":"","w":1}')
    assert can_write(held_schema(schema | {"additionalProperties": True}), '{"y":"","x":"","w":1}')


def test_the_order_of_keys_is_in_a_schemas_text_and_its_descriptions_are_not():
    first, second = ({"properties": dict.fromkeys(names, TEXT)} for names in ("ab", "ba"))
    assert schema_text(held_schema(first)) != schema_text(held_schema(second))
    assert schema_text(held_schema(first | {"title": "T"})) == schema_text(held_schema(first))


def test_an_answer_may_be_compact_spaced_or_indented_and_cannot_run_on_in_blanks():
    held, value = held_schema(with_field({"type": "array"})), {"a": [1, {"b": None}]}
    for style in ({"separators": (",", ":")}, {}, {"indent": 4}, {"indent": "\t"}):
        assert can_write(held, json.dumps(value, **style))
    for blanks in (" " * 2, "\n" * 3, "\n \n "):
        assert not can_write(held, "{" + blanks + '"a":[]}')


@pytest.mark.parametrize(
    ("field", "place"),
    [
        ({"type": "number", "minimum": 0}, "/minimum"),
        ({"maximum": 1}, "/maximum"),
        ({"type": "integer", "multipleOf": 5}, "/multipleOf"),
        ({"type": "integer", "minimum": 3, "exclusiveMaximum": 3}, ""),
        ({"type": "array", "uniqueItems": True}, "/uniqueItems"),
        ({"type": "array", "prefixItems": [TEXT], "items": TEXT}, "/prefixItems"),
        ({"type": "string", "format": "uri"}, "/format"),
        ({"type": "string", "maxLength": 5000}, "/maxLength"),
        ({"type": "string", "pattern": "abc"}, "/pattern"),
        ({"type": "string", "pattern": "^(?=a).$"}, "/pattern"),
        ({"type": "string", "pattern": r"^\bx$"}, "/pattern"),
        ({"type": "string", "pattern": "^(a$"}, "/pattern"),
        ({"type": "string", "pattern": "^a+$", "maxLength": 3}, "/maxLength"),
        ({"type": "string", "enum": ["maybe", True]}, "/enum"),
        ({"type": "strng"}, "/type"),
        ({"type": "object", "requried": ["b"]}, "/requried"),
        ({"type": "object", "properties": {}, "required": ["b"]}, "/required"),
        ({"type": "object", "properties": {True: TEXT}}, "/properties"),
        ({"type": "object", "patternProperties": {"^a$": TEXT}}, "/patternProperties"),
        ({"properties": {"a[]": TEXT}, "additionalProperties": True}, "/additionalProperties"),
        ({"type": ["string", "null"], "minLength": 5, "maxLength": 0}, "/minLength"),
        ({"not": TEXT}, "/not"),
        ({"allOf": [TEXT, {"maxLength": 3}]}, "/allOf"),
        ({"anyOf": [TEXT], "maxLength": 3}, "/maxLength"),
        ({"oneOf": [TEXT, {"maxLength": 3}]}, "/oneOf"),
        ({"$ref": "http://127.0.0.1:9/schema.json"}, "/$ref"),
        ({"$ref": "#/$defs/missing"}, "/$ref"),
        ({"$ref": "#/properties/a"}, ""),
        ({"const": float("nan")}, "/const"),
    ],
)
def test_what_an_engine_would_pass_over_is_refused_with_its_place(field, place):
    with pytest.raises(SchemaError, match=re.escape(f"at #/properties/a{place}: ")):
        held_schema(with_field(field))


def test_a_huge_or_deep_schema_is_refused():
    deep = TEXT
    for _ in range(500):
        deep = {"items": deep}
    with pytest.raises(SchemaError, match="levels deep"):
        held_schema(deep)
    with pytest.raises(SchemaError, match="200,000 characters"):
        held_schema({"enum": [f"value {n}" for n in range(30_000)]})


@pytest.mark.parametrize(
    "pattern",
    [r"^\d{2}-\w+$", r"^[A-Z]{2}\s?[^,]*$", "^a|b$", r"^(?:é+|\.)\S+?$", r"^[\w-.]+$", "^[ -~]*$"],
)
def test_a_held_pattern_matches_what_the_pattern_does_but_for_what_json_escapes(pattern):
    held = held_pattern(pattern)
    assert held_pattern(held) == held
    own = re.compile(pattern.replace(r"\w-.", r"\w.-"), re.ASCII)
    for text in ("12-a_b", "12-", "AB x", "AB,", "a", "b", "ééx", ".x", "a-b.c", "", "é"):
        assert bool(re.fullmatch(held, text)) == bool(own.fullmatch(text)), text
    for text in ('AB"', "AB\\", "AB\n", 'é"'):
        assert not re.fullmatch(held, text)


def test_a_date_is_one_that_the_calendar_has():
    held = re.compile(held_pattern(FORMATS["date"]))
    for year in (1900, 2000, 2023, 2024):
        days = (date(year, 1, 1) + timedelta(n) for n in range(366))
        written = (f"{year}-{month:02}-{day:02}" for month in range(14) for day in range(33))
        assert {*filter(held.fullmatch, written)} == {str(d) for d in days if d.year == year}
