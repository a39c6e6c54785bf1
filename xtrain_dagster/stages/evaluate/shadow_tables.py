"""What a report shows of shadowing."""

from collections.abc import Iterator

from xtrain_dagster.base import markdown
from xtrain_dagster.stages.evaluate.page_tables import PageTable
from xtrain_dagster.stages.evaluate.shadow_figures import Agreement, Change, Shadow

CHANGES_ON_ASSET_PAGE = 20
PEOPLE: dict[Agreement, str] = {
    "agrees": "for the change",
    "disagrees": "against the change",
    "neither": "for neither answer",
}


def shadow_tables(shadow: Shadow, most: int | None = None) -> Iterator[PageTable]:
    if shadow.moves:
        columns = {f"Release {shadow.release}": "quote", "Candidate": "quote", "Prompts": "number"}
        moves = [(each.before, each.after, each.prompts) for each in shadow.moves]
        yield PageTable("Commonest moves", columns, moves)
    if changes := shadow.changes[:most]:
        columns = {"Request": "", f"Release {shadow.release}": "", "Candidate": "", "Feedback": ""}
        rows: list[tuple[str, ...]]
        rows = [(c.id, c.before or "", c.after or "", feedback_text(c)) for c in changes]
        if not shadow.moves:
            columns, rows = {"Request": "", "Feedback": ""}, [row[::3] for row in rows]
        title = f"Changed requests: {len(rows):,} of {shadow.all.changed:,}"
        yield PageTable(title, columns, rows)


def shadow_page(shadow: Shadow) -> Iterator[str]:
    """Its part of the asset's page."""
    yield "#### Shadowing"
    page = [f"The changed prompts, until they expire: {shadow.page}"] if shadow.page else []
    lines = (*shadow.sentences(), *shadow.notes, *page)
    yield "\n".join(f"- {markdown.escape(line, 1000)}" for line in lines)
    yield from (table.as_markdown() for table in shadow_tables(shadow, CHANGES_ON_ASSET_PAGE))


def feedback_text(change: Change) -> str:
    said = [PEOPLE[change.feedback]] if change.feedback else []
    return "; ".join([*said, *(["trained on"] if change.trained else [])])


def page_under_home(shadow: Shadow) -> str:
    """As `traffic/RECIPE/shadow/NAME`."""
    assert shadow.page is not None
    return "/".join(shadow.page.parts[-4:])
