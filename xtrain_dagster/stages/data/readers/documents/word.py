"""The text of a Word file, with its tracked changes accepted and without comments or headers."""

import io
import re
import zipfile
from collections.abc import Callable
from xml.etree.ElementTree import tostring

import mammoth

from xtrain_dagster.base.errors import cause_of
from xtrain_dagster.stages.data.readers.documents.markup import text_of_html
from xtrain_dagster.stages.data.readers.documents.word_numbers import write_numbers
from xtrain_dagster.stages.data.readers.documents.word_xml import (
    W,
    WordStyles,
    name_of,
    parse_part,
    simplify,
)
from xtrain_dagster.stages.data.values import BadFileError

MOST_XML_BYTES = 64 << 20
PICTURES = (".png", ".jpg", ".jpeg", ".gif", ".bmp", ".tif", ".tiff", ".emf", ".wmf")
TEXT_PART = re.compile(r"word/(document|footnotes|endnotes)\d*\.xml")
UNREAD_FOLDERS = {
    "word/charts/": "charts",
    "word/diagrams/": "SmartArt",
    "word/embeddings/": "an embedded document",
}
UNREAD_ELEMENTS = {"oMath": "equations", "altChunk": "an embedded document", "w:sym": "symbols"}
"""By a word in mammoth's warning."""


def read_word(content: bytes, leave_out: Callable[[str], None]) -> str:
    try:
        parts = _parts(content)
        file, with_text = _simplified(parts)
        converted = mammoth.convert_to_html(
            file,
            convert_image=lambda image: [],
            include_embedded_style_map=False,
            external_file_access=False,
        )
    except BadFileError:
        raise
    except Exception as error:  # mammoth has no errors of its own, and raises whatever it meets.
        raise BadFileError(
            f"cannot be read as a Word file; it may be damaged or cut short: {cause_of(error)}"
        ) from None
    warnings = "\n".join(each.message for each in converted.messages)
    unread = {what for word, what in UNREAD_ELEMENTS.items() if word in warnings}
    unread |= {what for at, what in UNREAD_FOLDERS.items() if any(at in name for name in parts)}
    ignored = re.findall(r"(?m)unrecognised element was ignored: .*\b(\w+)$", warnings)
    unread |= {f"the text in <{name}>" for name in with_text.intersection(ignored)}
    for what in sorted(unread):
        leave_out(what)
    return text_of_html(converted.value)


def _parts(content: bytes) -> dict[str, bytes]:
    """`zipfile` unpacks no more of a part than the size that is listed for it."""
    with zipfile.ZipFile(io.BytesIO(content)) as archive:
        parts = [each for each in archive.infolist() if not each.filename.endswith(PICTURES)]
        if sum(each.file_size for each in parts) > MOST_XML_BYTES:
            raise BadFileError(
                f"a Word file may unpack to {MOST_XML_BYTES >> 20} MiB beside its pictures. "
                "Split it."
            )
        return {each.filename: archive.read(each) for each in parts}


def _simplified(parts: dict[str, bytes]) -> tuple[io.BytesIO, set[str]]:
    """The file for mammoth, and the names of the elements that hold text in it."""
    styles = WordStyles(parse_part(parts.get("word/styles.xml", b"<none/>")))
    numbering = parse_part(parts.get("word/numbering.xml", b"<none/>"))
    file, with_text = io.BytesIO(), set[str]()
    with zipfile.ZipFile(file, "w") as archive:
        for name, xml in parts.items():
            if TEXT_PART.fullmatch(name):
                part = parse_part(xml)
                simplify(part, styles)
                write_numbers(part, numbering, styles)
                with_text |= {name_of(each) for each in part.iter() if [*each.iter(f"{W}t")]}
                archive.writestr(name, tostring(part))
            elif name != "word/numbering.xml":  # With it, the items would be numbered twice.
                archive.writestr(name, xml)
    return file, with_text
