"""Social security numbers of the United States."""

import re
from collections.abc import Iterator

from stdnum.us import ssn

from xtrain_dagster.personal_data import context
from xtrain_dagster.personal_data.plain import Span

_GAP = r"(?: ?[-./] ?(?:\r?\n)?| ?\r?\n| {1,2})"
_CANDIDATE = re.compile(
    rf"(?<![0-9])[0-9]{{3}}(?:{_GAP}?[0-9]{{2}}{_GAP}?[0-9]{{4}}|[ -][0-9]{{3}}[ -][0-9]{{3}})"
    r"(?![0-9A-Za-z])"
)
_DASHED = re.compile(r"(?!000)[0-9]{3}-\s*[0-9]{2}-\s*[0-9]{4}")
_SPACED = re.compile(r"[0-9]{3}( - |[ .])[0-9]{2}\1[0-9]{4}")
_IN_A_LONGER_NUMBER = re.compile(r"(?:[A-Za-z+]|(?<![0-9]{3})[0-9)][ .-])\Z")
_WORDS = r"ssns?|ss|social|soc sec|social ?security|i?tin|tax ?(?:payer )?id"
_NAMED = context.cue(_WORDS, "社会安全|社安")
_NAMED_NEARBY = context.cue(r"ssns?|social security (?:number|no)", others_between=5)


def find_ssns(text: str) -> Iterator[Span]:
    for match in _CANDIDATE.finditer(text):
        if _is_ssn(text, *match.span()):
            yield match.span()


def _is_ssn(text: str, start: int, end: int) -> bool:
    """With its usual dashes it need not have been issued: taxpayers' numbers look the same."""
    written, before = text[start:end], context.words_before(text, start)
    if len(before) < 2 and written.isdigit():
        return False
    if context.is_an_amount(text, start, end):
        return False
    if _NAMED.search(before):
        return True
    is_sure = _DASHED.fullmatch(written) and ssn.is_valid(context.digits_of(written))
    if context.is_part_of_a_code(text, start, end) or (
        context.names_another_thing(before) and not is_sure
    ):
        return False
    if _NAMED_NEARBY.search(before):
        return True
    if _DASHED.fullmatch(written):
        return not re.match("[A-Za-z]", text[max(0, start - 1) : start])
    if not _SPACED.fullmatch(written) or _IN_A_LONGER_NUMBER.search(text, max(0, start - 2), start):
        return False
    return ssn.is_valid(context.digits_of(written))
