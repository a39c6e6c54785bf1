"""llama.cpp enforces all of a held schema, and writes nothing that llguidance would not."""

import json

import jsonschema
import pytest

from tests.bench import CPU
from tests.inference.schemas.test_held_schemas import can_write
from tests.llama import weights_at
from tests.tiny import build_tokenizer
from xtrain_dagster.inference.engine import Decoding
from xtrain_dagster.inference.llama_engine import running_llama
from xtrain_dagster.inference.schemas.held import held_schema
from xtrain_dagster.inference.schemas.patterns import FORMATS, MOST_REPEATS

FIELDS = {
    "code": {"type": "string", "pattern": r"^\d{2}-[\w.]{1,3}\s?é{2}(?:a|\*)$"},
    "space": {"type": "integer", "exclusiveMinimum": -12.5, "minimum": -40, "maximum": 207},
    "large": {"type": "integer", "minimum": 10**12},
    "low": {"type": "integer", "maximum": -2000},
    "日本": {"$ref": "#/$defs/日本"},
    "中国": {"allOf": [{"$ref": "#/$defs/中国"}]},
    'a "b"': {"oneOf": [{"const": 2.5}, {"type": "null"}, {"enum": ["é\n", "x\\y"]}]},
    "pair": {"type": "array", "prefixItems": [{"type": "boolean"}, {"const": 1.0}]},
    "some": {"type": ["array", "null"], "items": {"const": 0}, "minItems": 1, "maxItems": 2},
    **{name: {"type": "string", "format": name} for name in FORMATS if name != "email"},
}
SCHEMA = {
    "$defs": {"日本": {"const": "j"}, "中国": {"const": "c"}},
    "properties": {"root": {"const": "optional"}, **FIELDS},
    "required": [*FIELDS],
}
CHECKER = jsonschema.Draft202012Validator.FORMAT_CHECKER
OPEN_ENDED = [
    {"type": "string", "format": "email"},
    {"type": "string", "pattern": r"^.[^a-z]\S+$"},
    {"type": "string", "maxLength": MOST_REPEATS},
    {"type": "array", "items": {"$ref": "#"}, "maxItems": MOST_REPEATS},
    {"properties": {"a-é": {}}, "additionalProperties": {"type": "number"}},
]


@pytest.mark.llama
def test_whatever_llama_cpp_samples_under_a_held_schema_fits_the_schema(tiny_gguf, tmp_path):
    held, sampling = held_schema(SCHEMA), {"do_sample": True, "top_k": 0}
    with running_llama(weights_at(tiny_gguf), build_tokenizer(), CPU, tmp_path / "log") as engine:

        def sampled(schema, count, cap):
            decoding = Decoding(cap, sampling=sampling, schema=schema)
            return engine.generate([(5, n) for n in range(count)], decoding, lambda _: None)

        answers = sampled(held, 8, 900)
        beginnings = [sampled(held_schema(each), 1, 2)[0][0] for each in OPEN_ENDED]
    assert beginnings == [*'"""[{']
    assert "conversion was incomplete" not in (tmp_path / "log").read_text()
    for answer in answers:
        jsonschema.validate(json.loads(answer), SCHEMA, format_checker=CHECKER)
        assert can_write(held, answer.strip())
