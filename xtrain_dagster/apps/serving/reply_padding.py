"""The white space that a chat template puts before every reply, and that is no part of it."""

from xtrain_dagster.inference.token_bytes import TokenBytes
from xtrain_dagster.models.stopping import ASK, REPLY
from xtrain_dagster.pipeline.released_model import ReleasedModel


def reply_padding(model: ReleasedModel, bytes_of: TokenBytes) -> str:
    """By the tokens' bytes, as llama-server writes them. A tokenizer would drop a first space."""
    written = b"".join(map(bytes_of, model.encoder.reply([ASK], [REPLY])))
    before = written.partition(REPLY["content"].encode())[0]
    return before.decode() if before.isspace() else ""
