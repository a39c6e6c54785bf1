"""Which captured or rated answers repeat an excluded row.

Feedback has no other copy, so to begin like such a row is not enough.
"""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from xtrain_dagster.stages.data.eval_sets.excluded_items import not_excluded
from xtrain_dagster.stages.data.eval_sets.items import Item
from xtrain_dagster.stages.data.excluded_hashes import Exclusions
from xtrain_dagster.stages.data.quotes import COMMON_ROWS, FEWEST_LETTERS, LETTERS
from xtrain_dagster.stages.data.row import Message, Row, content_id, dump_row
from xtrain_dagster.stages.data.wording import fingerprint, joined_text, normalise, said
from xtrain_dagster.stages.evaluate.build_answering import LONGEST_ONE_OFF


class Exchange(NamedTuple):
    id: str
    messages: tuple[Message, ...]
    replies: tuple[Message, ...]
    """The one that counts as right comes first."""
    row: str | None = None

    @property
    def completion(self) -> str:
        return self.id.partition("#")[0]

    def as_rows(self) -> list[Row]:
        return [Row("", "conversation", (*self.messages, reply)) for reply in self.replies]


def excluded_exchanges(batch: Sequence[Exchange], exclusions: Exclusions) -> list[Exchange]:
    """Those that are listed, have a listed row's prompt, or repeat its text in any one turn."""
    ids, prompts = exclusions.by_id().keys(), [joined_text(each.messages) for each in batch]
    answers = (" ".join(map(said, each.replies[:1])) for each in batch)
    asked = _like_excluded(dict(zip(prompts, answers, strict=True)), exclusions)
    turns = [*map(_turns, batch)]
    repeated = _repeated(Counter(text for texts in turns for text in texts), exclusions)
    return [
        each
        for each, prompt, texts in zip(batch, prompts, turns, strict=True)
        if prompt in asked or not repeated.isdisjoint(texts) or not ids.isdisjoint(_names(each))
    ]


def _names(exchange: Exchange) -> Iterable[str | None]:
    rows = (content_id(dump_row(row)) for row in exchange.as_rows())
    return exchange.id, exchange.completion, exchange.row, *rows


def _turns(exchange: Exchange) -> set[str]:
    turns = (each for each in (*exchange.messages, *exchange.replies) if each["role"] != "system")
    return {text for each in turns if len(text := said(each).strip()) >= FEWEST_LETTERS}


def _repeated(counts: Counter[str], exclusions: Exclusions) -> set[str]:
    """What is short and common, such as a greeting or a label, is nobody's."""
    own = [text for text, count in counts.items() if len(text) > LETTERS or count <= COMMON_ROWS]
    asked = _like_excluded(dict.fromkeys(map(normalise, own), ""), exclusions)
    replies = {reply for _, reply in exclusions.by_exchange()}
    rare = (text for text in own if len(text) > LONGEST_ONE_OFF and counts[text] <= COMMON_ROWS)
    copied = {text for text in rare if fingerprint(text) in replies}
    return copied | {text for text in own if normalise(text) in asked}


def _like_excluded(answers: Mapping[str, str], exclusions: Exclusions) -> set[str]:
    """Among prompts, each given once with an answer, or a popular one would pass for a template."""
    items = [
        Item(task="", id="", prompt="", text=prompt, reference=answer)
        for prompt, answer in answers.items()
    ]
    kept, listed = {item.text for item in not_excluded(items, exclusions)}, exclusions.prompts()
    return {prompt for prompt in answers if prompt not in kept or fingerprint(prompt) in listed}
