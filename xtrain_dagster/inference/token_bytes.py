"""The bytes of a token. Decoded alone, it may lose its space, or be only a part of a character."""

from llguidance.hf import from_tokenizer
from transformers import PreTrainedTokenizerBase


class TokenBytes:
    def __init__(self, tokenizer: PreTrainedTokenizerBase) -> None:
        self._vocabulary = from_tokenizer(tokenizer, slices=[])

    def __call__(self, token: int) -> bytes:
        """Empty for a row of the model that has no token."""
        if token >= self._vocabulary.vocab_size:
            return b""
        return self._vocabulary.decode_bytes([token])
