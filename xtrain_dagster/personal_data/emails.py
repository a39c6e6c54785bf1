"""E-mail addresses."""

import re
from collections.abc import Iterator
from functools import lru_cache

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
_CODE = re.compile(r"@(?:self|np|torch)\..*|.*\.(?:png|jpe?g|gif|svg|webp|js|css|json|ya?ml|txt)")


def find_emails(text: str) -> Iterator[Span]:
    done = 0
    for domain in _DOMAIN.finditer(text):
        at, end = domain.span()
        local = _LOCAL.match(text[max(done, at - LONGEST_LOCAL) : at][::-1])
        if not local or _CODE.fullmatch(domain[0]):
            continue
        name = local[0][::-1].lstrip("'’-_")
        if shorter := _NEXT_SENTENCE.fullmatch(domain[0]):
            end = at + len(shorter[1])
        if name not in ("", "git") and _is_valid(name, text[at:end]):
            yield at - len(name), end
            done = end


@lru_cache(maxsize=1024)
def _is_valid(name: str, domain: str) -> bool:
    """The validator refuses `corp.local` and its like, which name a person all the same."""
    name = name.replace("’", "'")[-64:].strip(".")
    try:
        validate_email(f"{name}{domain}.com", check_deliverability=False, allow_quoted_local=True)
    except EmailNotValidError:
        return False
    return True
