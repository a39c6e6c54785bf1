"""E-mail addresses."""

import re
from collections.abc import Iterator
from functools import lru_cache

import phonenumbers
from email_validator import EmailNotValidError, validate_email

from xtrain_dagster.personal_data.context import UNSPACED
from xtrain_dagster.personal_data.plain import Span

LONGEST_LOCAL = 128
_LETTER = rf"(?:[^\W_{UNSPACED}]|[\u0300-\u036f\u0900-\u0963])"
_LABEL = rf"{_LETTER}(?:-{{0,3}}{_LETTER}){{0,62}}"
_DOMAIN = re.compile(
    rf"@(?:{_LABEL}\.){{1,8}}(?:xn--[a-z0-9]{{2,59}}|[^\W\d_{UNSPACED}]{{2,24}})(?![A-Za-z])"
)
# It is read backwards from the `@`, so that no text is searched twice.
_LOCAL = re.compile(rf"(?:\.?(?:{_LETTER}|[_%+'’-]))+|[{UNSPACED}]{{1,8}}|\"[^\"@\n]{{1,64}}\"")
_NEXT_SENTENCE = re.compile(r"(@.*\.[a-z]+)\.[A-Z][a-z]+")
_USUAL_ENDINGS = {"com", "org", "net", "edu", "gov", "mil", "info", "biz", "uk", "eu"} | {
    country.lower() for country in phonenumbers.SUPPORTED_REGIONS
}
_CODE = re.compile(
    r"@(?:self|np|torch|\w)\..*"
    r"|.*\.(?:png|jpe?g|gif|svg|webp|js|css|json|ya?ml|txt|service|socket|timer|mount|latest)"
)
_GOES_ON_AS_CODE = re.compile(r"[_(\[]")


def find_emails(text: str) -> Iterator[Span]:
    done = 0
    for domain in _DOMAIN.finditer(text):
        at, end = domain.span()
        local = _LOCAL.match(text[max(done, at - LONGEST_LOCAL) : at][::-1])
        if not local or not re.search(r"\w", local[0]):  # A diff has `+@decorator`.
            continue
        name = local[0][::-1].lstrip("'’-_")
        if shorter := _NEXT_SENTENCE.fullmatch(domain[0]):
            end = at + len(shorter[1])
        if (
            name not in ("", "git")
            and not _is_code(text, at, end)
            and _is_valid(name, text[at:end])
        ):
            yield at - len(name), end
            done = end


def _is_code(text: str, at: int, end: int) -> bool:
    """Such as a product of matrices, or a file's name."""
    if text[at:end].rpartition(".")[2].lower() in _USUAL_ENDINGS:
        return False
    return bool(_CODE.fullmatch(text, at, end) or _GOES_ON_AS_CODE.match(text, end))


@lru_cache(maxsize=1024)
def _is_valid(name: str, domain: str) -> bool:
    """The validator refuses `corp.local` and its like, which name a person all the same."""
    name = name.replace("’", "'")[-64:].strip(".")
    try:
        validate_email(f"{name}{domain}.com", check_deliverability=False, allow_quoted_local=True)
    except EmailNotValidError:
        return False
    return True
