"""The live release's rows, as they compare with today's once `data.redact` has changed."""

from dataclasses import replace

import numpy as np
import pyarrow as pa

from xtrain_dagster.core.invocation import Invocation
from xtrain_dagster.personal_data.redactor import Redactor
from xtrain_dagster.releases.release import Reference
from xtrain_dagster.stages.data.redacting.answers import PLACEHOLDER
from xtrain_dagster.stages.data.wording import answer_text
from xtrain_dagster.stages.data_check.rows import Before, Today
from xtrain_dagster.stages.evaluate.as_served import AsServed


def as_redacted_today(before: Before, today: Today, live: Reference, run: Invocation) -> Before:
    """Rows that have become copies of others are not gone, nor is a redacted answer another."""
    served = AsServed(live, run)
    if not served.differs:
        return before
    origins, is_read = today.table.origins, np.asarray(today.table.table["reason"].is_null(), bool)
    merged = np.setdiff1d(origins[is_read], origins[today.distinct(today.is_kept)])
    rows = before.rows
    if before.looks_labelled:
        given, present = _answers_with_values(today, served.redactor), {*today.answers.tolist()}
        pairs = zip(rows["origin"].to_pylist(), rows["answer"].to_pylist(), strict=True)
        answers = [old if old in present else given.get(origin, old) for origin, old in pairs]
        at = rows.schema.get_field_index("answer")
        rows = rows.set_column(at, "answer", pa.array(answers, pa.int64()))
    return replace(before, rows=rows.filter(~np.isin(before.numbers("origin"), merged)))


def _answers_with_values(today: Today, earlier: Redactor | None) -> dict[int, int]:
    """The hash of each that one of the two redactions changes, by its row's origin."""
    own = np.flatnonzero(today.is_own_kept)
    answers, firsts = np.unique(today.answers[own], return_index=True)
    texts = [answer_text(row) for row in today.table.rows(own[firsts])]
    has_value = [
        bool(PLACEHOLDER.search(each)) for each in (earlier.texts(texts) if earlier else texts)
    ]
    own = own[np.isin(today.answers[own], answers[np.array(has_value, bool)])]
    return dict(zip(today.table.origins[own].tolist(), today.answers[own].tolist(), strict=True))
