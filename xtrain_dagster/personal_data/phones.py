"""Phone numbers: by their country's code, their usual form, or a word that says what they are."""

import re
from collections.abc import Iterator
from functools import lru_cache

import phonenumbers

from xtrain_dagster.personal_data import context
from xtrain_dagster.personal_data.plain import Span

FEWEST_DIGITS, MOST_DIGITS = 7, 15
WITH_A_LEADING_ZERO = ("DE", "GB", "FR", "IN", "JP", "AU", "NL", "IT", "KR", "CN", "ZA", "TR")

_EXTENSION = re.compile(r",? ?(?:x|ext\.?|extension) ?[0-9]{1,6}\b", re.IGNORECASE)
_GAP = r"(?: ?[-.] ?(?:\r?\n)?| ?\r?\n| {1,2}|/)"
_AMERICAN = re.compile(
    rf"(?<![0-9A-Za-z])(?:(?:\+?1|001)[-. ]?)?(?:\([0-9]{{3}}\){_GAP}?|[0-9]{{3}}{_GAP})"
    rf"[0-9]{{3}}{_GAP}[0-9]{{4}}(?![0-9])|\([0-9]{{3}}\) ?[0-9]{{7}}(?![0-9])"
)
_INTERNATIONAL = re.compile(rf"\(?\+ ?\(?[1-9](?:\)?{_GAP}?\(?[0-9]){{6,18}}(?![0-9])")
_ON_A_LINE = re.compile(r"\(?[0-9](?:\)?(?: ?[-./] ?| {1,2})?\(?[0-9]){6,60}+")
_GOES_ON = re.compile(r"[-./ ]?[0-9]")
_JOINED_AFTER = re.compile(r":[0-9]{2}\b|(?![xX][0-9]|ext)[A-Za-z]")
_BREAK = re.compile(r"(?<=[0-9])(?:\s|/(?=0)|\Z)")
_DATE = re.compile(
    r"\(?(?:[0-3]?[0-9]([-./ ])[0-3]?[0-9]\1(?:(?:19|20)[0-9]{2}\b|(?<! )[0-9]{2}(?: |$))"
    r"|(?:19|20)[0-9]{2}(?:[-./][01]?[0-9][-./][0-3]?[0-9]| ?- ?(?:19|20)[0-9]{2})\b"
    r"|[0-2]?[0-9][.][0-5][05] ?- ?[0-2]?[0-9][.][0-5][05]\b)"
)
_DECIMAL = re.compile(r"\(?\+? ?[0-9]+\.[0-9]+")
_MAY_BE_KNOWN = re.compile(r"[0(]|1[3-9][0-9][- ]?[0-9]{4}[- ]?[0-9]{4}|[0-9]{10}\b")
_WITH_ZERO = re.compile(r"\(?0[1-9][0-9]{0,3}\)?(?:[-./ ]{0,3}[0-9]{2,8}){1,4}")
_WITH_AREA = re.compile(r"\([0-9]{2,3}\) ?[0-9]{3,5}[- ](?!19|20)[0-9]{4}")
_CHINESE = re.compile(r"1[3-9][0-9][- ]?[0-9]{4}[- ]?[0-9]{4}")
_UNSPACED = re.compile(f"[{context.UNSPACED}]")
_WORDS = (
    r"(?:tele|cell)?phones?|phonenumber|tel|ph|mob|mobile|cell|fax|landline|hotline|helpline|"
    r"whats ?app|sms|msisdn|dial|call|calling|telefon\w*|tél\w*|teléfono|handy|móvil|celular|"
    r"(?:text|texts|ring|reach|reached|contact|contacted|message|messages|answering|called)"
    r"(?= (?:me|us|him|her|them|at|on|to)\b)|contact(?= n[uo])|"
    r"(?:my|his|her|our|their|your|new|home|work|office)(?= number)|"
    r"(?:contact|office|desk|home|work)(?=\W{0,2}:)"
)
_NAMED = context.cue(_WORDS, "电话|電話|手机|手機|致电|拨打|联系|携帯|전화")
_NAMED_NEARBY = context.cue(
    r"(?:tele|cell)?phones?|tel|fax|(?:mobile|cell|contact|my|his|her|our|your) n(?:umber|o)|"
    r"(?:call|text|ring|reach) (?:me|us|him|her|them)",
    others_between=5,
)
# Words such as "call", "cell" and "work" stand before quantities too.
_ROUND = re.compile(rf"[1-9][0-9]{{3,5}}000|{context.YEARS.pattern}")
_COUNTED = re.compile(
    r"[1-9][0-9]{6,8} ?(?:(?:people|times|users|customers|units|items|dollars|euros|USD|EUR|"
    r"[kM]?[JW]h?|k[gm]|[kMG]B)\b)"
)
_NAMED_AFTER = re.compile(
    r"[ -]\(?(?:office|fax|mobile|cell|home|work)\b(?! [a-z])"
    r"| is my (?:new )?(?:number|phone|mobile|cell)",
    re.IGNORECASE,
)


def find_international_phones(text: str) -> Iterator[Span]:
    for match in _INTERNATIONAL.finditer(text):
        start = match.start()
        if re.match(r"[0-9)]", text[max(0, start - 1) : start]):
            continue
        parts = [*_beginnings(match[0])]
        if written := next((each for each in parts if _is_valid(each, None)), None):
            is_sure = not _DECIMAL.fullmatch(written) and not re.fullmatch(r"\+ [0-9]+", written)
        else:
            written = next((each for each in parts if _is_possible(each)), None)
            is_sure = not re.fullmatch(r"\(?\+(?: [0-9]+|[0-9]+\.[0-9]+|[0-9]{,10})", written or "")
        if written:
            is_sure = is_sure and not context.is_an_amount(text, start, start + len(written))
        if _NAMED.search(context.words_before(text, start)):
            written, is_sure = written or next(iter(parts), None), True
        if written and is_sure:
            yield _whole(text, start, start + len(written))


