"""IP addresses, but for those that every machine has, such as 127.0.0.1."""

import re
from collections.abc import Iterator
from ipaddress import ip_address

from xtrain_dagster.personal_data import context
from xtrain_dagster.personal_data.plain import Span

_FOUR = re.compile(
    r"(?<![0-9])(?<![0-9]\.)[0-9]{1,3}(?:\.[0-9]{1,3}){3}(?![0-9A-Za-z]|\.[0-9]{1,3}\b)"
)
# All that are in use begin with four digits, which tells them from `x[1::2]` and from times.
_SIX = re.compile(
    r"(?<![0-9A-Za-z])(?:[0-9a-f]{4}|64(?=:ff9b)|(?=::ffff:))(?:::?[0-9a-f]{1,4}){1,7}"
    r"(?:(?:\.[0-9]{1,3}){3}|::)?(?![0-9A-Za-z])",
    re.IGNORECASE | re.ASCII,
)
_NAMED = context.cue("ip|ips|ipv|addr|address|host|server|dns|gateway", "地址")
_NUMBERED = context.cue(
    "v|ver|versions?|release|build|firmware|driver|update|(?:up|down)graded?|patch|section|clause|"
    "chapter|paragraph|article|rule|table|figure|oid|ec",
    "版本",
)
_OF_A_PACKAGE = re.compile(r"(?:[=~<>]=|[A-Z][a-z]+/|[§$€£] ?|[A-Za-z]-?)\Z")
_SLICE = re.compile(r"[\w\])]\[\Z")


def find_ipv4(text: str) -> Iterator[Span]:
    for match in _FOUR.finditer(text):
        start, parts = match.start(), match[0].split(".")
        if not _is_someones(".".join(str(int(part)) for part in parts)):
            continue
        before = context.words_before(text, start)
        has_thousands = len(parts[0]) < 3 and any(re.fullmatch("0..", part) for part in parts)
        is_version = _OF_A_PACKAGE.search(text, max(0, start - 16), start)
        if _NAMED.search(before) or not (has_thousands or is_version or _NUMBERED.search(before)):
            yield match.span()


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
