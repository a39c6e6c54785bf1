"""Exclusion of questions that stand in no row, as those that people have given verdicts on."""

from collections.abc import Sequence
from contextlib import suppress

from xtrain_dagster.stages.data.eval_sets.excluded_items import not_excluded
from xtrain_dagster.stages.data.eval_sets.items import Item
from xtrain_dagster.stages.data.excluded_hashes import Exclusions
from xtrain_dagster.stages.data.messages import turn
from xtrain_dagster.stages.data.row import Message, Row, content_id, dump_row
from xtrain_dagster.stages.data.wording import fingerprint, joined_text

Question = tuple[tuple[Message, ...], tuple[str, ...]]
"""All that comes before the answer, and the references."""


def names_of(question: Question) -> tuple[str, ...]:
    """For `Request.about`: the ids that it would have as a row, and the hash of its prompt."""
    messages, references = question
    ids = []
    for reference in references:
        with suppress(UnicodeError):  # No row has such a text.
            row = Row("", "conversation", (*messages, turn("assistant", reference)))
            ids.append(content_id(dump_row(row)))
    return (*ids, str(fingerprint(joined_text(messages))))


def excluded_questions(questions: Sequence[Question], exclusions: Exclusions) -> set[int]:
    """The positions of those that are an excluded row's, whatever their references, or like it."""
    if not exclusions.known:
        return set()
    listed = {*exclusions.by_id(), *map(str, exclusions.prompts())}
    names = [names_of(each) for each in questions]
    # Each once, or a question with many verdicts would pass for a template.
    items = {
        own[-1]: Item(
            task="", id=own[-1], prompt="", text="", reference=" ".join(refs[:1]), messages=messages
        )
        for own, (messages, refs) in zip(names, questions, strict=True)
    }
    kept = {item.id for item in not_excluded([*items.values()], exclusions)}
    kept -= {own[-1] for own in names if not listed.isdisjoint(own)}
    return {n for n, own in enumerate(names) if own[-1] not in kept}
