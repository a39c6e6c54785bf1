"""The text of Markdown."""

import re
from collections.abc import Callable

from markdown_it import MarkdownIt

from xtrain_dagster.stages.data.readers.documents.markup import NOT_TEXT, read_plain, text_of_html

_KEY = r"[\w\"'.-]+:.*\n"
_NEXT_LINE = rf"\n+{_KEY}|\n*[ \t].*\n|([#\]}}]|- |[\w\"'][^:\n]*:).*\n"
YAML_MATTER = rf"---[ \t]*\n(#.*\n)*{_KEY}({_NEXT_LINE})*?\n*(---|\.\.\.)"
"""Nothing but keys and their values, since a document may also open with a rule."""
FRONT_MATTER = re.compile(rf"\A\s*({YAML_MATTER}|\+\+\+[ \t]*\n(?s:.*?)^\+\+\+)[ \t]*$", re.M)
FOOTNOTE = re.compile(r"(?m)^( {0,3}\[\^[^\]\n]+\]):")
OPENING_TAG = re.compile(r"\s*<([a-zA-Z][\w-]*)([^>]*)")
NEED_NO_END = ("br", "hr", "img", "wbr", "p", "li")


def read_markdown(content: bytes, leave_out: Callable[[str], None]) -> str:
    text = FRONT_MATTER.sub("", read_plain(content, leave_out))
    # The word joiner, which goes later, keeps a footnote from being read as a link's address.
    text = FOOTNOTE.sub("\\1\u2060:", text)
    parser, without_html = _parser(html=True), _parser(html=False)
    blocks, closed = parser.parse(text), _closed_in(text)
    for block in blocks:
        if block.type == "html_block" and _is_prose(block.content, closed):
            block.content = without_html.render(block.content)
        closed_here = _closed_in(block.content)
        for part in block.children or ():
            if part.type == "html_inline" and _is_prose(part.content, closed_here):
                part.type = "text"
    return text_of_html(parser.renderer.render(blocks, parser.options, {}))


def _parser(*, html: bool) -> MarkdownIt:
    parser = MarkdownIt("commonmark", {"maxNesting": 100, "html": html})
    return parser.enable(["table", "strikethrough"])


def _closed_in(text: str) -> set[str]:
    return set(re.findall(r"</([\w-]+)", text.lower()))


def _is_prose(html: str, closed: set[str]) -> bool:
    """Whether it only opens like a tag, as in List<String> or "a <script> tag"."""
    if not (tag := OPENING_TAG.match(html)):
        return False
    name, attributes = tag[1].lower(), tag[2]
    if name in closed or name in NEED_NO_END:
        return False
    return name in NOT_TEXT or not ("=" in attributes or attributes.endswith("/"))
