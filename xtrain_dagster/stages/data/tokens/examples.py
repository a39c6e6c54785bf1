"""What the trainer gets for one row of each kind, cut to `data.seq_len`."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from xtrain_dagster.stages.data.row import Kind, Row
from xtrain_dagster.stages.data.tokens.encoder import Encoder
from xtrain_dagster.stages.data.values import BadRowError

Example = dict[str, Any]

_IDS = pa.list_(pa.int32())
_MASKED = {"input_ids": _IDS, "loss_mask": pa.list_(pa.bool_())}
COLUMNS: dict[Kind, dict[str, pa.DataType]] = {
    "conversation": _MASKED,
    "text": _MASKED,
    "preference": {"prompt_ids": _IDS, "chosen_ids": _IDS, "rejected_ids": _IDS},
    "feedback": {"prompt_ids": _IDS, "completion_ids": _IDS, "label": pa.bool_()},
    "prompt": {"prompt_ids": _IDS, **dict.fromkeys(("messages", "tools", "answer"), pa.string())},
}
ACCOUNTING = {"length": pa.int64(), "reason": pa.string(), "detail": pa.string()}
"""Each row's length before it was cut, and why it was dropped if it was."""


@dataclass(frozen=True)
class Limits:
    seq_len: int
    truncate: bool
    train_on_input: bool


def example_of(row: Row, encoder: Encoder, limits: Limits) -> Example:
    try:
        example = _BUILDERS[row.kind](row, encoder, limits)
    except BadRowError as error:
        return {"id": row.id, "length": 0, "reason": "unrenderable", "detail": str(error)}
    length = example["length"]
    if length > limits.seq_len and not limits.truncate and row.kind != "text":
        example = _dropped("overlong", length, limits)
    return {"id": row.id, **example}


def split_documents(table: pa.Table, seq_len: int) -> pa.Table:
    """A long document becomes several sequences, which keep its id."""
    lengths = pc.list_value_length(table["input_ids"]).to_numpy()
    counts = -(-lengths // seq_len)
    sizes, last = np.full(counts.sum(), seq_len), np.cumsum(counts) - 1
    sizes[last] = lengths - (counts - 1) * seq_len
    # A sequence of one token has nothing to predict, so it takes one from the sequence before.
    lone = last[(sizes[last] == 1) & (counts > 1)]
    sizes[lone] += 1
    sizes[lone - 1] -= 1
    offsets = pa.array(np.concatenate(([0], np.cumsum(sizes))), pa.int32())
    columns = [
        pa.ListArray.from_arrays(offsets, table[name].combine_chunks().flatten())
        for name in _MASKED
    ]
    ids = table["id"].take(np.repeat(np.arange(len(counts)), counts))
    return pa.table([ids, *columns], schema=table.schema)


def _conversation(row: Row, encoder: Encoder, limits: Limits) -> Example:
    ids, mask = encoder.conversation(row.messages, row.tools)
    if limits.train_on_input:
        mask = [True] * len(ids)
    if not any(mask[1 : limits.seq_len]):
        return _dropped("nothing_to_learn", len(ids), limits)
    cut = slice(limits.seq_len)
    return {"input_ids": ids[cut], "loss_mask": mask[cut], "length": len(ids)}


def _text(row: Row, encoder: Encoder, limits: Limits) -> Example:
    ids = encoder.document(row.text)
    if len(ids) < 2:
        return _dropped("nothing_to_learn", len(ids), limits)
    return {"input_ids": ids, "loss_mask": [True] * len(ids), "length": len(ids)}


def _preference(row: Row, encoder: Encoder, limits: Limits) -> Example:
    prompt = encoder.prompt(row.messages, row.tools)
    replies = [encoder.reply(row.messages, side, row.tools) for side in (row.chosen, row.rejected)]
    length = len(prompt) + max(map(len, replies))
    chosen, rejected = (reply[: max(0, limits.seq_len - len(prompt))] for reply in replies)
    if chosen == rejected:
        return _dropped("nothing_to_learn", length, limits)
    return {"prompt_ids": prompt, "chosen_ids": chosen, "rejected_ids": rejected, "length": length}


def _feedback(row: Row, encoder: Encoder, limits: Limits) -> Example:
    prompt = encoder.prompt(row.messages, row.tools)
    reply = encoder.reply(row.messages, row.chosen, row.tools)
    length, cut = len(prompt) + len(reply), reply[: max(0, limits.seq_len - len(prompt))]
    if not cut:
        return _dropped("nothing_to_learn", length, limits)
    return {"prompt_ids": prompt, "completion_ids": cut, "label": row.label, "length": length}


def _prompt(row: Row, encoder: Encoder, limits: Limits) -> Example:
    prompt = encoder.prompt(row.messages, row.tools)
    if len(prompt) >= limits.seq_len:  # A cut question is another question.
        return _dropped("overlong", len(prompt), limits)
    return {
        "prompt_ids": prompt,
        "messages": json.dumps(row.messages, ensure_ascii=False),
        "tools": json.dumps(row.tools, ensure_ascii=False),
        "answer": row.text,
        "length": len(prompt),
    }


def _dropped(reason: str, length: int, limits: Limits) -> Example:
    detail = f"it has {length:,} tokens, and data.seq_len is {limits.seq_len:,}"
    return {"length": length, "reason": reason, "detail": detail}


_BUILDERS: dict[Kind, Callable[[Row, Encoder, Limits], Example]] = {
    "conversation": _conversation,
    "text": _text,
    "preference": _preference,
    "feedback": _feedback,
    "prompt": _prompt,
}
