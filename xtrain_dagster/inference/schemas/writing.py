"""An answer spelt as the engines can write it under a held schema, with the same value."""

import json
import re
from collections import Counter
from collections.abc import Iterable
from decimal import Decimal
from typing import Any, NamedTuple, NoReturn, Self

from jsonschema import Draft202012Validator
from jsonschema.exceptions import best_match

from xtrain_dagster.inference.schemas.branches import branches
from xtrain_dagster.inference.schemas.held import MOST_INDENT, WHITESPACE, Schema

_STRING = r'"(?:[^"\\]|\\.)*"'
_ALLOWED_BLANKS = re.compile(
    rf"({_STRING})|(?<=[{{\[,:])(?:{WHITESPACE})|(?:{WHITESPACE})(?=[}}\]])"
)
_NUMBER = re.compile(r"-?(0|[1-9]\d{0,15})(\.\d{1,16})?([eE][-+]?(0|[1-9]\d{0,15}))?")
"""llama.cpp's rule."""


class AnswerError(ValueError):
    """Its text ends a sentence that begins "the answer"."""


class _Fraction(float):
    """Keeps its spelling, as in 1.50."""

    text: str

    def __new__(cls, text: str) -> Self:
        number = super().__new__(cls, text)
        number.text = text
        return number


class _Layout(NamedTuple):
    comma: str = ","
    colon: str = ":"
    indent: str = ""

    @classmethod
    def of(cls, text: str) -> Self:
        bare = re.sub(_STRING, '""', text)
        if indented := re.search(r"\n([ \t]+)", bare):
            return cls(",", ": ", indented[1])
        return cls(", ", ": ") if re.search(r"[,:]\s", bare) else cls()

    def joined(self, parts: Iterable[str], depth: int) -> str:
        if not self.indent:
            return self.comma.join(parts)
        inner, outer = ("\n" + (self.indent * n)[:MOST_INDENT] for n in (depth + 1, depth))
        text = f",{inner}".join(parts)
        return inner + text + outer if text else ""


class AnswerWriter:
    def __init__(self, schema: Schema, like: Iterable[str] = ()) -> None:
        """Every answer gets the commonest spacing of the answers `like`, if those show any."""
        self.schema, self._validator = schema, Draft202012Validator(schema)
        telling = (text for text in like if re.search("[,:]", re.sub(_STRING, "", text)))
        layouts = Counter(map(_Layout.of, telling))
        self._layout = max(sorted(layouts), key=layouts.__getitem__, default=None)

    def held(self, text: str) -> str:
        """The text itself, if every engine could write it. Raises AnswerError."""
        try:
            value = json.loads(
                text, parse_float=_Fraction, parse_constant=_no_constant, object_pairs_hook=_object
            )
            self._require_fit(value)
            if self._layout:
                return self._written(value, self.schema, self._layout, 0)
            bare = _ALLOWED_BLANKS.sub(lambda found: found[1] or "", text)
            if bare == self._written(value, self.schema, _Layout(), 0):
                return text
            return self._written(value, self.schema, _Layout.of(text), 0)
        except AnswerError:
            raise
        except ValueError as error:
            raise AnswerError(f"is not JSON ({error})") from None
        except RecursionError:
            raise AnswerError("nests too deeply") from None

    def allows(self, text: str) -> bool:
        try:
            return self.held(text) == text
        except AnswerError:
            return False

    def _require_fit(self, value: Any) -> None:
        if error := best_match(self._validator.iter_errors(value)):
            # Without the value: a row that is dropped leaves none of its text in the store.
            rule = (
                f"{error.validator}: {json.dumps(error.validator_value, ensure_ascii=False):.120}"
            )
            if error.validator == "required":
                rule = error.message
            elif error.validator == "additionalProperties":
                name = next(key for key in error.instance if key not in error.schema["properties"])
                rule = f"it does not list the key {name!r:.60}"
            elif error.validator == "pattern":
                rule = "its pattern or format, which allows nothing that JSON has to escape"
            raise AnswerError(f"breaks the schema at {error.json_path:.120} ({rule})")

    def _written(self, value: Any, node: Schema, layout: _Layout, depth: int) -> str:
        if "$ref" in node or "anyOf" in node:
            fitting = branches(node, self.schema)
            node = next(n for n in fitting if self._validator.evolve(schema=n).is_valid(value))
        if isinstance(value, dict):
            listed, others = node.get("properties", {}), node.get("additionalProperties")
            nodes = {name: listed[name] for name in listed if name in value}
            unlisted = others if isinstance(others, dict) else {}
            nodes |= {name: unlisted for name in value if name not in listed}
            pairs = (
                _quoted(name) + layout.colon + self._written(value[name], own, layout, depth + 1)
                for name, own in nodes.items()
            )
            return "{" + layout.joined(pairs, depth) + "}"
        if isinstance(value, list):
            own = node.get("prefixItems") or [node.get("items", {})] * len(value)
            items = (
                self._written(*each, layout, depth + 1) for each in zip(value, own, strict=True)
            )
            return "[" + layout.joined(items, depth) + "]"
        if isinstance(value, str):
            return _quoted(value)
        if isinstance(value, bool) or value is None:
            return json.dumps(value)
        return _number(value, node)


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")


def _number(value: int | _Fraction, node: Schema) -> str:
    if "enum" in node:
        return json.dumps(node["enum"][node["enum"].index(value)])
    if isinstance(value, int) or node.get("type") == "integer":
        spellings = [str(int(value))]
    else:
        spellings = [value.text, f"{Decimal(value.text):e}"]
    for spelling in filter(_NUMBER.fullmatch, spellings):
        return spelling
    raise AnswerError("has a number of more digits than llama.cpp writes. Make it a string")


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(found := dict(pairs)) < len(pairs):
        raise AnswerError("has a key twice in one object")
    return found


def _no_constant(name: str) -> NoReturn:
    raise ValueError(f"JSON has no {name}")
