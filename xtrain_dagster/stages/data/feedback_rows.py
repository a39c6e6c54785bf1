"""An entry of feedback as the rows that a method learns from, or with the reason for none."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from xtrain_dagster.stages.data.dedupe.same_answer import words_hash
from xtrain_dagster.stages.data.parse import Parsed, ParseRules, parse_record
from xtrain_dagster.stages.data.row import Kind, Message
from xtrain_dagster.stages.data.sources.feedback import Entry
from xtrain_dagster.stages.data.sources.pinned import PinnedSource
from xtrain_dagster.stages.data.verdicts import AGED_OUT, REJECTED, UNPAIRED, Verdict, context_of
from xtrain_dagster.stages.data.wording import fingerprint, said
from xtrain_dagster.traffic.feedback import Feedback

DETAILS = {
    REJECTED: "it was rated bad, which only kto can learn from, and only if it is whole",
    UNPAIRED: "a pair takes a correction, and another answer that it corrects",
    AGED_OUT: "it is older than window_days",
}


def parse_entry(line: int, entry: Entry, rules: ParseRules) -> list[Parsed]:
    """As `parse_record`. The id of what was judged takes the place of `data.id_column`."""
    key = fingerprint(entry.logged.id)
    if not entry.logged.record:
        return [Parsed(line, key=key, reason="excluded", detail="it has been erased")]
    parsed = _rows(line, entry.logged.read(), replace(rules, generate=None, slices=()))
    if entry.has_aged:
        parsed = [_dropped(each, AGED_OUT) for each in parsed]
    return [each._replace(key=key) for each in parsed]


def feedback_notices(tables: Sequence[tuple[str, pa.Table]], source: PinnedSource) -> list[str]:
    """Invalid entries stop no run here: nobody can mend them, and the first may be the only one."""
    if not tables:
        return [f"{source.field} has no feedback yet."]
    ((name, table),) = tables
    bad = table.select(["line", "reason", "detail"]).filter(pc.field("reason") == "invalid")
    return [
        f"{bad.num_rows:,} entries of feedback are invalid and were dropped, such as "
        f"{name}:{first['line']}: {first['detail']}."
        for first in bad.slice(0, 1).to_pylist()
    ]


def _rows(line: int, feedback: Feedback, rules: ParseRules) -> list[Parsed]:
    prompt, tools = _prompt(feedback), {"tools": [*feedback.tools]} if feedback.tools else {}
    answer, correction = feedback.answer, feedback.correction
    if not feedback.is_whole and (correction or feedback.rating):
        answer = None
    right = correction or (answer if feedback.rating else None)
    wrong = answer if answer and (right is None or _hash(answer) != _hash(right)) else None

    if right is None and wrong is None:
        return [Parsed(line, reason="empty", detail="it has no whole answer")]

    words = words_hash(said(wrong)) if wrong and right else None
    if right and words == words_hash(said(right)):
        words = None

    def parse(rules: ParseRules, reply: Message | None, **more: Any) -> Parsed:
        turns = [*prompt, reply] if reply else prompt
        (parsed,) = parse_record(line, {"messages": turns, **tools, **more}, rules)
        if parsed.row is None:
            return parsed
        context, judged = context_of(parsed.as_row()), _hash(wrong) if wrong else None
        verdict = Verdict("rejected", context, judged, feedback.row, feedback.at.timestamp())
        if more.get("label") is not False:
            verdict = verdict._replace(kind="corrected" if correction else "approved", words=words)
        return parsed._replace(found=verdict.as_text())

    def no_row(reason: str, kind: Kind, reply: Message | None, **more: Any) -> list[Parsed]:
        """In a form that the method does not take, so that its id is no row's."""
        return [_dropped(parse(replace(rules, kind=kind, schema=None), reply, **more), reason)]

    if right is None and not (rules.kind == "feedback" and feedback.is_whole):
        return no_row(REJECTED, "feedback", wrong, label=False)
    if rules.kind == "feedback":
        sides = ((right, True), (wrong, False))
        rows = [parse(rules, reply, label=label) for reply, label in sides if reply]
        return [each for each in rows if each.row] or rows[:1]
    if rules.kind != "preference":
        return [parse(rules, right)]
    if not wrong or not said(wrong).strip():
        return no_row(UNPAIRED, "conversation", right)
    return [parse(rules, None, chosen=[right], rejected=[wrong])]


def _prompt(feedback: Feedback) -> list[Message]:
    """Nobody rated a captured chat's earlier replies. Those of a row of the data are people's."""
    turns = [*feedback.messages]
    if feedback.has_default_system and turns and turns[0]["role"] == "system":
        del turns[0]
    if feedback.row:
        return turns
    return [turn | {"weight": 0} if turn["role"] == "assistant" else turn for turn in turns]


def _hash(reply: Message) -> int:
    return fingerprint(said(reply).strip())


def _dropped(parsed: Parsed, reason: str) -> Parsed:
    """Its text stays, by which it is traced and excluded, and overrules other entries."""
    return parsed._replace(reason=reason, detail=DETAILS[reason])
