"""Parquet. A column keeps its type, or gets one that holds all its values, or else is text."""

from collections.abc import Iterator
from itertools import islice
from typing import Any, BinaryIO

import pyarrow as pa
import pyarrow.parquet as pq

from xtrain_dagster.pipeline.predict.writers.rows import OutputRow, Rows, text_of
from xtrain_dagster.stages.data.eval_sets.answers import same_json
from xtrain_dagster.stages.data.readers.columnar import without_nulls

GROUP_ROWS = 2048
LONGEST_TYPE = 10_000
"""An object whose keys are data, such as ids, would get a field for each."""
ADDED = {
    "prediction": pa.string(),
    "confidence": pa.float64(),
    "release": pa.int64(),
    "error": pa.string(),
}
MISFITS = (pa.ArrowException, OverflowError, TypeError, ValueError)


def write_parquet(file: BinaryIO, rows: Rows) -> list[str]:
    types = _types(rows)
    as_text = [name for name in rows.names if name not in types]
    schema = pa.schema((name, types.get(name, pa.string())) for name in rows.names)
    with pq.ParquetWriter(file, schema, compression="zstd") as writer:
        for group in _groups(rows):
            columns = {name: _values(group, name) for name in rows.names}
            for name in as_text:
                columns[name] = [each if each is None else text_of(each) for each in columns[name]]
            writer.write_table(pa.table(columns, schema))
    return [
        f"The column {name} is written as text: no other type holds it all." for name in as_text
    ]


def _types(rows: Rows) -> dict[str, pa.DataType]:
    """Of the columns that have one."""
    types = {name: pa.null() for name in rows.names if name not in ADDED}
    for group in _groups(rows):
        for name in [*types]:
            try:
                schemas = [pa.schema([(name, t)]) for t in (types[name], *_found(group, name))]
                types[name] = pa.unify_schemas(schemas, promote_options="permissive")[0].type
            except MISFITS:
                del types[name]
                continue
            # Parquet has no object without keys.
            if len(spelt := str(types[name])) > LONGEST_TYPE or "struct<>" in spelt:
                del types[name]
    for group in _groups(rows):
        types = {name: type_ for name, type_ in types.items() if _holds(type_, group, name)}
    return types | ADDED


def _found(group: list[OutputRow], name: str) -> list[pa.DataType]:
    schemas = {id(row.schema): row.schema for row in group}.values()
    if all(schema is not None and name in schema.names for schema in schemas):
        return [schema.field(name).type for schema in schemas]
    return [pa.array(_values(group, name), from_pandas=True).type]


def _holds(type_: pa.DataType, group: list[OutputRow], name: str) -> bool:
    """Arrow would turn true into 1.0, or a text into a list of its letters."""
    values = _values(group, name)
    try:
        kept = pa.array(values, type_).to_pylist()
    except MISFITS:
        return False
    if all(row.schema is not None for row in group):
        return True
    return all(
        same_json(without_nulls({name: after}), without_nulls({name: before}))
        or text_of(after) == text_of(before)
        for before, after in zip(values, kept, strict=True)
    )


def _groups(rows: Rows) -> Iterator[list[OutputRow]]:
    rest = rows.read()
    return iter(lambda: [*islice(rest, GROUP_ROWS)], [])


def _values(group: list[OutputRow], name: str) -> list[Any]:
    return [row.values.get(name) for row in group]
