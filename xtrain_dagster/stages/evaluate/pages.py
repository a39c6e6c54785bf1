"""A report for people: report.html, and the same tables in Markdown for the asset's page."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import jinja2

from xtrain_dagster.base import markdown
from xtrain_dagster.base.numbers import delta_text, file_size_text, interval_text, score_text
from xtrain_dagster.stages.data.eval_sets.items import Task
from xtrain_dagster.stages.evaluate.fields import WHERE_GIVEN
from xtrain_dagster.stages.evaluate.figures import Confidence, share_text
from xtrain_dagster.stages.evaluate.judge_tables import judge_test_tables, reason_tables
from xtrain_dagster.stages.evaluate.page_tables import Cell, PageTable
from xtrain_dagster.stages.evaluate.report import TITLES, Comparison, Flip, Report, TaskReport
from xtrain_dagster.stages.evaluate.shadow_tables import page_under_home, shadow_page, shadow_tables
from xtrain_dagster.stages.evaluate.teacher_tables import teacher_table
from xtrain_dagster.store.entry import PAGE

HTML = "report.html"
HEADLINES = {"pass": "Passed", "fail": "Refused", "ungated": "Ungated"}
FLIPS_ON_ASSET_PAGE = 10
SLICES_SHOWN, SLICES_ON_ASSET_PAGE = 200, 20
COMPARISON_COLUMNS = {
    "Against": "",
    "Its score": "number",
    "Difference": "number",
    "95% interval": "",
    "Threshold": "number",
    "Detectable drop": "number",
    "Result": "",
}
FLIP_COLUMNS = {"Question": "question", "Reference": "quote", "Before": "before", "Now": "after"}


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
    texts = (score_text, size_text, task_text)
    parts = (shown_tasks, score_tables, reach, trend, flip_tables, reason_tables, coverage_table)
    shadows = (shadow_tables, page_under_home)
    pages.globals |= {function.__name__: function for function in (*texts, *parts, *shadows)}
    html = pages.get_template(HTML).render(report=report, headlines=HEADLINES)
    (folder / HTML).write_text(html, encoding="utf-8", errors="replace")
    (folder / PAGE).write_text("\n\n".join(_summary(report)), encoding="utf-8", errors="replace")


def baseline_page(name: str, scores: Sequence[tuple[Task, float | None]]) -> str:
    rows = [(task.title, task.metric, task.items, score_text(task, s)) for task, s in scores]
    table = markdown.table(["Task", "Metric", "Items", "Score"], rows)
    return (
        f"### {markdown.escape(name)}\n\n{table if rows else 'The recipe has nothing to score.'}\n"
    )


def size_text(report: Report) -> str:
    assert report.export is not None
    size, before = report.export.bytes, report.export.unquantized_bytes
    return (
        f"{report.export.scheme}: {file_size_text(size)}, {size / before:.0%} of the "
        f"{file_size_text(before)} that the unquantized weights take in "
        f"{report.export.unquantized_dtype}."
    )


def task_text(report: Report, each: TaskReport) -> str:
    task, better = each.task, "higher" if each.task.higher_is_better else "lower"
    facts = [f"{task.metric}, {better} is better", f"{task.items:,} items"]
    if judge := report.judge_of(task):
        facts.append(f"marked by {judge}")
    if task.agreement_with:
        facts.append("the references are the teacher's, so its mistakes count as agreement too")
    if task.source == "harness":
        facts.append(f"{task.fewshot or 'zero'}-shot")
    if task.basis in ("live", "champion"):
        facts.append("what that release was accepted on")
    if each.interval:
        facts.append("95% interval " + " to ".join(score_text(task, end) for end in each.interval))
    return " · ".join(facts)


def reach(each: TaskReport) -> float:
    """How far either side of zero a task's interval bars must reach."""
    ends = [
        end for c in each.comparisons for end in (c.delta, c.threshold or 0, *(c.interval or ()))
    ]
    return 1.1 * max([1.0, *map(abs, ends)])


def shown_tasks(report: Report) -> list[TaskReport]:
    """The trained rows say something only when they refuse."""
    return [
        each
        for each in report.all_tasks
        if each.task.basis != "trained" or any(found.refused for found in each.comparisons)
    ]


def score_tables(
    report: Report, each: TaskReport, most_slices: int = SLICES_SHOWN
) -> Iterator[PageTable]:
    if each.comparisons:
        rows = [_comparison_row(each.task, found) for found in each.comparisons]
        yield PageTable("", COMPARISON_COLUMNS, rows)
    if beside := report.side_by_side.get(each.task.name):
        yield teacher_table(each.task.name, beside)
    for suite in report.judging.tested if report.judging else ():
        if suite.suite == each.task.name:
            yield from judge_test_tables(suite)
    if each.fields:
        yield _worst_fields(each, most_slices)
    if each.slices:
        yield _worst_slices(each, most_slices)
    if each.confusions:
        columns = {"Label": "quote", "Taken for": "quote", "Items": "number"}
        confused = [(one.label, one.answer, one.items) for one in each.confusions]
        yield PageTable("Commonest confusions", columns, confused)


def coverage_table(confidence: Confidence) -> PageTable:
    rows = [
        (least, share_text(each.answered), "" if each.right is None else share_text(each.right))
        for least, each in confidence.at.items()
    ]
    name, share = ("Agreement", "Agrees") if confidence.agreement_with else ("Accuracy", "Right")
    columns = dict.fromkeys(("Least confidence", "Answered", f"{share}, of those"), "number")
    return PageTable(f"{name} against coverage", columns, rows)


