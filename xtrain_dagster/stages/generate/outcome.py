"""What came of asking the teacher: when it is too little, and what to tell the user."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import groupby

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from xtrain_dagster.base import markdown
from xtrain_dagster.base.errors import StageError
from xtrain_dagster.stages.asking.caps import cost_text
from xtrain_dagster.stages.asking.request import Spending
from xtrain_dagster.stages.data.arrow_files import Gather
from xtrain_dagster.stages.data.parse import Parsed
from xtrain_dagster.stages.data.shards import rows_in
from xtrain_dagster.stages.data.wording import answer_text, said
from xtrain_dagster.stages.data.written import UNWRITTEN
from xtrain_dagster.stages.generate.stages import WritingMetrics
from xtrain_dagster.stages.generate.writer import CAUSES

SAMPLES = 5
FEW = 2
"""So many failures say nothing of a teacher, however few rows it was asked for."""
ENOUGH = 20
"""So many failures before the first row show that a teacher does not work."""
REMEDIES = {
    CAUSES["cut off"]: "Raise teacher.max_tokens",
    CAUSES["empty"]: "Check that it is a chat model, and raise teacher.max_tokens if it reasons",
    CAUSES["too long"]: "Shorten the prompts, or lower teacher.examples or teacher.max_tokens",
    CAUSES["unreadable"]: "Name a teacher that can be held to a JSON schema",
}


def within_limit(records: Iterable[Parsed], total: int, new: int, most: float) -> Iterator[Parsed]:
    """Stops as soon as too many have given no row, so that no more is paid.

    `total` includes what people have answered, so that answering more never stops a run. A teacher
    that gives no row at all is held to the share of the `new` requests.
    """
    failed: Counter[str] = Counter()
    of_all = min(max(most * total, FEW), max(total - 1, FEW)) if most else 0
    for done, (_, group) in enumerate(groupby(records, lambda each: each.made_from), 1):
        of_one = [*group]
        if not any(each.row for each in of_one):
            failed[_cause(of_one[0].detail)] += 1
            gives_nothing = new > 0 and failed.total() == done
            allowed = min(of_all, max(most * new, ENOUGH - 1)) if gives_nothing else of_all
            if failed.total() > allowed:
                remedy = REMEDIES.get(failed.most_common(1)[0][0], "Name another teacher")
                raise StageError(
                    f"teacher: {failed.total():,} of the first {done:,} requests gave no row, and "
                    f"{int(allowed):,} may fail ({_counted(failed)}). The "
                    f"last: {of_one[0].detail}.\n{remedy}, or raise data.max_invalid_fraction. "
                    "The replies so far are stored. To ask the failed ones again as they are, "
                    "run with --force written_rows."
                )
        yield from of_one


def metrics_of(table: pa.Table, teacher: str, waiting: int, spent: Spending) -> WritingMetrics:
    details = table["detail"].filter(pc.equal(table["reason"], UNWRITTEN)).to_pylist()
    return WritingMetrics(
        teacher=teacher,
        waiting=waiting,
        written=table["reason"].null_count,
        unwritten=dict(Counter(map(_cause, details)).most_common()),
        requests=spent.requests,
        stored=spent.stored,
        prompt_tokens=spent.prompt_tokens,
        completion_tokens=spent.completion_tokens,
        is_estimate=spent.is_estimate,
        cost=spent.cost,
    )


def unwritten_notice(metrics: WritingMetrics) -> list[str]:
    if not (count := sum(metrics.unwritten.values())):
        return []
    return [f"{count:,} rows were dropped as unwritten ({_counted(metrics.unwritten)})."]


def repeated_notice(expected: Spending) -> list[str]:
    if not expected.repeated:
        return []
    return [
        f"{expected.repeated:,} prompts are asked again, since they were answered with other "
        "labels or with no examples."
    ]


def barren_documents(table: pa.Table, passages: Mapping[str, Sequence[str]]) -> list[str]:
    """`passages` has the ids of each file's."""
    fruitful = set(table["made_from"].filter(table["reason"].is_null()).to_pylist())
    names = [name for name, ids in passages.items() if ids and fruitful.isdisjoint(ids)]
    return [f"No row was written on {', '.join(names)}."] if names else []


def page(table: pa.Table, metrics: WritingMetrics) -> str:
    figures = [
        ("Teacher", metrics.teacher),
        ("Prompts or passages", f"{metrics.waiting:,}"),
        ("Rows written", f"{metrics.written:,}"),
        *((f"Unwritten: {cause}", f"{count:,}") for cause, count in metrics.unwritten.items()),
        ("Requests made", f"{metrics.requests:,}"),
        ("Replies that were stored", f"{metrics.stored:,}"),
        ("Tokens in and out", f"{metrics.prompt_tokens:,} and {metrics.completion_tokens:,}"),
    ]
    if metrics.cost is not None:
        figures.append(("Cost", cost_text(metrics.cost)))
    sections = [markdown.table(("", "In this build"), figures)]
    if metrics.is_estimate:
        sections.append("The teacher did not count all its tokens, so some are estimated.")
    kept = np.flatnonzero(np.asarray(table["reason"].is_null(), bool))
    spread = kept[:: max(1, len(kept) // SAMPLES)][:SAMPLES]
    if len(spread):
        rows = rows_in(Gather(table.select(["id", "row"])).take(spread))
        samples = [(said(row.messages[-2]), answer_text(row)) for row in rows]
        sections += ["### Model-written rows", markdown.table(("Prompt", "Answer"), samples)]
    return "\n\n".join(sections) + "\n"


def _cause(detail: str | None) -> str:
    return str(detail).partition(":")[0]


def _counted(causes: Mapping[str, int]) -> str:
    return "; ".join(f"{count:,} because {cause}" for cause, count in causes.items())
