"""Rows that reason before an answer which a schema would hold from its first token."""

import numpy as np
import pyarrow.compute as pc

from xtrain_dagster.base.errors import refusal_of
from xtrain_dagster.stages.data.eval_sets.answers import THINK, THINK_END
from xtrain_dagster.stages.data.row import with_reply
from xtrain_dagster.stages.data_check.rows import Today
from xtrain_dagster.stages.evaluate.askable import Asker


def require_room_to_reason(today: Today, asker: Asker) -> None:
    """Servers wait for the reasoning to end only where the chat template knows of reasoning."""
    texts = today.table.table["row"]
    is_likely = pc.match_substring_regex(texts, f'"reasoning_content"|{THINK_END}').fill_null(False)
    rows = np.flatnonzero(np.asarray(is_likely, bool) & today.is_own & today.is_trained)
    if not len(rows):
        return
    from xtrain_dagster.stages.data.tokens.responses import has_reasoning  # It loads transformers.

    if has_reasoning(asker.encoder.writer):
        return
    for at in rows.tolist():
        reply = with_reply(today.table.row(at))[-1:]
        if any(
            t.get("reasoning_content") or t["content"].lstrip().startswith(THINK) for t in reply
        ):
            raise refusal_of(
                [today.table.ids[at]],
                f"{today.table.place(at)}: it reasons before its answer. The chat template of "
                f"{asker.weights.name} has no place for reasoning, so data.answer_schema would "
                "leave no room for it. Make the reasoning the schema's first field, "
                "or take it out.",
            )
