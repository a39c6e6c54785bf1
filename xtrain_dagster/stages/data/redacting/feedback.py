"""Feedback that was given before redaction was turned on."""

from collections.abc import Sequence

from xtrain_dagster.personal_data.redactor import Redactor
from xtrain_dagster.stages.data.feedback_rows import parse_entry
from xtrain_dagster.stages.data.parse import Parsed, ParseRules
from xtrain_dagster.stages.data.sources.feedback import Entry
from xtrain_dagster.traffic.feedback import Feedback


def redacted_feedback(entry: Feedback, redactor: Redactor) -> Feedback:
    messages, tools, (answer, correction) = redactor.chat(
        entry.messages, entry.tools, entry.answer, entry.correction
    )
    texts = {"messages": messages, "tools": tools, "answer": answer, "correction": correction}
    return entry.model_copy(update=texts)


def with_redacted_verdicts(
    rows: Sequence[Parsed], entry: Entry, rules: ParseRules, redactor: Redactor
) -> list[Parsed]:
    """An entry overrules rows and other entries by hashes, which must be of redacted texts too."""
    if not entry.logged.record:
        return [*rows]
    if (new := redacted_feedback(old := entry.logged.read(), redactor)) == old:
        return [*rows]
    logged = entry.logged._replace(record=new.model_dump_json().encode())
    twins = parse_entry(rows[0].line, entry._replace(logged=logged), rules)
    if len(twins) != len(rows):  # The correction differed only in a value.
        return twins
    return [
        row._replace(found=twin.found, prompt=twin.prompt, answer=twin.answer) if row.found else row
        for row, twin in zip(rows, twins, strict=True)
    ]
