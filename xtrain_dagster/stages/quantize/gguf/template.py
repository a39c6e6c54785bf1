"""A chat template as llama.cpp needs it, and whether llama-server starts with one at all."""

import re
import tempfile
from pathlib import Path

import numpy as np
from gguf import GGUFWriter, TokenType
from pydantic import JsonValue

from xtrain_dagster.base.device import Device
from xtrain_dagster.models.weights import GGUF
from xtrain_dagster.stages.quantize.gguf.server import LEAST_CONTEXT, NoStartError, serving

NO_TOOLS = "{%- if tools is not defined -%}{%- set tools = none -%}{%- endif -%}"
WIDTH = 32
MATRICES = ("attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down")
NORMS = ("output_norm", "blk.0.attn_norm", "blk.0.ffn_norm")


def with_tools_defined(template: str) -> str:
    """Without tools, transformers gives a template `none`, and llama.cpp gives it nothing."""
    is_guarded = re.search(r"\btools is (not |un)?defined", template)
    if re.search(r"\btools is (not )?none", template) and not is_guarded:
        return NO_TOOLS + template
    return template


def why_no_start(
    template: str, variables: dict[str, JsonValue], architecture: str, splitting: str
) -> str | None:
    """On an empty model, which only the architecture llama can load. `splitting` may be empty."""
    with tempfile.TemporaryDirectory() as name:
        _write_empty_model(Path(name) / GGUF, with_tools_defined(template), architecture, splitting)
        try:
            with serving(Path(name), variables, Device(kind="cpu", name="the CPU")):
                return None
        except NoStartError as error:
            return str(error)


def _write_empty_model(path: Path, template: str, architecture: str, splitting: str) -> None:
    """The least that the server loads: one layer of zeros, and a token for each byte."""
    tokens = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
    kinds = [TokenType.UNKNOWN, TokenType.CONTROL, TokenType.CONTROL, *[TokenType.BYTE] * 256]
    writer = GGUFWriter(path, architecture)
    writer.add_block_count(1)
    writer.add_context_length(LEAST_CONTEXT)
    writer.add_embedding_length(WIDTH)
    writer.add_feed_forward_length(WIDTH)
    writer.add_head_count(1)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_tokenizer_model("gpt2" if splitting else "llama")
    if splitting:
        writer.add_tokenizer_pre(splitting)
        writer.add_token_merges(["a b"])
    writer.add_token_list(tokens)
    writer.add_token_types(kinds)
    writer.add_chat_template(template)
    shapes: dict[str, tuple[int, ...]] = {"token_embd": (len(tokens), WIDTH)}
    shapes |= {f"blk.0.{name}": (WIDTH, WIDTH) for name in MATRICES}
    shapes |= dict.fromkeys(NORMS, (WIDTH,))
    for name, shape in shapes.items():
        writer.add_tensor(f"{name}.weight", np.zeros(shape, np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
