"""Text as people save it. What is not UTF-8 is in the encoding that chardet names."""

import codecs
import io
import re
from collections.abc import Iterator
from itertools import chain
from typing import IO

BLOCK_BYTES = 1 << 17
SAMPLE_BYTES = 1 << 14
LOOK_AHEAD_BYTES = 16 << 20
# With 16 bytes of context, or with 32 and more, chardet was wrong more often.
_LONG_ASCII = re.compile(rb"(?<=[\0-\x7f]{24})[\0-\x7f]+(?=[\0-\x7f]{24})")


class NotTextError(UnicodeError):
    """The bytes are a picture, a program or the like."""


def decode(content: bytes) -> str:
    """Raises UnicodeError if it is damaged, or no text."""
    return b"".join(as_utf8(io.BytesIO(content))).decode("utf-8-sig")


def as_utf8(stream: IO[bytes]) -> Iterator[bytes]:
    """The text in blocks of UTF-8. Damaged text stays invalid, so that it cannot pass for other."""
    blocks = iter(lambda: stream.read(BLOCK_BYTES) + stream.readline(BLOCK_BYTES), b"")
    held = [next(blocks, b"")]
    if held[0].count(0, 0, 512) > 2:
        encoding = _detect(held[0][:SAMPLE_BYTES])
        if not encoding.startswith(("utf-16", "utf-32")):
            raise NotTextError("not a text file")
    else:
        while held[0] and held[0].isascii():  # It reads the same in whatever comes later.
            yield held[0]
            held = [next(blocks, b"")]
        sample = _sample(held[0])
        while len(sample) < SAMPLE_BYTES and sum(map(len, held)) < LOOK_AHEAD_BYTES:
            if not (block := next(blocks, b"")):
                break
            held.append(block)
            sample += _sample(block)
        encoding = "utf-8" if _is_mostly_utf8(sample) else _detect(sample[:SAMPLE_BYTES])
    yield from _converted(chain(held, blocks), encoding)


def _detect(sample: bytes) -> str:
    import chardet

    # With no answer nothing is converted, and so whatever is not UTF-8 counts as damaged.
    return codecs.lookup(chardet.detect(sample)["encoding"] or "utf-8").name


def _sample(block: bytes) -> bytes:
    """What surrounds the bytes that are not ASCII. Among much English, chardet overlooks them."""
    return b"" if block.isascii() else _LONG_ASCII.sub(b" ", block)


def _is_mostly_utf8(sample: bytes) -> bool:
    """chardet takes UTF-8 for a code page if it has one accent only, or one damaged byte."""
    text = sample.decode("utf-8", "ignore")
    valid = len(text) - len(text.encode("ascii", "ignore"))
    return valid >= len(sample.decode("utf-8", "replace")) - len(text)


def _converted(blocks: Iterator[bytes], encoding: str) -> Iterator[bytes]:
    if encoding.startswith("utf-8"):
        yield from blocks
        return
    errors = "surrogatepass" if encoding.startswith("utf") else "surrogateescape"
    decoder = codecs.getincrementaldecoder(encoding)(errors)

    def convert(line: bytes) -> bytes:
        text = decoder.decode(line)
        if len(text) == len(line) and not line.isascii() and _is_utf8(line):
            # Files of two encodings were joined, and this line can be read both ways.
            text = line.decode("ascii", "surrogateescape")
        return text.encode("utf-8", "surrogatepass")

    for block in blocks:
        yield b"".join(map(convert, block.splitlines(keepends=True)))
    yield decoder.decode(b"", final=True).encode("utf-8", "surrogatepass")


def _is_utf8(content: bytes) -> bool:
    return content.decode("utf-8", "replace").encode("utf-8") == content
