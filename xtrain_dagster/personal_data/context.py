"""What the words and signs around a number say that it is."""

import re

from xtrain_dagster.personal_data.redaction import PLACEHOLDERS

REACH = 64
TAKEN = "\0"
"""Stands for each character of a value that has been found."""
UNSPACED = r"\u0e00-\u0eff\u1100-\u11ff\u2e80-\u9fff\uac00-\ud7af\uf900-\ufaff\uff66-\uff9f"
"""Scripts that put no space before or after a value."""

# A cue does not reach past a value, or else each placeholder would bring the next number in reach.
_BARRIER = re.compile("|".join([TAKEN, *map(re.escape, PLACEHOLDERS.values()), r"[a-z]{4}[.!]\s"]))
_LETTER = re.compile(r"[^\W\d]")
_JOINT = re.compile(r"_|(?<=[a-z])(?=[A-Z])|(?<=[A-Za-z])(?=[0-9])")
_FILLER = (
    r"(?:numbers?|num|nos?|nr|nummer|numéro|número|is|was|are|it|s|its|me|us|him|her|them|my|our|"
    r"your|his|their|the|a|this|new|old|at|on|to|via|back|or|and|please|be|has|changed|from|"
    r"directly|any ?time|details|ist|est|es|[0-9]+)"
)
_OTHER = re.compile(
    r"\b(?:order|invoice|tracking|shipment|parcel|ticket|case|ref|reference|confirmation|booking|"
    r"transaction|txn|receipt|serial|sku|part|item|model|product|isbn(?:-?1[03]| 1[03])?|issn|ean|"
    r"upc|gtin|barcode|imei|doi|patent|timestamp|epoch|time|ts|seed|hash|version|build|"
    r"(?<!card )(?<!tax )(?<!caller )id|订单号?|单号)"
    r"(?:[ #-]{1,3}(?:number|num|no\.?|nr\.?|id|code|is|was))*[ \t:#=\"'(*`]*-?$"
)
_IN_PASSING = re.compile(
    r"\b(?:(?:for|on|of|in|with|at|about) (?:the|this|that|my|y?our|an?) \w+|any time|in case)"
    r"(?: is| was)?[ :(]*$"
)
YEARS = re.compile(r"(?:19|20)[0-9]{2}(?: (?:19|20)[0-9]{2})+")
_SUM_BEFORE = re.compile(r"(?:[$€£¥₹] ?|[0-9]\.|\b[0-9]+ ?[*×÷^+=] ?|[0-9] x |<<|[0-9]>>)$")
_SUM_AFTER = re.compile(r"\.(?![0-9]{2}/)[0-9]| ?[*×÷^=] ?[0-9<(-]| ?[%€](?!\w)| \+ [0-9]")


def cue(words: str, unspaced: str = "", others_between: int = 0) -> re.Pattern[str]:
    """One of `words`, then only such words as "number is", and `others_between` of any kind."""
    fillers = rf"(?:\W+{_FILLER}\b){{0,8}}"
    pattern = rf"\b(?:{words})\b{fillers}(?:\W+\w+\b){{0,{others_between}}}\W*$"
    if unspaced:
        pattern += rf"|(?:{unspaced})[{UNSPACED}]{{0,5}}\W*$"
    return re.compile(pattern)


def words_before(text: str, start: int) -> str:
    """In lower case, with `cardNumber` and `card_number` as two words."""
    if not _LETTER.search(text, max(0, start - REACH), start):
        return text[max(0, start - 1) : start]
    near = _BARRIER.split(text[max(0, start - REACH) : start])[-1]
    return _JOINT.sub(" ", near).lower()


def names_another_thing(before: str) -> bool:
    """As "order no." does, and "the number on the order" does not.

    It decides only for a number that its own form leaves in doubt.
    """
    return bool(_OTHER.search(before)) and not _IN_PASSING.search(before)


def is_an_amount(text: str, start: int, end: int) -> bool:
    """A price, the digits of a decimal, or a term of a sum."""
    return bool(_SUM_AFTER.match(text, end) or _SUM_BEFORE.search(text, max(0, start - 24), start))


def is_part_of_a_code(text: str, start: int, end: int) -> bool:
    """As a group of a UUID is, or of an order's number."""
    before, after = text[max(0, start - 2) : start], text[end : end + 2]
    return bool(re.fullmatch(r"[0-9A-Z][-_]", before) or re.fullmatch(r"[-_][0-9]", after))


def digits_of(text: str) -> str:
    return re.sub(r"[^0-9]", "", text)
