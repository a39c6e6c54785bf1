"""A SentencePiece vocabulary in the files that the converter reads, and transformers 5 omits.

Without them the converter refuses Gemma and Phi-3. For Llama and Mistral it gives every piece one
score, so that llama.cpp merges them in another order, and it loses added tokens.
"""

import json
from pathlib import Path
from typing import Any

from transformers.utils import sentencepiece_model_pb2_new

from xtrain_dagster.stages.quantize.gguf.splitting import is_sentencepiece

SCHEMA: Any = sentencepiece_model_pb2_new
BYTES = {f"<0x{byte:02X}>" for byte in range(256)}
SETTINGS = "tokenizer_config.json"


def write_pieces(definition: dict[str, Any], folder: Path) -> None:
    """Into a model's folder, if `definition`, its tokenizer.json, is of that kind."""
    if not is_sentencepiece(definition):
        return
    added = {token["id"]: token for token in definition["added_tokens"]}
    (folder / "tokenizer.model").write_bytes(_model(definition["model"], added))
    settings = json.loads((folder / SETTINGS).read_bytes()) | {"added_tokens_decoder": added}
    (folder / SETTINGS).write_text(json.dumps(settings), encoding="utf-8")


def _model(bpe: dict[str, Any], added: dict[int, dict[str, Any]]) -> bytes:
    """Of two pieces, the one that an earlier merge makes has the higher score."""
    ranks: dict[str, int] = {}
    for rank, pair in enumerate(bpe["merges"]):
        ranks.setdefault("".join(pair), rank)
    texts = {number: text for text, number in bpe["vocab"].items()}
    texts |= {number: token["content"] for number, token in added.items()}
    model, kinds = SCHEMA.ModelProto(), SCHEMA.ModelProto.SentencePiece
    model.trainer_spec.model_type, model.trainer_spec.byte_fallback = SCHEMA.TrainerSpec.BPE, True
    for number in range(max(texts) + 1):
        text = texts.get(number, f"[PAD{number}]")
        if number not in texts:
            kind = kinds.UNUSED
        elif text == (bpe["unk_token"] or "<unk>"):
            kind = kinds.UNKNOWN
        elif text in BYTES:
            kind = kinds.BYTE
        else:
            kind = kinds.NORMAL
        model.pieces.add(piece=text, score=-ranks.get(text, len(bpe["merges"])), type=kind)
    serialized: bytes = model.SerializeToString()
    return serialized
