"""The values in a text that have a form, each found once."""

import re
from collections.abc import Callable, Collection, Iterator

from xtrain_dagster.personal_data import cards, ips, phones
from xtrain_dagster.personal_data.api_keys import find_api_keys
from xtrain_dagster.personal_data.context import TAKEN
from xtrain_dagster.personal_data.emails import find_emails
from xtrain_dagster.personal_data.ibans import find_ibans
from xtrain_dagster.personal_data.plain import PlainText, Span
from xtrain_dagster.personal_data.ssns import find_ssns

Found = tuple[int, int, str]
"""Where a value starts and ends, and its kind."""
Finder = tuple[str, Callable[[str], Iterator[Span]]]

# Most texts have none of these signs, which are much quicker to look for than the values.
_ANY_SIGN = re.compile(r"[0-9@]")
_DIGITS = re.compile(r"[0-9](?:[\s()./_-]{0,12}[0-9]){6}")
_MIXED = re.compile(r"[0-9]{2}(?:[\sA-Za-z.-]{0,12}+[0-9]){2}(?:[\sA-Za-z.-]{0,5}+[0-9]){4}")
FINDERS: list[tuple[re.Pattern[str], list[Finder]]] = [
    (re.compile("@"), [("email", find_emails)]),
    (re.compile(r":[0-9A-Fa-f]{0,4}:"), [("ip", ips.find_ipv6)]),
    (_MIXED, [("iban", find_ibans)]),
    (re.compile(r"\.[0-9]{1,3}\.[0-9]{1,3}\.[0-9]"), [("ip", ips.find_ipv4)]),
    (
        _DIGITS,
        [
            ("card", cards.find_grouped_cards),
            ("card", cards.find_unbroken_cards),
            ("phone", phones.find_international_phones),
            ("card", cards.find_other_cards),
            ("ssn", find_ssns),
            ("phone", phones.find_american_phones),
            ("phone", phones.find_other_phones),
        ],
    ),
]
"""Each sees the text without what those before it found."""


def find_values(written: str, kinds: Collection[str]) -> list[Found]:
    """In order. Numbers of a kind that is kept are found too, so that none passes for another."""
    plain = PlainText(written)
    text, found = plain.text, list[Found]()

    def take(kind: str, spans: list[Span]) -> str:
        pieces, done = [], 0
        for start, end in sorted(spans):
            if start >= done:
                found.append((start, end, kind))
            elif end > done:
                found[-1] = (found[-1][0], end, kind)
            pieces += [text[done:start], TAKEN * (end - max(start, done))]
            done = max(done, end)
        return "".join([*pieces, text[done:]])

    if "api_key" in kinds and (spans := [*find_api_keys(text)]):
        text = take("api_key", spans)
    if _ANY_SIGN.search(text):
        for sign, finders in FINDERS:
            if sign.search(text):
                for kind, find in finders:
                    if (kind in kinds or kind != "email") and (spans := [*find(text)]):
                        text = take(kind, spans)
    return [(*plain.as_written(*span), kind) for *span, kind in sorted(found) if kind in kinds]
