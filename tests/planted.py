"""Made-up personal data of every kind, and a search for it in all that a folder holds."""

import gzip
import re
import zipfile
from base64 import b64decode

import pyarrow as pa
import pyarrow.parquet as pq

EMAIL, PHONE, CARD = "mara.quist@fjordmail.net", "+44 20 7946 0958", "4539 1488 0343 6467"
IBAN, SSN, IP = "DE89 3704 0044 0532 0130 00", "536-22-8145", "93.184.216.34"
API_KEY = "ghp_" + "Zq3Lr8Vx1Nb6Tm4Kc9Wd2Hs7Yf5Gp0Ja1Ue8"
VALUES = (EMAIL, PHONE, CARD, IBAN, SSN, IP, API_KEY)


def found_in(folder, values=VALUES, tokenizer=None):
    """The files that hold each. Case, spaces and escapes make no difference."""
    found = {}
    for path in sorted(folder.rglob("*")):
        if path.is_file() and path.suffix not in (".safetensors", ".png"):
            text = _bare(" ".join(_readings(path, tokenizer)))
            for value in values:
                if _bare(value) in text:
                    found.setdefault(value, []).append(str(path.relative_to(folder)))
    return found


def _bare(text):
    return re.sub(r"[\s\\]", "", text).lower()


def _readings(path, tokenizer):
    content = path.read_bytes()
    yield content.decode("latin-1")  # SQLite's free pages too.
    if content.startswith(b"\x1f\x8b"):
        yield gzip.decompress(content).decode("latin-1")
    elif zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            yield from (archive.read(name).decode("latin-1") for name in archive.namelist())
    elif payload := re.search(rb'"payload": ?"([^"]+)"', content):
        yield b64decode(payload[1]).decode("latin-1")
    elif content.startswith((b"PAR1", b"ARROW1")):
        is_parquet = content.startswith(b"PAR1")
        table = pq.read_table(path) if is_parquet else pa.ipc.open_file(content).read_all()
        for column in table.columns:
            yield from (_as_text(each, tokenizer) for each in column.to_pylist())


def _as_text(value, tokenizer):
    if not isinstance(value, list):
        return str(value)
    if tokenizer and value and all(type(n) is int and 0 <= n < len(tokenizer) for n in value):
        return tokenizer.decode(value)
    return " ".join(_as_text(each, tokenizer) for each in value)
