"""IP addresses, but for those that every machine has, such as 127.0.0.1."""

import re
from collections.abc import Iterator
from ipaddress import ip_address

from xtrain_dagster.personal_data import context
from xtrain_dagster.personal_data.plain import Span

_FOUR = re.compile(
    r"(?<![0-9])(?<![0-9]\.)[0-9]{1,3}(?:\.[0-9]{1,3}){3}"
    r"(?![0-9A-Za-z]|(?:\.[0-9]{1,3}){2}\b)"
)
_FIFTH = re.compile(r"\.[0-9]{1,3}\b(?! > |: (?:Flags|UDP|tcp))")
"""tcpdump writes a port as a fifth part."""
# All that are in use begin with four digits, which tells them from `x[1::2]` and from times.
_SIX = re.compile(
    r"(?<![0-9A-Za-z])(?:[0-9a-f]{4}|64(?=:ff9b)|(?=::ffff:))(?:::?[0-9a-f]{1,4}){1,7}"
    r"(?:(?:\.[0-9]{1,3}){3}|::)?(?![0-9A-Za-z])",
    re.IGNORECASE | re.ASCII,
)
_NAMED = context.cue("ip|ips|ipv|addr|address|host|server|dns|gateway", "地址")
_NUMBERED = context.cue(
    "v|ver|versions?|release|build|firmware|driver|section|clause|chapter|paragraph|oid|ec", "版本"
)
_MAY_BE_NUMBERED = context.cue("update|(?:up|down)graded?|patch|article|rule|table|figure")
_A_PLACE = re.compile(r"\b(?:on|at|via) $")
_OF_A_PACKAGE = re.compile(r"(?:[=~<>]=|[A-Z][a-z]+/|[§$€£] ?|[A-Za-z]-?)\Z")
_SLICE = re.compile(r"[\w\])]\[\Z")


def find_ipv4(text: str) -> Iterator[Span]:
    for match in _FOUR.finditer(text):
        parts = match[0].split(".")
        if not _is_someones(".".join(str(int(part)) for part in parts)):
            continue
        before = context.words_before(text, match.start())
        if _NAMED.search(before) or not _is_another_number(text, match, before):
            yield match.span()


def _is_another_number(text: str, match: re.Match[str], before: str) -> bool:
    """Versions and sections have small parts, and amounts have groups such as 000."""
    (start, end), parts = match.span(), match[0].split(".")
    if len(parts[0]) < 3 and any(re.fullmatch("0..", part) for part in parts):
        return True
    large = sum(len(part) == 3 for part in parts)
    if large > 1 or (len(parts[0]) == 3 and not match[0].endswith(".0.0")):
        return False
    if _FIFTH.match(text, end) or _OF_A_PACKAGE.search(text, max(0, start - 16), start):
        return True
    is_small = not large and len(parts[0]) == 1
    is_numbered = _NUMBERED.search(before) or (is_small and _MAY_BE_NUMBERED.search(before))
    return bool(is_numbered) and not _A_PLACE.search(before)


def find_ipv6(text: str) -> Iterator[Span]:
    for match in _SIX.finditer(text):
        start = match.start()
        is_slice = match[0].count(":") == 2 and _SLICE.search(text, max(0, start - 2), start)
        if re.search("[0-9]", match[0]) and not is_slice and _is_someones(match[0]):
            yield match.span()


def _is_someones(written: str) -> bool:
    try:
        address = ip_address(written)
    except ValueError:
        return False
    if address.version == 6:
        return True
    return not (address.is_loopback or written.startswith(("0.", "255.")))