def flip_tables(each: TaskReport, most: int | None = None) -> Iterator[PageTable]:
    """The items that got worse: refusals first, and a release in two roles once."""
    by_name: dict[str, Comparison] = {}
    for found in sorted(each.comparisons, key=lambda found: not found.refused):
        by_name.setdefault(found.name, found)
    for found in by_name.values():
        if rows := [_flip_row(flip) for flip in found.flips[:most]]:
            title = f"Worse than {TITLES[found.role]}: {len(rows)} of {found.lost} items"
            # Judged answers are long, and need the room that the question has beside labels.
            narrower = {"Question": "quote"} if found.flips[0].reasons else {}
            yield PageTable(title, FLIP_COLUMNS | narrower, rows)


def trend(report: Report, each: TaskReport) -> list[TrendPoint]:
    """Agreement with a teacher and a score on people's answers are never on one line."""
    name, is_agreement = each.task.name, bool(each.task.agreement_with)
    alike = (r for r in report.trend if (name in r.agreements) == is_agreement)
    past = [(str(r.number), r.scores[name], r.standing) for r in alike if name in r.scores]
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
        yield f"#### {markdown.escape(each.task.title)}: {score_text(each.task, each.score)}"
        yield markdown.escape(task_text(report, each), 600)
        for table in score_tables(report, each, SLICES_ON_ASSET_PAGE):
            yield table.as_markdown()
        if points := trend(report, each)[-12:]:
            scores = ["Score", *(score_text(each.task, point.score) for point in points)]
            yield markdown.table(["Release", *(point.label for point in points)], [scores])
        if flips := next(flip_tables(each, FLIPS_ON_ASSET_PAGE), None):
            yield flips.as_markdown()
        if reasons := next(reason_tables(report, each, FLIPS_ON_ASSET_PAGE), None):
            yield reasons.as_markdown()
    if report.shadow:
        yield from shadow_page(report.shadow)
    if report.confidence:
        yield "#### Confidence"
        yield markdown.escape(report.confidence.sentence(), 600)
        yield coverage_table(report.confidence).as_markdown()


def _flip_row(flip: Flip) -> list[object]:
    answers: list[object] = [flip.before, flip.after]
    if flip.reasons:
        answers = [
            Cell(answer or "(nothing)", f"The judge: {reason}")
            for answer, reason in zip((flip.before, flip.after), flip.reasons, strict=True)
        ]
    return [flip.prompt, flip.reference, *answers]


def _comparison_row(task: Task, found: Comparison) -> list[object]:
    margin = "" if found.margin is None else f"margin {delta_text(task, found.margin)}"
    result = f"clear {found.clear}" if found.clear else "no clear change"
    if found.threshold is None:
        result += "; report only"
    return [
        Cell(TITLES[found.role].capitalize(), found.name),
        score_text(task, found.score),
        Cell(delta_text(task, found.delta), f"{found.gained} better, {found.lost} worse"),
        Cell(interval_text(found.interval), refused=found.refused, bar=found),
        Cell(delta_text(task, found.threshold), margin),
        delta_text(task, found.detectable_drop, ""),
        Cell("refused", refused=True) if found.refused else result,
    ]


def _worst_fields(each: TaskReport, most: int) -> PageTable:
    """Those that collapsed come first. A release in two roles has one column."""
    rivals: dict[str, Comparison] = {}
    for found in (found for found in each.comparisons if found.fields):
        rivals.setdefault(found.name, found)
    theirs = [{(f.column, f.value): f.score for f in found.fields} for found in rivals.values()]
    collapsed = {(f.column, f.value) for found in each.comparisons for f in found.collapsed}
    worst = sorted(each.fields, key=lambda f: ((f.column, f.value) not in collapsed, f.score))
    rows = []
    for field in worst[:most]:
        key, score = (field.column, field.value), score_text(each.task, field.score)
        name = Cell(field.value, "where it is given" if field.column == WHERE_GIVEN else "")
        own = Cell(score, "collapsed", refused=True) if key in collapsed else score
        others = [score_text(each.task, scores[key]) if key in scores else "" for scores in theirs]
        rows.append((name, field.items, own, *others))
    own_title = "Agrees" if each.task.agreement_with else "Right"
    titles = ["Items", own_title, *(TITLES[found.role].capitalize() for found in rivals.values())]
    title = "By field" + (f": the worst {most} of {len(worst)}" if len(worst) > most else "")
    return PageTable(title, {"Field": "", **dict.fromkeys(titles, "number")}, rows)


def _worst_slices(each: TaskReport, most: int) -> PageTable:
    """Those that collapsed come first."""
    task, sign = each.task, 1 if each.task.higher_is_better else -1
    before = {
        (part.column, part.value): score_text(task, part.before)
        for found in reversed(each.comparisons)
        for part in found.collapsed
    }
    worst = sorted(each.slices, key=lambda s: ((s.column, s.value) not in before, sign * s.score))
    rows = []
    for part in worst[:most]:
        collapse = Cell(before.get((part.column, part.value), ""), refused=True)
        rows.append(
            (Cell(part.value, part.column), part.items, score_text(task, part.score), collapse)
        )
    title = "By " + " and ".join(dict.fromkeys(part.column for part in each.slices))
    if len(worst) > most:
        title += f": the worst {most} of {len(worst)}"
    score = "Recall" if task.labelled else "Score"
    if task.agreement_with:
        score = "Agreement"
    columns = {"Slice": "", "Items": "number", score: "number", "Collapsed from": "number"}
    return PageTable(title, columns, rows)
