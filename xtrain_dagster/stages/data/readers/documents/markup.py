"""The text of plain text and HTML. A blank line parts two blocks."""

import re
from collections.abc import Callable, Iterator
from itertools import count

from bs4 import BeautifulSoup
from bs4.element import NavigableString, PageElement, Tag
from bs4.exceptions import ParserRejectedMarkup

from xtrain_dagster.base.charsets import NotTextError, decode
from xtrain_dagster.stages.data.readers.documents.running_text import RAISED
from xtrain_dagster.stages.data.values import BadFileError

MOST_BYTES = 32 << 20
CONTROLS = re.compile(r"\0|\x1b\[[\d;]*m")
"""Padding, and a terminal's colours."""
NOT_TEXT = {
    "title", "script", "style", "noscript", "template", "nav", "svg", "iframe", "object", "video",
    "audio", "canvas", "button", "select", "textarea", "rt", "rp", "annotation", "del", "s",
}  # fmt: skip
NOT_TEXT_ROLES = ("navigation", "banner", "contentinfo", "search", "doc-backlink")
BLOCKS = {
    "address", "article", "aside", "blockquote", "body", "caption", "center", "dd", "details",
    "div", "dl", "dt", "fieldset", "figcaption", "figure", "footer", "form", "h1", "h2", "h3", "h4",
    "h5", "h6", "header", "hr", "legend", "li", "main", "ol", "p", "pre", "section", "summary",
    "table", "td", "th", "tr", "ul",
}  # fmt: skip
HEADINGS = ["h1", "h2", "h3", "h4", "h5", "h6"]
ENDED_BY = {
    "p": BLOCKS, "li": {"li"}, "dt": {"dt", "dd"}, "dd": {"dt", "dd"}, "tr": {"tr"},
    "td": {"td", "th", "tr"}, "th": {"td", "th", "tr"},
}  # fmt: skip
"""These need no closing tag."""
HIDDEN = re.compile(r"display\s*:\s*none", re.I)
LINK_MARKS = ("¶", "#", "↑", "↩", "\uf0c1")
"""What a link to a heading, or back from a footnote, shows."""


def read_plain(content: bytes, leave_out: Callable[[str], None]) -> str:
    if len(content) > MOST_BYTES:
        raise BadFileError(f"text, Markdown or HTML may take {MOST_BYTES >> 20} MiB. Split it.")
    try:
        return CONTROLS.sub("", re.sub(r"\r\n?", "\n", decode(content)))
    except NotTextError:
        raise BadFileError("it is not a text file. Remove it, or give it its own suffix.") from None
    except UnicodeError:
        raise BadFileError(
            "its text is damaged, or its encoding cannot be told. Save it as UTF-8."
        ) from None


def read_html(content: bytes, leave_out: Callable[[str], None]) -> str:
    return text_of_html(read_plain(content, leave_out))


def text_of_html(html: str) -> str:
    try:
        # The tag keeps Beautiful Soup from warning that a short text looks like a file's name.
        page = BeautifulSoup(f"<div>{html}", "html.parser")
    except ParserRejectedMarkup:
        raise BadFileError("its HTML cannot be read. Save it again from a browser.") from None
    return "".join(_texts(page))


def _texts(page: Tag) -> Iterator[str]:
    """Without recursion, since tags that are never closed nest without end."""
    pending: list[tuple[PageElement | str, Iterator[int] | None]] = [(page, None)]
    openers = page.find_all(lambda tag: tag.has_attr("aria-controls"))
    panels = {name for each in openers for name in str(each["aria-controls"]).split()}
    while pending:
        node, numbers = pending.pop()
        if type(node) in (str, NavigableString):  # Comments and declarations are subclasses.
            yield str(node)
        if not isinstance(node, Tag):
            continue
        if _is_hidden(node, panels) or not _is_text(node):
            pending += [(child, numbers) for child in reversed(_after_end(node))]
            continue
        if node.name == "sup" and RAISED.match(next(iter(node.strings), "")):
            yield "^"
        if node.name == "br":
            yield "\n"
        if node.name in BLOCKS:
            yield "\n\n"
            pending.append(("\n\n", None))
        if node.name in ("ol", "ul"):
            numbers = _numbers(node)
        if node.name == "li" and numbers:  # In a PDF or plain text, they are part of the text.
            yield f"{next(numbers)}. "
        pending += [(child, numbers) for child in reversed(node.contents)]


def _numbers(items: Tag) -> Iterator[int] | None:
    start = str(items.get("start", ""))
    return count(int(start[:9]) if start.isdecimal() else 1) if items.name == "ol" else None


def _after_end(tag: Tag) -> list[PageElement]:
    """What follows an element that has no closing tag, which `html.parser` puts inside it."""
    inner: PageElement = tag
    while isinstance(inner, Tag) and inner.name in ENDED_BY and inner.contents:
        for at, child in enumerate(inner.contents):
            if isinstance(child, Tag) and child.name in ENDED_BY[tag.name]:
                return inner.contents[at:]
        inner = inner.contents[-1]
    return []


def _is_hidden(tag: Tag, panels: set[str]) -> bool:
    """Not what a click opens, such as an answer under its question."""
    if str(tag.get("id")) in panels or tag.get("hidden") == "until-found":
        return False
    return tag.has_attr("hidden") or bool(HIDDEN.search(str(tag.get("style", ""))))


def _is_text(tag: Tag) -> bool:
    if tag.name == "button":
        opens = tag.has_attr("aria-expanded") or tag.has_attr("aria-controls")
        return opens or tag.find_parent([*HEADINGS, "dt"]) is not None
    if tag.name in NOT_TEXT or tag.get("role") in NOT_TEXT_ROLES:
        return False
    if tag.name == "a":
        return not any(isinstance(each, str) and each in LINK_MARKS for each in tag.contents)
    if tag.name in ("header", "footer") and not tag.find_parent(["article", "main", "section"]):
        # It is the site's, unless it holds a title.
        return tag.find(HEADINGS if tag.name == "header" else "h1") is not None
    return True
