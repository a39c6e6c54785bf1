"""The text of a Word file, with its tracked changes accepted and without comments or headers."""

import io
import zipfile
from collections.abc import Callable

import mammoth

from xtrain_dagster.base.errors import cause_of
from xtrain_dagster.stages.data.readers.documents.markup import text_of_html
from xtrain_dagster.stages.data.values import BadFileError

MOST_XML_BYTES = 64 << 20
PICTURES = (".png", ".jpg", ".jpeg", ".gif", ".bmp", ".tif", ".tiff", ".emf", ".wmf")


def read_word(content: bytes, leave_out: Callable[[str], None]) -> str:
    try:
        _require_small(content)
        converted = mammoth.convert_to_html(
            io.BytesIO(content),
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
    if any("oMath" in each.message for each in converted.messages):
        leave_out("equations")
    if any("altChunk" in each.message for each in converted.messages):
        leave_out("an embedded document")
    return text_of_html(converted.value)


def _require_small(content: bytes) -> None:
    """`zipfile` unpacks no more of a part than the size that is listed for it."""
    with zipfile.ZipFile(io.BytesIO(content)) as archive:
        parts = [each for each in archive.infolist() if not each.filename.endswith(PICTURES)]
    if sum(each.file_size for each in parts) > MOST_XML_BYTES:
        raise BadFileError(
            f"a Word file may unpack to {MOST_XML_BYTES >> 20} MiB beside its pictures. Split it."
        )
