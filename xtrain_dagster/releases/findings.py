"""What the check of the data found."""

from collections.abc import Sequence

from pydantic import Field

from xtrain_dagster.base.hashing import hash_value
from xtrain_dagster.base.record import Record, Stored

FINDINGS = "findings.json"
ROWS_SHOWN, FINDINGS_SHOWN = 3, 6


class Finding(Record):
    id: str
    """A hash of the content that it is about. Accepting it accepts that content for good."""
    text: str
    rows: tuple[str, ...] = ()
    """A few of the rows, each with its file and line."""
    files: tuple[str, ...] = ()
    """Those whose new rows are at fault, as `source_rows` names them. None if no file's are."""
    lines: tuple[int, ...] = Field(default=(), exclude_if=lambda lines: not lines)
    """Where only some new rows of its one file are at fault, as of feedback: their lines."""
    disputed: tuple[str, ...] = Field(default=(), exclude_if=lambda ids: not ids)
    """For a flood of feedback, the ids of the rows by which it is known again as it grows."""


class Findings(Stored):
    findings: tuple[Finding, ...] = ()
    new: tuple[str, ...] = ()
    """What has changed since the live release, suspicious or not."""


def finding(
    about: object,
    text: str,
    rows: Sequence[str] = (),
    files: Sequence[str] = (),
    lines: Sequence[int] = (),
) -> Finding:
    return Finding(
        id=hash_value(about)[:32],
        text=text,
        rows=(*rows[:ROWS_SHOWN],),
        files=(*files,),
        lines=(*lines,),
    )


def objection_to(findings: Sequence[Finding], recipe: str) -> str:
    lines = ["The data looks wrong, so nothing was trained or published."]
    for each in findings[:FINDINGS_SHOWN]:
        lines += [f"  {each.text}", *(f"    {row}" for row in each.rows)]
    if more := len(findings[FINDINGS_SHOWN:]):
        lines.append(f"  There are {more} more findings, on the page of the check data_check.")
    if any(each.disputed for each in findings):
        lines.append(
            "Feedback is mended by newer feedback on the same ids. Or data.quarantine: true sets "
            "such a stretch aside, if the rest is sound."
        )
    lines.append(
        "Mend the data and run again. If it is right as it is, accept it for good: "
        f"xtrain run {recipe} --accept-data"
    )
    return "\n".join(lines)
