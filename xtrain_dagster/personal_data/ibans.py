"""International bank account numbers."""

import re
from collections.abc import Iterator
from functools import cache

from stdnum import iban, numdb

from xtrain_dagster.personal_data import context
from xtrain_dagster.personal_data.plain import Span

FEWEST_DIGITS = 8
_GAP = r"(?:[ \t]{0,2}\r?\n[ \t]{0,8}|[ \t]{1,3}| ?[-.] ?)"
_START = r"(?:(?<![A-Za-z0-9])|(?<=IBAN)|(?<=iban))[A-Za-z]{2}[ -]?[0-9]{2}"
# After its start, it has digits within a bank's code and one group more.
_CANDIDATE = re.compile(
    rf"{_START}(?=[\sA-Za-z.-]{{0,12}}[0-9](?:[\sA-Za-z.-]{{0,3}}[0-9]){{2}})"
    rf"(?:{_GAP}?[A-Za-z0-9]){{9,32}}"
)
_MISTYPED = re.compile(
    rf"{_START}(?:{_GAP}?[A-Za-z]{{3,5}})?(?:{_GAP}?[A-Za-z]{{0,4}}[0-9][A-Za-z0-9]{{0,31}}+){{1,9}}"
)
_GROUP = re.compile(r"[A-Za-z0-9]+")
_NAMED = context.cue("ibans?|account|acct|konto|compte|cuenta", "账户|账号|帐号", others_between=3)


def find_ibans(text: str) -> Iterator[Span]:
    place = 0
    while match := _CANDIDATE.search(text, place):
        start = match.start()
        if end := _end_of_valid(text, *match.span()) or _end_of_mistyped(text, start):
            yield start, end
        place = end or start + 4


def _end_of_valid(text: str, start: int, furthest: int) -> int | None:
    """Words may follow that look like more groups, so its country says where it ends."""
    number, length = "", _length_in(text[start : start + 2].upper())
    for group in _GROUP.finditer(text, start, furthest + 1):
        if len(number := number + group[0]) >= length:
            is_whole = len(number) == length and len(context.digits_of(number)) >= FEWEST_DIGITS
            return group.end() if is_whole and iban.is_valid(number, check_country=False) else None
    return None


@cache
def _length_in(country: str) -> int:
    """From the registry's form of its accounts, such as `4!a6!n8!n`."""
    form = numdb.get("iban").info(country)[0][1].get("bban", "")
    return 4 + sum(map(int, re.findall("[0-9]+", form)))


def _end_of_mistyped(text: str, start: int) -> int | None:
    match = _MISTYPED.match(text, start)
    if not match or len(context.digits_of(match[0])) < FEWEST_DIGITS + 2:
        return None
    before = context.words_before(text, start)
    is_a_word = match[0][2] in " -" and not match[0][:2].isupper()  # as in "account is 12345678"
    if is_a_word or context.names_another_thing(before) or not _NAMED.search(before):
        return None
    is_a_hash = re.fullmatch("[0-9a-f-]{32,}", match[0])
    return None if is_a_hash else match.end()
