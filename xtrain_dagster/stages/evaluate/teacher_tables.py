"""The teacher beside the student, on a report's pages."""

from collections.abc import Iterator

from xtrain_dagster.stages.evaluate.figures import Side, SideBySide, time_text
from xtrain_dagster.stages.evaluate.page_tables import Cell, PageTable

UNKNOWN = "unknown"
COLUMNS = {
    "Model": "",
    "Score": "number",
    "Time for an answer": "number",
    "Cost of 1,000 answers": "number",
}


def teacher_table(task: str, found: SideBySide) -> PageTable:
    rows = [
        _row(Cell("The teacher", found.teacher_name), found.teacher),
        _row(Cell("The student", "this model"), found.student),
    ]
    return PageTable("Teacher and student", COLUMNS, rows, (found.sentence(task), *_notes(found)))


def _row(name: Cell, side: Side) -> list[object]:
    seconds = side.seconds_per_answer
    pace = UNKNOWN if seconds is None else time_text(seconds)
    return [name, f"{side.score:.1f}", pace, Cell(*_costs(side))]


def _costs(side: Side) -> tuple[str, str]:
    """The measure that says most, and under it the others."""
    costs = []
    if side.cost_per_1000 is not None:
        cost = side.cost_per_1000
        costs.append(f"{cost:,.2f} by its price" if cost >= 1 else f"{cost:.3g} by its price")
    if side.device and side.seconds_per_answer is not None:
        costs.append(f"{time_text(1000 * side.seconds_per_answer)} of {side.device}")
    if side.prompt_tokens_per_1000 is not None:
        prompt, reply = side.prompt_tokens_per_1000, side.reply_tokens_per_1000
        costs.append(f"{prompt:,.0f} prompt and {reply:,.0f} reply tokens")
    first, *others = costs or [UNKNOWN]
    return first, ", ".join(others)


def _notes(found: SideBySide) -> Iterator[str]:
    yield (
        "The teacher's score decides nothing. Times are for answers that were asked together, "
        f"and the student's was measured on {found.timed_items:,} of the items."
    )
    if found.closed_book:
        yield "Both answered without the documents."
    if failures := found.teacher_failures:
        causes = ", ".join(f"{count:,} {cause}" for cause, count in sorted(failures.items()))
        yield f"Replies of the teacher that count as wrong: {causes}."
    if found.left_out:
        yield f"Left out on both sides, as the teacher had seen their answers: {found.left_out:,}."
