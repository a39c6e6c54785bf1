"""What a row says, in the form in which rows are compared."""

import hashlib
import json
import os
import unicodedata
from collections.abc import Iterable, Sequence

from xtrain_dagster.stages.data.row import Message, Row, with_reply


def normalise(text: str) -> str:
    return " ".join(unicodedata.normalize("NFKC", text).casefold().split())


def fingerprint(text: str) -> int:
    """A stable 63-bit hash."""
    digest = hashlib.blake2b(text.encode(errors="surrogatepass"), digest_size=8).digest()
    return int.from_bytes(digest) >> 1


def shared_length(a: Sequence[str], b: Sequence[str]) -> int:
    """How many characters, or words, the two begin with alike."""
    return len(os.path.commonprefix([a, b]))  # type: ignore[list-item]  # noqa: RUF071


def said(message: Message) -> str:
    if "tool_calls" not in message and "reasoning_content" not in message:
        return message["content"]
    called = (call["function"] for call in message.get("tool_calls", ()))
    calls = [f"{f['name']} {json.dumps(f['arguments'], ensure_ascii=False)}" for f in called]
    return " ".join([message.get("reasoning_content", ""), message["content"], *calls])


def whole_text(row: Row) -> str:
    """All that varies between rows: every turn but the system prompt."""
    return joined_text([*row.messages, *row.chosen, *row.rejected], row.text)


def prompt_text(row: Row) -> str:
    """All that comes before the last reply, but the system prompt. A document is its own."""
    if row.kind == "text":
        return normalise(row.text)
    return joined_text(row.messages[:-1] if row.kind == "conversation" else row.messages)


def answer_text(row: Row) -> str:
    """The reply that counts as right, as it is spelt. A document has none."""
    turns = with_reply(row)
    return said(turns[-1]).strip() if turns else ""


def system_text(row: Row) -> str:
    return normalise(" ".join(each["content"] for each in row.messages if each["role"] == "system"))


def answers(row: Row) -> tuple[str, ...]:
    """What the row teaches, in parts that must each agree with a duplicate's."""
    if row.kind == "text":
        return ()
    if row.kind == "prompt":
        return (normalise(row.text),)
    if row.kind == "conversation":
        return tuple(normalise(said(each)) for each in row.messages if each["role"] == "assistant")
    return joined_text(row.chosen), joined_text(row.rejected), str(row.label)


def joined_text(turns: Iterable[Message], *more: str) -> str:
    texts = [said(each) for each in turns if each["role"] != "system"]
    return normalise(" ".join([*texts, *more]))
