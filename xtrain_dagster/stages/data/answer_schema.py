"""`data.answer_schema`: the JSON schema that every answer holds to."""

import json
from typing import Any

from xtrain_dagster.base.charsets import decode
from xtrain_dagster.base.errors import UsageError
from xtrain_dagster.recipe.load import RecipeFile, read_document

FIELD = "data.answer_schema"


def read_answer_schema(file: RecipeFile) -> dict[str, Any] | None:
    """In the form that the engines hold to, which has no titles or descriptions."""
    return None if file.recipe.data.answer_schema is None else _held(*_as_written(file))


def described_schema(file: RecipeFile) -> str:
    """With its titles and descriptions."""
    return json.dumps(_as_written(file)[0], ensure_ascii=False, default=str)


def _as_written(file: RecipeFile) -> tuple[object, str]:
    """The schema, and its place."""
    given = file.recipe.data.answer_schema
    if not isinstance(given, str):
        return given, FIELD
    if "://" in given:
        raise UsageError(f"{FIELD}: nothing is fetched. Save {given} beside the recipe.")
    path = file.resolve(given)
    try:
        if path.suffix.lower() == ".json":
            # YAML would take 1e3 for text, and refuse a file that is indented with tabs.
            schema = json.loads(decode(path.read_bytes()))
        else:
            schema = read_document(path, "schema")[0].content
    except OSError as error:
        raise UsageError(f"{FIELD}: cannot read {path}: {error.strerror}.") from None
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{FIELD}: {path} is not valid JSON: {error}.") from None
    except UsageError as error:
        raise UsageError(f"{FIELD}: {error}") from None
    return schema, f"{FIELD}: {path}"


def pin_answer_schema(file: RecipeFile) -> str | None:
    """As text, whose order of keys no hash can sort away."""
    if (schema := read_answer_schema(file)) is None:
        return None
    from xtrain_dagster.inference.schemas.held import schema_text

    return schema_text(schema)


def _held(schema: object, place: str) -> dict[str, Any]:
    # jsonschema is slow to import, and most recipes have no schema.
    from xtrain_dagster.inference.schemas.held import SchemaError, held_schema

    try:
        return held_schema(schema)
    except SchemaError as error:
        raise UsageError(f"{place}: {error}.") from None
