"""The recipe's JSON Schema, for editors. It also allows the short forms that loading does."""

import json
from typing import Any

from xtrain_dagster.recipe.schema import Recipe

SCHEMA_FILE = "recipe.schema.json"

# By section and field: what else it may be written as.
SHORT_FORMS = {
    ("Dedupe", "minhash"): {"type": "boolean"},
    ("Dedupe", "semdedup"): {"type": "boolean"},
    ("Data", "redact"): {"type": "boolean"},
    ("Train", "warm_start"): {"type": ["boolean", "null"]},
}


def json_schema() -> dict[str, Any]:
    schema = Recipe.model_json_schema()
    sections = schema["$defs"]
    for (section, field), form in SHORT_FORMS.items():
        fields = sections[section]["properties"]
        fields[field] = _or(fields[field], form)
    for section in ("Reward", "Teacher", "Judge"):
        sections[section] = _or(sections[section], {"type": "string"})
    exporters = sections["Telemetry"]["properties"]["exporters"]
    names = list(exporters["items"].pop("discriminator")["mapping"])
    exporters["items"] = one = {"anyOf": [*exporters["items"]["oneOf"], {"enum": names}]}
    sections["Telemetry"]["properties"]["exporters"] = _or(exporters, one)
    for section in sections.values():
        for name, field in section.get("properties", {}).items():
            field.pop("title", None)
            if "$ref" in field:  # A section's defaults stand beside its own fields.
                field.pop("default", None)
            if "discriminator" in field:  # Left out, the kind matches several members.
                del field["discriminator"]
                field["anyOf"] = field.pop("oneOf")
            if name in ("columns", "env"):  # A position or a value may be typed as a number.
                field["additionalProperties"] = {"type": ["string", "number", "boolean"]}
    dialect = "https://json-schema.org/draft/2020-12/schema"
    return {"$schema": dialect, **schema, "title": "An xtrain recipe"}


def schema_text() -> str:
    return json.dumps(json_schema(), indent=1, ensure_ascii=False) + "\n"


def _or(node: dict[str, Any], other: object) -> dict[str, Any]:
    notes = {name: node.pop(name) for name in ("description", "default") if name in node}
    return {"anyOf": [node, other]} | notes
