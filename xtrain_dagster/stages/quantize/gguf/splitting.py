"""llama.cpp's name for the way a tokenizer splits text into words.

The converter goes by a hash of some token ids, which a retrained vocabulary or one added token
changes. The tokenizer's own definition says more. An export's token ids are checked either way.
"""

from typing import Any

_LETTERS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+"
_REST = r" ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
THREE_DIGITS = rf"{_LETTERS}|\p{{N}}{{1,3}}|{_REST}"
ONE_DIGIT = rf"{_LETTERS}|\p{{N}}|{_REST}"
WITH_MARKS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N}|"
    r" ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
NAMES = {
    (("words",), False): "gpt-2",
    (("digits", "words"), False): "smollm",
    ((THREE_DIGITS, "bytes"), False): "dbrx",
    ((THREE_DIGITS, "bytes"), True): "llama-bpe",
    ((ONE_DIGIT, "bytes"), False): "qwen2",
    ((WITH_MARKS, "bytes"), False): "qwen35",
}
"""By the steps, and by whether a word that is in the vocabulary skips the merges."""


def splitting_name(definition: dict[str, Any]) -> str | None:
    """`definition` is a tokenizer.json. None leaves it to the converter."""
    model, splitter = definition["model"], definition.get("pre_tokenizer") or {}
    if model.get("type", "BPE") != "BPE":
        return None
    steps = tuple(_step(each) for each in splitter.get("pretokenizers", [splitter]))
    return NAMES.get((steps, bool(model.get("ignore_merges"))))


def is_sentencepiece(definition: dict[str, Any]) -> bool:
    """Whether it is laid out as transformers lays out a SentencePiece model of the BPE kind."""
    model = definition["model"]
    return bool(model.get("byte_fallback")) and "merges" in model and "<0x0A>" in model["vocab"]


def _step(step: dict[str, Any]) -> str:
    match step:
        case {"type": "ByteLevel", "add_prefix_space": False}:
            return "words" if step.get("use_regex", True) else "bytes"
        case {"type": "Digits", "individual_digits": True}:
            return "digits"
        case {"type": "Split", "pattern": {"Regex": str(pattern)}}:
            keeps_matches = (step["behavior"], step["invert"]) in (
                ("Isolated", False),
                ("Removed", True),
            )
            return pattern if keeps_matches else "other"
    return "other"
