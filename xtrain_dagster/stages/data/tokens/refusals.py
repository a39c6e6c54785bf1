"""When too few rows come through tokenising whole to go on with, and what to tell the user."""

import pyarrow as pa
import pyarrow.compute as pc

from xtrain_dagster.base.errors import refusal_of
from xtrain_dagster.recipe.data import Data
from xtrain_dagster.stages.data.refusals import CAUSES_SHOWN, MIN_TRAINING_ROWS

MOST_UNENDED = 0.5
"""A cut row teaches nothing false, as long as most others show where a reply ends."""
REMEDY = "Mend the rows, or set model.chat_template or model.chat_template_kwargs"


def check_tokenised(account: pa.Table, data: Data) -> None:
    """Of the training rows."""
    total, kept = account.num_rows, account.filter(pc.field("reason").is_null())
    unfit = account.filter(pc.field("reason") == "unrenderable")
    if unfit.num_rows > data.max_invalid_fraction * total:
        first = unfit.slice(0, CAUSES_SHOWN).to_pylist()
        listed = "".join(f"\n  row {row['id']}: {row['detail']}" for row in first)
        raise refusal_of(
            unfit["id"].to_pylist(),
            f"{unfit.num_rows:,} of {total:,} training rows do not fit the model's chat template "
            "or tokenizer, and data.max_invalid_fraction allows "
            f"{data.max_invalid_fraction * 100:g}%.{listed}\n"
            f"{REMEDY}. To find a row's file and line: xtrain data why ID",
        )
    if kept.num_rows < MIN_TRAINING_ROWS:
        dropped = account.filter(pc.field("reason").is_valid())
        (row,) = dropped.slice(0, 1).to_pylist()
        remedy = REMEDY if row["reason"] == "unrenderable" else "Raise data.seq_len"
        raise refusal_of(
            dropped["id"].to_pylist(),
            f"Training needs at least {MIN_TRAINING_ROWS} rows, and {kept.num_rows} of {total:,} "
            f"remain once tokenised. Row {row['id']} was dropped as {row['reason']}: "
            f"{row['detail']}. {remedy}.",
        )
    unended = kept.filter(~pc.field("ends"))
    if unended.num_rows > MOST_UNENDED * kept.num_rows:
        raise refusal_of(
            unended["id"].to_pylist(),
            f"data.seq_len, {data.seq_len:,} tokens, cuts the stop token off {unended.num_rows:,} "
            f"of {kept.num_rows:,} training rows, so the model would not learn to stop. Raise it "
            f"(the longest has {pc.max(unended['length']).as_py():,}), or set data.overlong: drop.",
        )
