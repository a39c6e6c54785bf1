"""Which answers are themselves personal data, so that redaction would take them away."""

import re
from collections.abc import Iterator

from xtrain_dagster.personal_data.redaction import PLACEHOLDERS
from xtrain_dagster.personal_data.redactor import Redactor
from xtrain_dagster.personal_data.repeats import Repeats
from xtrain_dagster.recipe.redact import KINDS
from xtrain_dagster.stages.data.redacting.answers import (
    PLACEHOLDER,
    answer_texts,
    is_mostly_placeholders,
    taught_replies,
)
from xtrain_dagster.stages.data.redacting.rows import redacted_row
from xtrain_dagster.stages.data.row import Row, with_reply

EVERY_KIND = Redactor.of_kinds(KINDS)
WORDS_A_VALUE = 3
"""As in "The address is jo@example.com". A run allows fewer, so it refuses no recipe of init's."""
_VALUE = rf"(?:{PLACEHOLDER.pattern})"
_FIELD = re.compile(rf"(?:^|[\t,;|:=>\"'`*(-]) ?{_VALUE}(?! ?\w)", re.MULTILINE)
_STATED = re.compile(rf"\b(?:is|are|was) {_VALUE}\W*\Z")


def kinds_answered(row: Row) -> Iterator[set[str]]:
    """For each reply that is learnt and is such values, their kinds."""
    asked = _values_asked(row)
    redacted = taught_replies(redacted_row(row, EVERY_KIND))
    for plain, reply in zip(taught_replies(row), redacted, strict=True):
        if plain == reply:
            continue
        # A field counts where it repeats the prompt. Otherwise it may be a signature.
        repeated = {kind for text in answer_texts(plain) for *_, kind in asked.find(text.lower())}
        kinds = set[str]()
        for text in answer_texts(reply):
            if is_mostly_placeholders(text, WORDS_A_VALUE):
                kinds |= _kinds_in(text)
            else:
                fields = "".join([*_FIELD.findall(text), *_STATED.findall(text)])
                kinds |= repeated & _kinds_in(fields)
        if kinds:
            yield kinds


def _values_asked(row: Row) -> Repeats:
    from xtrain_dagster.personal_data.patterns import find_values  # It is slow to import.

    asked = Repeats()
    for text in (turn["content"] for turn in with_reply(row) if turn["role"] != "assistant"):
        for start, end, kind in find_values(text, KINDS):
            asked.learn(text[start:end].lower(), kind)
    return asked


def _kinds_in(redacted: str) -> set[str]:
    return {kind for kind in KINDS if PLACEHOLDERS[kind] in redacted}
