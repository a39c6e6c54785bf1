"""The judge on a report's pages: how it did on its own test, and its reasons."""

from collections.abc import Iterator

from xtrain_dagster.stages.evaluate.judging.results import SuiteResult
from xtrain_dagster.stages.evaluate.page_tables import Cell, PageTable
from xtrain_dagster.stages.evaluate.report import Report, TaskReport

KIND_COLUMNS = {
    "Planted answers": "",
    "Should be": "",
    "Asked": "number",
    "Misjudged": "number",
    "Most allowed": "number",
}
PEOPLE_COLUMNS = {"Marked by": "", "Agrees with people": "number", "Cohen's kappa": "number"}
REASON_COLUMNS = {
    "Question": "quote",
    "Reference": "quote",
    "Answer": "quote",
    "The judge's reason": "quote",
}


def judge_test_tables(suite: SuiteResult) -> Iterator[PageTable]:
    if suite.kinds:
        rows = [
            (
                kind.kind.capitalize(),
                "accepted" if kind.is_right else "rejected",
                kind.asked,
                Cell(str(kind.errors), refused=kind.errors > kind.allowed),
                kind.allowed,
            )
            for kind in suite.kinds
        ]
        yield PageTable("The judge's own test", KIND_COLUMNS, rows)
    if people := suite.people:
        markers = [("The judge", f"{people.agreement:.1%}", f"{people.kappa:.2f}")]
        if people.substring_agreement is not None:
            share, kappa = people.substring_agreement, people.substring_kappa
            markers.append(("A substring match", f"{share:.1%}", f"{kappa:.2f}"))
        title = f"On {people.answers:,} answers that people marked"
        yield PageTable(title, PEOPLE_COLUMNS, markers)


def reason_tables(report: Report, each: TaskReport, most: int | None = None) -> Iterator[PageTable]:
    sample = report.judging.samples.get(each.task.name) if report.judging else None
    if sample is None:
        return
    for is_right, word, total in ((False, "wrong", sample.wrong), (True, "right", sample.right)):
        items = [item for item in sample.items if item.is_right == is_right][:most]
        if rows := [(item.prompt, item.reference, item.answer, item.reason) for item in items]:
            title = f"Marked {word} by the judge: {len(rows)} of {total:,} answers"
            yield PageTable(title, REASON_COLUMNS, rows)
