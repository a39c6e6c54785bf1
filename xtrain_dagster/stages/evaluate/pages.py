"""A report for people: report.html, and the same in Markdown for the asset's page."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import jinja2

from xtrain_dagster.base import markdown
from xtrain_dagster.base.numbers import delta_text, file_size_text, interval_text, score_text
from xtrain_dagster.stages.evaluate.report import TITLES, Comparison, Report, Slice, TaskReport
from xtrain_dagster.store.entry import PAGE

HTML = "report.html"
HEADLINES = {"pass": "Passed", "fail": "Refused", "ungated": "Ungated"}
FLIPS_ON_ASSET_PAGE = 10
SLICES_SHOWN, SLICES_ON_ASSET_PAGE = 200, 20


@dataclass(frozen=True)
class TrendPoint:
    """On the trend's chart, from 0 to 1 both ways."""

    label: str
    score: float
    note: str
    x: float
    y: float


def write_pages(report: Report, folder: Path) -> None:
    pages = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    wording = (score_text, delta_text, interval_text, outcome, size_text)
    parts = (trend, flipped, reach, worst_slices, shown_tasks)
    pages.globals |= {function.__name__: function for function in (*wording, *parts)}
    html = pages.get_template(HTML).render(report=report, titles=TITLES, headlines=HEADLINES)
    (folder / HTML).write_text(html, encoding="utf-8", errors="replace")
    (folder / PAGE).write_text("\n\n".join(_summary(report)), encoding="utf-8", errors="replace")


def outcome(found: Comparison) -> str:
    if found.refused:
        return "refused"
    change = f"clear {found.clear}" if found.clear else "no clear change"
    return change if found.threshold is not None else f"{change}; report only"


def size_text(report: Report) -> str:
    assert report.export is not None
    size, before = report.export.bytes, report.export.unquantized_bytes
    return (
        f"{report.export.scheme}: {file_size_text(size)}, {size / before:.0%} of the "
        f"{file_size_text(before)} that the unquantized weights take in "
        f"{report.export.unquantized_dtype}."
    )


def reach(each: TaskReport) -> float:
    """How far either side of zero a task's interval bars must reach."""
    ends = [
        end for c in each.comparisons for end in (c.delta, c.threshold or 0, *(c.interval or ()))
    ]
    return 1.1 * max([1.0, *map(abs, ends)])


def worst_slices(each: TaskReport) -> list[tuple[Slice, float | None]]:
    """With the score before, for one that collapsed. Those come first."""
    before = {(s.column, s.value): s.before for c in each.comparisons[::-1] for s in c.collapsed}
    sign = 1 if each.task.higher_is_better else -1
    pairs = [(part, before.get((part.column, part.value))) for part in each.slices]
    return sorted(pairs, key=lambda pair: (pair[1] is None, sign * pair[0].score))[:SLICES_SHOWN]


def shown_tasks(report: Report) -> list[TaskReport]:
    """The trained rows say something only when they refuse."""
    return [
        each
        for each in (*report.tasks, *report.earlier)
        if each.task.basis != "trained" or any(found.refused for found in each.comparisons)
    ]


def flipped(each: TaskReport) -> list[Comparison]:
    """Comparisons with items to show: refusals first, and a release in two roles once."""
    ordered = sorted(each.comparisons, key=lambda found: not found.refused)
    first = {found.name: found for found in reversed(ordered)}
    return [found for found in ordered if found.flips and first[found.name] is found]


def trend(report: Report, each: TaskReport) -> list[TrendPoint]:
    name = each.task.name
    past = [(str(r.number), r.scores[name], r.standing) for r in report.trend if name in r.scores]
    if not past:
        return []
    scores = past if each.score is None else [*past, ("candidate", each.score, "")]
    low, high = min(score for _, score, _ in scores), max(score for _, score, _ in scores)
    # Without a least span, a one-item change would fill the chart.
    span = max(high - low, 10 if each.task.unit == "points" else abs(high) / 10, 1e-9)
    steps = max(1, len(scores) - 1)
    return [
        TrendPoint(label, score, note, n / steps, 0.5 + (score - (low + high) / 2) / span)
        for n, (label, score, note) in enumerate(scores)
    ]


def _summary(report: Report) -> Iterator[str]:
    yield f"### {HEADLINES[report.verdict]}"
    sentences = [*(report.reasons or report.against_live), *report.live_fails, *report.new_data]
    sentences += [*report.advice, *([size_text(report)] if report.export else []), *report.notices]
    yield "\n".join(f"- {markdown.escape(sentence, 600)}" for sentence in sentences)
    for each in shown_tasks(report):
        task = each.task
        interval = " to ".join(score_text(task, end) for end in each.interval or ())
        yield f"#### {markdown.escape(task.name)}: {score_text(task, each.score)}"
        yield markdown.escape(
            f"{task.metric}, {task.items} items, 95% interval {interval or 'none'}"
        )
        header = ["Against", "Its score", "Difference", "95% interval", "Detectable drop", "Result"]
        yield markdown.table(header, (_row(each, found) for found in each.comparisons))
        if parts := worst_slices(each)[:SLICES_ON_ASSET_PAGE]:
            yield markdown.table(
                ["Slice", "Items", "Score", "Collapsed from"],
                (
                    (
                        f"{part.column}: {part.value}",
                        part.items,
                        score_text(task, part.score),
                        "" if before is None else score_text(task, before),
                    )
                    for part, before in parts
                ),
            )
        if each.confusions:
            rows = ((one.label, one.answer, one.items) for one in each.confusions)
            yield markdown.table(["Label", "Taken for", "Items"], rows)
        if points := trend(report, each)[-12:]:
            scores = ["Score", *(score_text(task, point.score) for point in points)]
            yield markdown.table(["Release", *(point.label for point in points)], [scores])
        for found in flipped(each)[:1]:
            shown = found.flips[:FLIPS_ON_ASSET_PAGE]
            yield f"Worse than {TITLES[found.role]}: {len(shown)} of {found.lost} items"
            yield markdown.table(
                ["Question", "Reference", "Before", "Now"],
                ((flip.prompt, flip.reference, flip.before, flip.after) for flip in shown),
            )


def _row(each: TaskReport, found: Comparison) -> list[str]:
    visible = found.detectable_drop
    return [
        f"{TITLES[found.role]} ({found.name})",
        score_text(each.task, found.score),
        delta_text(each.task, found.delta),
        interval_text(found.interval),
        "none" if visible is None else delta_text(each.task, visible, ""),
        outcome(found),
    ]
