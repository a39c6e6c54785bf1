"""The text of plain text, Markdown and HTML. A blank line parts two blocks."""

import re
from collections.abc import Callable, Iterator
from itertools import count

from bs4 import BeautifulSoup
from bs4.element import NavigableString, PageElement, Tag
from bs4.exceptions import ParserRejectedMarkup
from markdown_it import MarkdownIt

from xtrain_dagster.base.charsets import NotTextError, decode
from xtrain_dagster.stages.data.values import BadFileError

MOST_BYTES = 32 << 20
FRONT_MATTER = re.compile(
    r"\A\s*(---[ \t]*\n(#.*\n)*[\w\"'-]+:|\+\+\+[ \t]*\n)(?s:.*?)^(---|\.\.\.|\+\+\+)[ \t]*$", re.M
)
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


def read_markdown(content: bytes, leave_out: Callable[[str], None]) -> str:
    text = FRONT_MATTER.sub("", read_plain(content, leave_out))
    parser = MarkdownIt("commonmark", {"maxNesting": 100}).enable(["table", "strikethrough"])
    return text_of_html(parser.render(text))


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
    while pending:
        node, numbers = pending.pop()
        if type(node) in (str, NavigableString):  # Comments and declarations are subclasses.
            yield str(node)
        if not isinstance(node, Tag) or not _is_text(node):
            continue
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


def _is_text(tag: Tag) -> bool:
    if tag.name in NOT_TEXT or tag.get("role") in NOT_TEXT_ROLES:
        return False
    if tag.has_attr("hidden") or HIDDEN.search(str(tag.get("style", ""))):
        return False
    if tag.name == "a":
        return not any(isinstance(each, str) and each in LINK_MARKS for each in tag.contents)
    if tag.name in ("header", "footer") and not tag.find_parent(["article", "main", "section"]):
        return tag.find("h1") is not None  # It is the site's, unless it holds the page's title.
    return True
