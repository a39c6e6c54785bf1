"""A SentencePiece vocabulary in the file that the converter reads, and transformers 5 omits.

Without it the converter refuses Gemma and Phi-3. For Llama and Mistral it gives every piece one
score, so that llama.cpp merges them in another order, and it loses added tokens.
"""

from typing import Any

from transformers.utils import sentencepiece_model_pb2_new

SCHEMA: Any = sentencepiece_model_pb2_new
BYTES = {f"<0x{byte:02X}>" for byte in range(256)}


def sentencepiece_model(definition: dict[str, Any]) -> bytes:
    """Of a tokenizer.json. Of two pieces, the one that an earlier merge makes scores higher."""
    bpe = definition["model"]
    ranks: dict[str, int] = {}
    for rank, pair in enumerate(bpe["merges"]):
        ranks.setdefault("".join(pair), rank)
    texts = {number: text for text, number in bpe["vocab"].items()}
    texts |= {token["id"]: token["content"] for token in definition["added_tokens"]}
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
