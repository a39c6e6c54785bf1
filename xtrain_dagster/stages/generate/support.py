"""Whether a passage supports an answer, going by their words alone."""

import re
from functools import lru_cache
from itertools import pairwise

from xtrain_dagster.stages.data.dedupe.words import words_of
from xtrain_dagster.stages.data.wording import normalise

CONTENT_SHARE = 0.8
NEAR_WORDS = 30
"""An answer's words lie within a stretch of the passage that is this much longer than it."""
UNSPACED = "\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff"
PUNCTUATION = r"!-/:-@\[-`{-~\u2000-\u206f\u3000-\u303f«»¿¡।،؟"
TERM = re.compile(
    rf"([{UNSPACED}]+)|(?:(?<![^\s^])-)?\d+(?:\.\d+)*|[^\d\s{UNSPACED}{PUNCTUATION}]+"
)
"""Not by `\\w`, which parts words at the vowel signs of Indian scripts."""
PAIR = re.compile(f"[{UNSPACED}]{{2}}")
THOUSANDS = re.compile(r"(?<=\d),(?=\d{3}\b)")
NUMBER_WORDS = words_of("zero one two three four five six seven eight nine ten eleven twelve")
NUMBERS = {word: str(number) for number, word in enumerate(NUMBER_WORDS)}
EXACT = re.compile(
    r"-?\d.*|no|not|never|without|.*teen|(twen|thir|for|fif|six|seven|eigh|nine)ty|hundred|thousand"
    r"|[mb]illion|first|second|third|nor|none|neither|least|most|before|after|percent"
    r"|(dollar|euro|pound|rupee)s?|yen|.*[〇一二三四五六七八九十百千万亿不没].*"
)
"""Numbers, units, limits and negations, of which none may be missing."""
SPELT_OUT = {
    r"\b(cannot|can['’]t)\b": "can not", r"\bwon['’]t\b": "will not", r"n['’]t\b": " not",
    r"%|\bper cent\b": " percent ", r"\$": " dollar ", "€": " euro ", "£": " pound ", "¥": " yen ",
    "₹": " rupee ", "−": "-",
}  # fmt: skip
SUPERSCRIPT = re.compile("[⁰¹²³⁴-⁹⁻]+")
CAPITALS = re.compile(r"(?<![A-Za-z])[A-Z]+(?![A-Za-z])")
OPENING_ARTICLE = re.compile(r"(^\W*|[.!?:] )A (?=\w)")
FILLERS = frozenset(
    words_of(
        "a an the and or but of in on at to for from by with as into than that this these those it "
        "its he she his her they them their there is are was were be been being has have had do "
        "does did s which who whom also so because will would can could about approximately"
    )
)
YES_OR_NO = re.compile(
    r"\W*(yes|no|true|false|none|n/a|unknown|unclear|ja|nein|oui|non|sí|是|是的|不是|否|はい|いいえ)\W*$"
)
NOT_STATED = re.compile(
    r".*(\bnot|n['’]t) (\w+ )?(stated?|mention(ed)?|specif(y|ied)|say|provided?|given|known)"
    r"( in the \w+)?\W*$"
)


def why_unsupported(question: str, answer: str, passage: str) -> str | None:
    """None where the passage supports it."""
    said = _terms(answer)
    letters = _capital_fillers(answer)
    content = {term for term in said if term not in FILLERS or term.upper() in letters}
    if not content or _says_nothing(normalise(answer), normalise(passage)):
        return "the answer is a bare yes or no, or says nothing"
    asked = _terms(question)
    if content <= set(asked) and "or" not in asked:
        return "the answer only repeats the question"
    # What it takes from the question, such as the document's subject, is no claim of its own.
    claimed = content - set(asked) or content
    names = {term for word in answer.split() if word[0].isupper() for term in _terms(word)}
    exact = {term for term in claimed if term in names or EXACT.fullmatch(term)}
    exact |= {term for term in content if term[-1].isdigit()}
    has_letters = letters <= {*CAPITALS.findall(passage), *CAPITALS.findall(question)}
    if not (has_letters and _has_near(_terms(passage), claimed, exact, len(said) + NEAR_WORDS)):
        return "the passage does not support the answer"
    return None


def _capital_fillers(answer: str) -> set[str]:
    """Names that only their case tells from a filler, as in "vitamin A" and "IT"."""
    words = CAPITALS.findall(OPENING_ARTICLE.sub(" ", answer))
    if answer.isupper() and len(words) > 1:
        return set()
    return {word for word in words if word.lower() in FILLERS}


def _says_nothing(answer: str, passage: str) -> bool:
    is_quoted = answer.rstrip(".") in passage  # Such as "Lunch is not provided".
    return bool(YES_OR_NO.match(answer) or (NOT_STATED.match(answer) and not is_quoted))


def _has_near(terms: list[str], claimed: set[str], exact: set[str], width: int) -> bool:
    for start in range(max(len(terms) - width, 0) + 1):
        near = set(terms[start : start + width])
        near |= {character for term in near if PAIR.fullmatch(term) for character in term}
        stems = set(map(_stem, near))
        found = sum(_stem(term) in stems for term in claimed)
        if found >= CONTENT_SHARE * len(claimed) and stems.issuperset(map(_stem, exact)):
            return True
    return False


def _terms(text: str) -> list[str]:
    """Its words and numbers. Text without spaces gives each pair of neighbouring characters."""
    terms: list[str] = []
    text = normalise(SUPERSCRIPT.sub(r"^\g<0>", text))
    for short, long in SPELT_OUT.items():
        text = re.sub(short, long, text)
    for found in TERM.finditer(THOUSANDS.sub("", text)):
        if found[1] and len(found[1]) > 1:
            terms += map("".join, pairwise(found[1]))
        else:
            terms.append(NUMBERS.get(found[0], found[0]))
    return terms


@lru_cache(maxsize=4096)
def _stem(term: str) -> str:
    return re.sub(r"(?<=[a-z]{3})(ing|ed|es|s|e)$", "", term)
