"""Taking the login and the query off a URL for keys and messages, and putting them back on."""

import re

from xtrain_dagster.base.redaction import text_without_secrets

_LOGIN = re.compile(r"(?<=://)[^/?#\s]*@")
# Elsewhere than on the web, a question mark alone is a wildcard.
_QUERY, _WEB_QUERY = re.compile(r"\?[\w.-]+=.*", re.DOTALL), re.compile(r"[?#].*", re.DOTALL)


def is_url(path: str) -> bool:
    return re.match(r"[A-Za-z][\w+.-]+://", path) is not None


def is_web(url: str) -> bool:
    return url.lower().startswith(("http://", "https://"))


def query_of(url: str) -> str:
    """With its question mark."""
    found = (_WEB_QUERY if is_web(url) else _QUERY).search(url)
    return found[0] if found else ""


def bare(url: str) -> str:
    """As it may be stored and shown. A path on disk stays as it is."""
    return _LOGIN.sub("", url.removesuffix(query_of(url))) if "://" in url else url


def with_credentials(url: str, given: str) -> str:
    """`url`, which is bare, with the login and the query of `given`."""
    login = _LOGIN.search(given.removesuffix(query_of(given)))
    return url.replace("://", f"://{login[0] if login else ''}", 1) + query_of(given)


def without_credentials(text: str, given: str) -> str:
    """A library's message may quote the URL, also respelt or after a redirect."""
    return text_without_secrets(text, query_of(given)[1:].split("&"))
