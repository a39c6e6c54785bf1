"""A Word file's XML, changed where mammoth would lose text, join it, or show what Word hides."""

from collections.abc import Iterator
from xml.etree.ElementTree import Element, fromstring

NAMESPACE = "http://schemas.openxmlformats.org/wordprocessingml/2006/main"
STRICT_NAMESPACE = "http://purl.oclc.org/ooxml/wordprocessingml/main"
W = f"{{{NAMESPACE}}}"
WRAPPERS = ("fldSimple", "ruby", "rubyBase", "dir", "bdo", "customXml")
BREAKS = ("br", "cr", "ptab")
UNREAD = ("rt", "Choice", "moveFrom")
"""A reading above its characters, and two second copies of a text."""


def parse_part(xml: bytes) -> Element:
    return fromstring(xml.replace(STRICT_NAMESPACE.encode(), NAMESPACE.encode()))


def name_of(element: Element) -> str:
    return element.tag.rpartition("}")[2]


def value_of(element: Element, path: str) -> str | None:
    """A switch that has no value is on."""
    found = element.find(path, {"": NAMESPACE})
    return None if found is None else found.get(f"{W}val", "1")


class WordStyles:
    def __init__(self, part: Element) -> None:
        self.by_id = {each.get(f"{W}styleId", ""): each for each in part.iter(f"{W}style")}

    def value(self, element: Element, path: str) -> str | None:
        """A paragraph's or a run's own, or else that of its style."""
        values = (value_of(each, path) for each in self._lineage(element))
        return next((each for each in values if each is not None), None)

    def _lineage(self, element: Element) -> Iterator[Element]:
        yield element
        style, seen = value_of(element, "pPr/pStyle") or value_of(element, "rPr/rStyle"), set()
        while style and style in self.by_id and style not in seen:
            seen.add(style)
            yield self.by_id[style]
            style = value_of(self.by_id[style], "basedOn")


def simplify(part: Element, styles: WordStyles) -> None:
    for element in part.iter():
        name = name_of(element)
        if name in WRAPPERS:
            element.tag = f"{W}smartTag"  # mammoth reads what this one holds.
        elif name in BREAKS:
            element.tag, element.attrib = f"{W}br", {}
        elif name in UNREAD or (name == "tr" and value_of(element, "trPr/del")):
            element.clear()
        elif name == "p":
            _clear_hidden_runs(element, styles)


def _clear_hidden_runs(paragraph: Element, styles: WordStyles) -> None:
    for switch in ("rPr/vanish", "rPr/dstrike"):
        inherited = styles.value(paragraph, switch)
        for run in paragraph.iter(f"{W}r"):
            if (styles.value(run, switch) or inherited) in ("1", "true", "on"):
                run.clear()
