"""What a release's own folder says of the traffic to expect. Every release with labels has it."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path

from xtrain_dagster.inference.answering import Answering
from xtrain_dagster.pipeline.drift.measures import THRESHOLDS, ExpectedShares, HeldOut
from xtrain_dagster.releases.release import TRAINED_ROWS
from xtrain_dagster.releases.verdict import REPORT
from xtrain_dagster.stages.data.eval_sets.answers import THINK, THINK_END, plain_answer
from xtrain_dagster.stages.data.wording import fingerprint
from xtrain_dagster.stages.evaluate.report import Report
from xtrain_dagster.stages.evaluate.scores import SCORES, ModelScores

FEEDBACK_FILE = r"^(data\.mix\[\d+\]:)?feedback$"
SPACES = ("", " ", "\n", "\n\n")
OPENINGS = ("", *(f"{THINK}{inner}{THINK_END}{after}" for inner in SPACES for after in SPACES))
"""A row's hash is of its whole reply, in which an empty block may come before the label."""


@dataclass(frozen=True)
class Marks:
    """Of the held-out items that did not come as feedback, by label."""

    wanted: Counter[str] = field(default_factory=Counter)
    given: Counter[str] = field(default_factory=Counter)
    right: Counter[str] = field(default_factory=Counter)


def read_reference(
    folder: Path, gate: str, answering: Answering
) -> tuple[HeldOut | None, ExpectedShares | None]:
    """Raises OSError or ValueError for a damaged release."""
    report = Report.read(folder / "reports" / gate / REPORT)
    if report.confidence is None:
        return None, None
    at, items = report.confidence.at, report.confidence.items
    held_out = HeldOut(items, {each: 1 - at[f"{each:g}"].answered for each in THRESHOLDS})
    if not (rows := training_rows(folder / TRAINED_ROWS, answering)).total():
        return held_out, None
    marks = _marks(report, ModelScores.read(folder / "reports" / gate / SCORES))
    if marks.given:
        return held_out, expected_shares(rows, marks)
    shares = {label: count / rows.total() for label, count in rows.items()}
    return held_out, ExpectedShares(shares, rows.total(), slack=1 - (at["0"].right or 0))


def expected_shares(rows: Mapping[str, int], marks: Marks) -> ExpectedShares:
    """A model that takes one label for another gives other shares than its rows have."""
    total, items = sum(rows.values()), marks.given.total()
    accuracy, answered = marks.right.total() / items, {}
    for label, count in rows.items():
        wanted, right = marks.wanted[label], marks.right[label]
        recall = right / wanted if wanted else accuracy
        mistaken = max(0, marks.given[label] - right) / max(1, items - wanted)
        answered[label] = count * recall + (total - count) * mistaken
    whole = sum(answered.values()) or 1
    # Each mistake leaves one label and joins another, and a few items may by luck show none.
    doubt = 2 * (items - marks.right.total() + 1) / items**2
    return ExpectedShares(
        {k: each / whole for k, each in answered.items()}, 1 / (1 / total + doubt)
    )


def training_rows(path: Path, answering: Answering) -> Counter[str]:
    """By label. Feedback is mostly of the hard labels, so its rows do not count.

    Nothing can be expected of a label that only feedback has taught, which is left out.
    """
    own, feedback = _answers(path, path.stat().st_mtime_ns)
    rows = Counter[str]()
    for label in answering.labels:
        texts = {label, answering.spellings.get(label, label)}
        hashes = {fingerprint((opening + text).strip()) for opening in OPENINGS for text in texts}
        count = sum(own[each] for each in hashes)
        if count or feedback.isdisjoint(hashes):
            rows[label] = count
    return rows


@lru_cache(maxsize=32)
def _answers(path: Path, modified: int) -> tuple[Counter[int], frozenset[int]]:
    """Kept, since the caretaker asks again and again, and there may be millions of rows."""
    import pyarrow.compute as pc
    import pyarrow.parquet as pq

    table = pq.read_table(path, columns=["file", "answer"], use_threads=False).drop_null()
    is_feedback = pc.match_substring_regex(table["file"], FEEDBACK_FILE)
    counts = pc.value_counts(table["answer"].filter(pc.invert(is_feedback)))
    own = zip(counts.field("values").to_pylist(), counts.field("counts").to_pylist(), strict=True)
    return Counter(dict(own)), frozenset(table["answer"].filter(is_feedback).to_pylist())


def _marks(report: Report, scores: ModelScores) -> Marks:
    from xtrain_dagster.stages.evaluate.slices import LABEL  # It loads SciPy.

    marks = Marks()
    for each in report.tasks:
        answered = scores.tasks[each.task.name]
        if each.task.metric != "exact_match" or not answered.probabilities:
            continue
        if rest := each.without_feedback:
            answered = answered.only(sorted({*range(len(answered.values))} - {*rest.left_out}))
        answers = answered.answers
        marks.given.update(answers)
        marks.right.update(a for a, points in zip(answers, answered.values, strict=True) if points)
        labels = {plain_answer(answer): answer for answer in answers}
        for part in (part for part in (rest or each).slices if part.column == LABEL):
            marks.wanted[labels.get(plain_answer(part.value), part.value)] += part.items
    return marks
