"""Answers that hold personal data: a model learns to write the placeholders instead."""

import json
import re
from collections.abc import Iterator, Sequence

import pyarrow as pa
import pyarrow.compute as pc

from xtrain_dagster.base.errors import UsageError
from xtrain_dagster.personal_data.redaction import PLACEHOLDERS, Redaction
from xtrain_dagster.personal_data.redactor import Redactor
from xtrain_dagster.stages.data.eval_sets.answers import UNREADABLE, final_answer, read_json
from xtrain_dagster.stages.data.row import Message, Row, with_reply
from xtrain_dagster.stages.data.shards import rows_in

Tables = Sequence[tuple[str, pa.Table]]

BREAKS = "data.redact would break"
"""How the `detail` of such a row begins."""
FEWEST_BROKEN = 3
"""Fewer may be slips, such as a row whose columns have shifted, and are only dropped."""
MOST_OF_PLACEHOLDERS = 0.5
PLACEHOLDER = re.compile("|".join(map(re.escape, PLACEHOLDERS.values())))
REMEDY = "Leave that kind out of data.redact.kinds, or turn data.redact off."


def taught_replies(row: Row) -> list[Message]:
    turns = [] if row.label is False else with_reply(row)
    return [turn for turn in turns if turn["role"] == "assistant" and turn.get("weight") != 0]


def refuse_broken_labels(labels: Sequence[str], redaction: Redaction) -> None:
    """A teacher may choose one that no row has yet."""
    redactor = Redactor.of_kinds(redaction.kinds)
    for number, label in enumerate(labels):
        if (new := redactor.text(label)) != label:
            raise UsageError(f"data.labels[{number}]: data.redact would make it {new!r}. {REMEDY}")


def refuse_broken_answers(tables: Tables, field: str) -> None:
    """Dropping these as invalid would take a whole label, or kind of answer, from the data."""
    causes = []
    for name, table in tables:
        broken = table.select(["line", "detail"]).filter(pc.starts_with(table["detail"], BREAKS))
        causes += [f"{name}:{row['line']}: {row['detail']}" for row in broken.to_pylist()]
    if len(causes) >= FEWEST_BROKEN:
        raise UsageError(
            f"{field}: {len(causes):,} answers hold personal data that they cannot do without, "
            f"such as {causes[0].rstrip('.')}. {REMEDY}"
        )


def check_placeholders(tables: Tables) -> list[str]:
    """Of the recipe's own rows. The gate would pass a model that writes nothing else."""
    total = holding = bare = 0
    for name, table in tables:
        kept = table.select(["line", "id", "row"]).filter(table["reason"].is_null())
        total += kept.num_rows
        for batch in kept.filter(
            pc.match_substring_regex(kept["row"], PLACEHOLDER.pattern)
        ).to_batches(1024):
            for line, row in zip(batch["line"].to_pylist(), rows_in(pa.table(batch)), strict=True):
                text = " ".join(text for turn in taught_replies(row) for text in answer_texts(turn))
                if PLACEHOLDER.search(text):
                    holding, place = holding + 1, f"{name}:{line}"
                    bare += is_mostly_placeholders(text)
    if bare > MOST_OF_PLACEHOLDERS * total:
        raise UsageError(
            f"data.redact: {bare:,} of the {total:,} answers would be mostly placeholders, so the "
            f"model would learn to write those and not the values. See {place}. {REMEDY}"
        )
    if not holding:
        return []
    return [
        f"{holding:,} of the {total:,} answers hold a placeholder, such as at {place}. The model "
        "learns to write it, and nothing puts the value back. If it must give such values, leave "
        "their kind out of data.redact.kinds."
    ]


def is_mostly_placeholders(text: str, words_each: int = 1) -> bool:
    rest, count = PLACEHOLDER.subn(" ", text)
    return count > 0 and _words(rest) <= words_each * count


def _words(text: str) -> int:
    """Chinese and Japanese have no spaces, so a long run of letters counts as several."""
    return len(re.findall(r"[a-zA-Z0-9À-ɏ]+|\w{1,4}", text))


def answer_texts(turn: Message) -> Iterator[str]:
    answer = final_answer(turn["content"])
    yield from _leaves(answer if (value := read_json(answer)) is UNREADABLE else value)
    for call in turn.get("tool_calls") or ():
        yield from _leaves(call["function"])


def _leaves(value: object) -> Iterator[str]:
    if isinstance(value, dict | list):
        for each in value.values() if isinstance(value, dict) else value:
            yield from _leaves(each)
    elif value is not None:
        yield value if isinstance(value, str) else json.dumps(value)
