"""Payment cards' numbers."""

import re
from collections.abc import Iterator

from stdnum import luhn

from xtrain_dagster.personal_data import context
from xtrain_dagster.personal_data.plain import Span

_GAP = r"(?:[ \t]{0,2}[-.][ \t]{0,2}(?:\r?\n)?|[ \t]{0,2}\r?\n[ \t]{0,8}|[ \t]{1,3}|_)"
_USUAL = (
    rf"(?:[0-9]{{4}}{_GAP}[0-9]{{4}}{_GAP}[0-9]{{4}}{_GAP}"
    rf"(?:[0-9]{{4}}(?:{_GAP}[0-9]{{3}})?|[0-9]{{1,3}})"
    rf"|[0-9]{{4}}{_GAP}[0-9]{{6}}{_GAP}[0-9]{{4,5}}"
    r"|[0-9]{8}[ -][0-9]{8}|[0-9]{4}(?:/[0-9]{4}){3})(?![0-9])"
)
# Not from the middle of a row of figures, where every tenth place would pass the check.
_GROUPED = re.compile(
    rf"(?<![0-9])(?:(?<![0-9]{{4}}[ .-][0-9]{{4}}[ .-])|(?={_USUAL}(?![ .-][0-9]{{4}})))({_USUAL})"
)
_NEXT_GROUPED = re.compile(rf"{_GAP}({_USUAL})")
_UNBROKEN = re.compile(r"(?<![0-9])[0-9]{12,19}(?![0-9])")
_ANY_GROUPS = re.compile(
    rf"(?<![0-9A-Za-z])(?<![0-9][ .-])[0-9](?:{_GAP}?[0-9]){{11,19}}"
    r"(?:(?![ ./-]?[0-9])|(?= [0-9]{1,2}/))"
)
_ISSUED = re.compile(
    r"4(?:.{12}|.{15}|.{18})|(?:5[1-5]|2[2-7]|8[12]|97).{14}|(?:3[47]..|1800|2131).{11}"
    r"|3[0689].{12}(?:..)?|(?:35|5[06-8]|6.).{14,17}"
)
_WORDS = (
    r"cards?|cc|ccn|pan|visa|master ?card|amex|american express|maestro|discover|jcb|diners|"
    r"union ?pay|(?:credit|debit)card|(?:kredit)?karten?(?:nummer)?|carte|tarjeta|cartão|carta"
)
_NAMED = context.cue(_WORDS, "卡|カード|카드")
_NAMED_NEARBY = context.cue(_WORDS, "卡|カード|카드", others_between=6)
_PHONE = context.cue("phone|tel|mobile|whats ?app|fax")
_LETTER_AFTER = re.compile(r"(?!(?i:exp|cv[vc]))[A-Za-z]")
_DATED = re.compile(r"(?:19|20)[0-9]{2}[-./][0-9]{2}[-./]|[0-9]{1,2}[-./][0-9]{1,2}[-./]")
_UUID_GOES_ON = re.compile(r"-[0-9a-fA-F]{12}\b")


def find_grouped_cards(text: str) -> Iterator[Span]:
    """In the groups that are printed on a card."""
    place = 0
    while match := _GROUPED.search(text, place):
        place = match.start() + 4
        while match and (end := _end_of_grouped(text, *match.span(1))):
            yield match.start(1), end
            match, place = _NEXT_GROUPED.match(text, end), end


def find_unbroken_cards(text: str) -> Iterator[Span]:
    for match in _UNBROKEN.finditer(text):
        if _is_card(text, *match.span(), is_usual=True):
            yield match.span()


def find_other_cards(text: str) -> Iterator[Span]:
    """In groups of any size."""
    for match in _ANY_GROUPS.finditer(text):
        groups = re.findall("[0-9]+", match[0])
        if len(groups) == 1 or _DATED.match(match[0]):
            continue
        is_wrapped = len(groups) <= 5 and match[0].count("\n") == 1
        if _is_card(text, *match.span(), is_usual=is_wrapped):
            yield match.span()


def _end_of_grouped(text: str, start: int, end: int) -> int | None:
    """Three digits after sixteen are the card's own, or else its security code."""
    written = text[start:end]
    if written.count("\n") > 1 or _UUID_GOES_ON.match(text, end):
        return None
    if len(digits := context.digits_of(written)) == 19 and not _is_valid(digits):
        end, digits = start + len(written[:-3].rstrip(" \t\r\n-._")), digits[:16]
    if (
        len(digits) >= 15
        and _is_valid(digits)
        and (" " in written or _stands_alone(text, start, end))
    ):
        return end
    return end if _is_card(text, start, end, is_usual=True) else None


def _is_card(text: str, start: int, end: int, *, is_usual: bool) -> bool:
    """One that fails the check has been mistyped, if the words before it say that it is a card."""
    digits = context.digits_of(text[start:end])
    is_valid, before = _is_valid(digits), context.words_before(text, start)
    if _LETTER_AFTER.match(text, end) or context.YEARS.fullmatch(text, start, end):
        return False
    # Many a product's code of 13 digits has a card's prefix.
    if context.names_another_thing(before) and not (is_valid and len(digits) > 13):
        return False
    if _NAMED.search(before):
        return not before.endswith(("$", "€", "£"))
    if context.is_an_amount(text, start, end) or not _stands_alone(text, start, end):
        return False
    if (is_valid or len(digits) in (15, 16)) and _NAMED_NEARBY.search(before):
        return True
    is_phone = len(digits) <= 15 and (before.endswith("+") or _PHONE.search(before))
    return is_valid and is_usual and not is_phone


def _stands_alone(text: str, start: int, end: int) -> bool:
    """And not within a hash or a UUID."""
    before = text[max(0, start - 9) : start]
    is_joined = re.search(r"(?:[A-Za-z]|[0-9a-fA-F]{8}-|-[0-9a-fA-F]{4}-)\Z", before)
    return not is_joined and not _LETTER_AFTER.match(text, end)


def _is_valid(digits: str) -> bool:
    return _ISSUED.fullmatch(digits) is not None and luhn.is_valid(digits)