def find_american_phones(text: str) -> Iterator[Span]:
    """With its usual dashes or brackets a number need not be in use."""
    for match in _AMERICAN.finditer(text):
        (start, end), before = match.span(), context.words_before(text, match.start())
        if match[0].count("\n") > 1 or re.fullmatch(r"[-.][0-9]", text[end : end + 2]):
            continue
        if _NAMED.search(before):
            is_leading = re.search(r"(?<![0-9-])[0-9]{1,4}[ .-]\Z", before)  # a country's code
            if not is_leading:
                yield _whole(text, start, end)
        elif not _is_something_else(text, start, end):
            is_usual = "(" in match[0] or bool(re.search(r"[0-9]([-.])\s*[0-9]{3}\1", match[0]))
            is_valid = _is_valid(match[0], "US")
            if context.names_another_thing(before):
                is_phone = "(" in match[0] or (is_usual and is_valid)
            else:
                is_likely = is_valid and not match[0].endswith("00")
                is_phone = is_usual or is_likely or bool(_NAMED_NEARBY.search(before))
            if is_phone:
                yield _whole(text, start, end)


def find_other_phones(text: str) -> Iterator[Span]:
    """Only from the start of a row of figures, or straight after a number that was one."""
    for match in _ON_A_LINE.finditer(text):
        start, furthest = match.span()
        if _GOES_ON.match(text, furthest) or re.match("[0-9]", text[max(0, start - 1) : start]):
            continue
        if text[start] == "(" and ")" not in match[0]:
            start += 1
        before = context.words_before(text, start)
        is_named = bool(_NAMED.search(before) or _NAMED_AFTER.match(text, furthest))
        is_quantity = _ROUND.fullmatch(text, start, furthest) or _COUNTED.match(text, start)
        if is_named and is_quantity and not _NAMED_NEARBY.search(before):
            continue
        while end := _end_of_other(text, start, furthest, before, is_named=is_named):
            yield _whole(text, start, end)
            start = furthest - len(text[end:furthest].lstrip(" -/"))


def _end_of_other(
    text: str, start: int, furthest: int, before: str, *, is_named: bool
) -> int | None:
    written = text[start:furthest]
    if not is_named and not _MAY_BE_KNOWN.match(written):
        return None
    if _DATE.match(written) or (_DECIMAL.fullmatch(written) and not re.match(r"0[0-9]", written)):
        return None
    parts = [
        each
        for each in _beginnings(written)
        if not _JOINED_AFTER.match(text, start + len(each))
        and not context.is_an_amount(text, start, start + len(each))
    ]
    if is_named and written in parts and len(context.digits_of(written)) <= 13:
        return furthest
    for each in parts:
        end = start + len(each)
        is_joined = re.match("[A-Za-z]", text[max(0, start - 1) : start])
        if is_joined or (each.isdigit() and context.names_another_thing(before)):
            continue
        is_known = _has_a_known_form(each, text[max(0, start - 48) : end + 48], before)
        if is_known and not _is_something_else(text, start, end):
            return end
    return start + len(parts[0]) if is_named and parts else None


def _has_a_known_form(written: str, around: str, before: str) -> bool:
    """Bare digits could be anything, so they count only where they stand among contact details."""
    digits = context.digits_of(written)
    is_bare = written.isdigit()
    is_contact = "@" in around or context.TAKEN in around or bool(_NAMED_NEARBY.search(before))
    if _CHINESE.fullmatch(written):
        return (not is_bare or bool(_UNSPACED.search(around))) and _is_valid(digits, "CN")
    if digits.startswith("00"):
        return not is_bare and _is_valid(f"+{digits[2:]}", None)
    if _WITH_ZERO.fullmatch(written) and 10 <= len(digits) <= 12:
        if is_bare and not is_contact and not re.fullmatch("07.{9}|0[467].{8}|01[5-7].+", digits):
            return False
        return any(_is_valid(digits, region) for region in WITH_A_LEADING_ZERO)
    if is_bare:
        return is_contact and len(digits) == 10 and _is_valid(digits, "US")
    return _WITH_AREA.fullmatch(written) is not None


def _beginnings(written: str) -> Iterator[str]:
    """Longest first: another number may follow it after a space."""
    for match in reversed([*_BREAK.finditer(written)]):
        if FEWEST_DIGITS <= len(context.digits_of(written[: match.start()])) <= MOST_DIGITS:
            yield written[: match.start()]


def _whole(text: str, start: int, end: int) -> Span:
    """With its extension, and without a bracket that closes after it."""
    if text[start] == "(" and text.count("(", start, end) > text.count(")", start, end):
        start += 1
    extension = _EXTENSION.match(text, end)
    return start, extension.end() if extension else end


def _is_something_else(text: str, start: int, end: int) -> bool:
    return context.is_an_amount(text, start, end) or context.is_part_of_a_code(text, start, end)


def _is_valid(written: str, region: str | None) -> bool:
    number = _parsed(written, region)
    return number is not None and phonenumbers.is_valid_number(number)


def _is_possible(written: str) -> bool:
    number = _parsed(written, None)
    return number is not None and phonenumbers.is_possible_number(number)


@lru_cache(maxsize=1024)
def _parsed(written: str, region: str | None) -> phonenumbers.PhoneNumber | None:
    try:
        return phonenumbers.parse(re.sub(r"[^0-9+]", "", written), region)
    except phonenumbers.NumberParseException:
        return None
