"""IPFS content identifiers: computed for files and folders, and checked for what a gateway sends.

No library computes them for large files. The layout is kubo's for `add --cid-version=1`: raw
leaves under a balanced tree of UnixFS nodes.
"""

import base64
import hashlib
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

RAW, DAG_PB = 0x55, 0x70
IDENTITY, SHA_256, SHA_512 = 0x00, 0x12, 0x13
HASHES = {SHA_256: hashlib.sha256, SHA_512: hashlib.sha512}
BASE58 = "123456789ABCDEFGHJKLMNPQRSTUVWXYZabcdefghijkmnopqrstuvwxyz"
DIRECTORY, FILE, SHARDED_DIRECTORY = 1, 2, 5
CHUNK_BYTES = 256 * 1024
MAX_LINKS = 174
SHARDED_FROM_BYTES = 256 * 1024
"""Of a folder's names and CIDs: some four thousand files."""


@dataclass(frozen=True)
class Cid:
    codec: int
    hash_code: int
    digest: bytes

    @classmethod
    def of(cls, codec: int, block: bytes) -> "Cid":
        return cls(codec, SHA_256, hashlib.sha256(block).digest())

    @classmethod
    def parse(cls, text: str) -> "Cid":
        """Raises ValueError."""
        if text.startswith("Qm") and len(text) == 46 and set(text) <= set(BASE58):
            number = sum(BASE58.index(digit) * 58**i for i, digit in enumerate(reversed(text)))
            return cls.from_bytes(number.to_bytes(34))
        if not text.startswith("b"):
            raise ValueError("a CID begins with b, or with Qm and has 46 characters")
        return cls.from_bytes(base64.b32decode(text[1:].upper() + "=" * (-len(text[1:]) % 8)))

    @classmethod
    def from_bytes(cls, content: bytes) -> "Cid":
        if len(content) == 34 and content[0] == SHA_256:  # version 0
            content = bytes([1, DAG_PB]) + content
        if len(content) < 4 or content[0] != 1 or content[3] != len(content) - 4:
            raise ValueError("it is cut short or mistyped")
        if content[1] not in (RAW, DAG_PB) or content[2] not in (IDENTITY, *HASHES):
            raise ValueError("xtrain reads files and folders hashed with SHA-2")
        return cls(content[1], content[2], content[4:])

    def __bytes__(self) -> bytes:
        return bytes([1, self.codec, self.hash_code, len(self.digest)]) + self.digest

    def __str__(self) -> str:
        return "b" + base64.b32encode(bytes(self)).decode().lower().rstrip("=")

    def names(self, block: bytes) -> bool:
        return HASHES[self.hash_code](block).digest() == self.digest


@dataclass(frozen=True)
class Node:
    type: int
    data: bytes
    links: tuple[tuple[str, Cid], ...] = ()
    size: int = 0
    """Of this node and all below it, in bytes."""
    prefix: int = 0
    """In a sharded folder, the length of the bucket number in front of each name."""


class _Dag(NamedTuple):
    cid: Cid
    content_bytes: int
    block_bytes: int


def file_cid(path: Path) -> str:
    return str(_file(path).cid)


def folder_cid(files: Mapping[str, Path]) -> str:
    """Of a folder that holds these files under these names. Raises ValueError for a huge one."""
    return str(_folder(files).cid)


def decode_node(cid: Cid, block: bytes) -> Node:
    """Raises ValueError."""
    if cid.codec == RAW:
        return Node(FILE, block, size=len(block))
    try:
        outer = _fields(block)
        inner, links = _fields(outer[1][0]), [_fields(link) for link in outer[2]]
        return Node(
            type=inner[1][0],
            data=b"".join(inner[2]),
            links=tuple((b"".join(each[2]).decode(), Cid.from_bytes(each[1][0])) for each in links),
            size=len(block) + sum(sum(each[3]) for each in links),
            prefix=len(f"{inner[6][0] - 1:X}") if inner[6] else 0,
        )
    except (IndexError, TypeError):
        raise ValueError("it is neither a file nor a folder") from None


def _file(path: Path) -> _Dag:
    """Only the unfinished node of each level is held."""
    levels: list[list[_Dag]] = []

    def add(tree: _Dag, level: int) -> None:
        if level == len(levels):
            levels.append([])
        if len(levels[level]) == MAX_LINKS:
            add(_parent(levels[level]), level + 1)
            levels[level] = []
        levels[level].append(tree)

    with path.open("rb") as file:
        add(_leaf(file.read(CHUNK_BYTES)), 0)
        while chunk := file.read(CHUNK_BYTES):
            add(_leaf(chunk), 0)
    level = 0
    while level < len(levels) - 1 or len(levels[level]) > 1:
        add(_parent(levels[level]), level + 1)
        level += 1
    return levels[level][0]


def _folder(files: Mapping[str, Path]) -> _Dag:
    children, folders = {}, defaultdict[str, dict[str, Path]](dict)
    for name, path in files.items():
        first, _, rest = name.partition("/")
        if rest:
            folders[first][rest] = path
        else:
            children[name.encode()] = _file(path)
    children |= {name.encode(): _folder(inner) for name, inner in folders.items()}
    if (
        sum(len(name) + len(bytes(tree.cid)) for name, tree in children.items())
        >= SHARDED_FROM_BYTES
    ):
        raise ValueError("kubo would shard a folder of so many files")
    return _node(sorted(children.items()), _field(1, DIRECTORY))


def _leaf(chunk: bytes) -> _Dag:
    return _Dag(Cid.of(RAW, chunk), len(chunk), len(chunk))


def _parent(children: list[_Dag]) -> _Dag:
    sizes = [child.content_bytes for child in children]
    data = _field(1, FILE) + _field(3, sum(sizes)) + b"".join(_field(4, size) for size in sizes)
    return _node([(b"", child) for child in children], data)


def _node(children: list[tuple[bytes, _Dag]], data: bytes) -> _Dag:
    links = (
        _field(1, bytes(tree.cid)) + _field(2, name) + _field(3, tree.block_bytes)
        for name, tree in children
    )
    block = b"".join(_field(2, link) for link in links) + _field(1, data)
    content = sum(tree.content_bytes for _, tree in children)
    below = sum(tree.block_bytes for _, tree in children)
    return _Dag(Cid.of(DAG_PB, block), content, len(block) + below)


def _field(number: int, value: int | bytes) -> bytes:
    """One field of a protocol buffer."""
    if isinstance(value, int):
        return _varint(number << 3) + _varint(value)
    return _varint(number << 3 | 2) + _varint(len(value)) + value


def _fields(message: bytes) -> defaultdict[int, list[Any]]:
    """A protocol buffer's numbers and byte strings, by field number."""
    fields: defaultdict[int, list[Any]] = defaultdict(list)
    at = 0
    while at < len(message):
        tag, at = _read_varint(message, at)
        number, at = _read_varint(message, at)
        if tag & 7 == 2:
            fields[tag >> 3].append(message[at : at + number])
            at += number
        else:
            fields[tag >> 3].append(number)
    return fields


def _varint(value: int) -> bytes:
    return bytes([value]) if value < 0x80 else bytes([value & 0x7F | 0x80]) + _varint(value >> 7)


def _read_varint(message: bytes, at: int) -> tuple[int, int]:
    number = shift = 0
    while message[at] & 0x80:
        number, shift, at = number | (message[at] & 0x7F) << shift, shift + 7, at + 1
    return number | message[at] << shift, at + 1
