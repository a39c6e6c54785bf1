"""A document's text on one line, the same wherever its lines and pages were broken."""

import re
import unicodedata

TITLE_WORDS, TITLE_CHARACTERS = 12, 100
UNSPACED = "\u3001-\u30ff\u3400-\u9fff\uf900-\ufaff\uff01-\uff9f\U00020000-\U0003ffff"
"""Chinese and Japanese, whose lines break anywhere."""
TYPESET = re.compile("[\u2f00-\u2fdf\ufb00-\ufdff\ufe70-\ufefc]+")
"""Ligatures, and other shapes that a PDF has in the place of letters."""
INVISIBLE = re.compile(
    "\xad[ \t]*\n?|[\0-\x08\x0e-\x1b\x7f\u200b\u200e\u200f\u202a-\u202e\u2060\ufeff]"
)
BULLET = re.compile("(?m)^[•◦▪▫■□●○‣⁃∙·➢➤►\uf076\uf0a7\uf0b7\uf0d8\uf0fc]")
DASHED = re.compile(r"[-*+–] ")
SIGNED = re.compile(r"[-+–] \d")
RAISED = re.compile(r"[-+−–\d]")
"""Readers put a ^ before a superscript that starts so, or 10^6 would read as 106."""
RULE = re.compile(r"(?m)^[-=_*~]{3,}$")
"""Under a title in plain text, or between its sections."""
BROKEN_WORD = re.compile(r"(?<!\w)(\w+)-\n(?=(\w+))")
ENDING = re.compile(
    r"([dlnt]?ing|t?ed|ly|a?tion(al)?|sion|ment|ness|ity|i?ous|[st]ive|[ae]nce|[bp]le|ture|i?cal)s?"
)
"""Of an English word, and hardly a word of its own."""
COMPOUNDING = re.compile(r"(?i)well|self|non|half|high|low|long|short|cross|so|one|two|three")
SUSPENDED = re.compile(r"(?<=\w-)\n(?=(and|or|to|und|oder)\s)")
"""As in "pre- and post-war"."""
NO_SPACE = re.compile(
    r"(?<=[^\s-]-)\n(?!\n)|(?<=\S/)\n(?!\n)|(?<=[\u0e00-\u0e7f])\n(?=[\u0e00-\u0e7f])"
)
NEVER_A_SPACE = re.compile(rf"(?<=\S[–—]) | (?=—\S)|(?<=[{UNSPACED}]) | (?=[{UNSPACED}])")
"""A space here cannot be told from a line break, so every format goes without."""


def running_text(text: str) -> str:
    text = RULE.sub("", "\n".join(_without_dashes(_lines(text))))
    text = NO_SPACE.sub("", _with_whole_words(SUSPENDED.sub(" ", text)))
    return NEVER_A_SPACE.sub("", " ".join(text.split()))


def title_of(text: str) -> str | None:
    """The first line, if it looks like one."""
    first, second, *_ = [*filter(None, _lines(text.lstrip()[:2000])), "", ""]
    is_short = len(first.split()) <= TITLE_WORDS and len(first) <= TITLE_CHARACTERS
    runs_on = second[:1].islower() or first.endswith((".", ",", ";", "-", "。"))
    return first if first and is_short and not runs_on else None


def _lines(text: str) -> list[str]:
    text = TYPESET.sub(lambda found: unicodedata.normalize("NFKC", found[0]), text)
    text = INVISIBLE.sub("", text).replace("\u2010", "-").replace("\u2011", "-")
    lines = unicodedata.normalize("NFC", text).splitlines()
    return [" ".join(BULLET.sub("", line.lstrip()).split()) for line in lines]


def _without_dashes(lines: list[str]) -> list[str]:
    """A dash opens an item of a list, unless it is a sign or a sentence breaks before it."""
    dashed = [bool(DASHED.match(line)) for line in lines]
    plain = []
    for at, line in enumerate(lines):
        is_opening = at == 0 or lines[at - 1][-1:] in ("", ".", ":")
        is_opening = is_opening and not SIGNED.match(line)
        is_item = dashed[at] and (is_opening or sum(dashed[max(at - 3, 0) : at + 4]) > 1)
        plain.append(line[2:] if is_item else line)
    return plain


def _with_whole_words(text: str) -> str:
    """Takes out the hyphens that only broke a word, going by how the document spells elsewhere."""
    broken = [(a, b) for a, b in BROKEN_WORD.findall(text) if (a + b).isalpha() and b[0].islower()]
    if not broken:
        return text
    unbroken = re.sub(r"(?<!\w)\w+-\n\w+", " ", text).lower()
    words = set(re.findall(r"\w+", unbroken))
    compounds = set(re.findall(r"(?<!\w)(?=(\w+-\w+))", unbroken))
    broken = [(a, b) for a, b in broken if f"{a}-{b}".lower() not in compounds]
    whole = {(a, b) for a, b in broken if (a + b).lower() in words or ENDING.fullmatch(b)}
    if len(whole) * 3 >= len(broken):  # Its writer hyphenates, so most other breaks are that too.
        unsure = [(a, b) for a, b in broken if not COMPOUNDING.fullmatch(a)]
        whole |= {(a, b) for a, b in unsure if not {a.lower(), b.lower()} <= words}
    return BROKEN_WORD.sub(lambda at: at[1] if at.groups() in whole else at[0], text)
