"""Where a GGUF file differs from the config and the tokenizer that it was made from."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from gguf import TokenType

from xtrain_dagster.stages.quantize.gguf.file import GgufFile
from xtrain_dagster.stages.quantize.gguf.metadata import PREFIX, STOP_KEYS, TEMPLATE, Metadata

USUAL_BASE = 10_000.0
"""What llama.cpp takes for a RoPE base that the file lacks."""
SCALING_TENSORS = {
    "llama3": "rope_freqs.weight",
    "longrope": "rope_factors_long.weight",
    "proportional": "rope_freqs.weight",
}
"""These kinds of RoPE scaling are kept as a factor for each frequency."""
WHOLE_TOKENS = (TokenType.CONTROL, TokenType.USER_DEFINED, TokenType.UNKNOWN)
VALUES_AT_ONCE = 2**24


def vocabulary_faults(file: GgufFile, tokenizer: Any) -> Iterator[str]:
    texts, kinds = file.value(f"{PREFIX}tokens", []), file.value(f"{PREFIX}token_type", [])
    added = tokenizer.added_tokens_decoder
    for text, number in sorted(tokenizer.get_vocab().items(), key=lambda pair: pair[1]):
        # The converter writes the spaces of an added token as they are in a prompt.
        spellings = (
            (text, text.replace("▁", " "), tokenizer.decode(number)) if number in added else (text,)
        )
        if number >= len(texts) or texts[number] not in spellings:
            found = repr(texts[number]) if number < len(texts) else "missing"
            yield f"token {number} is {found}, and should be {text!r}"
            return
        is_special = number in added and added[number].special and not text.startswith("<0x")
        if is_special and kinds[number] not in WHOLE_TOKENS:
            yield f"the special token {text!r} has become an ordinary one"
            return


def prompt_faults(file: GgufFile, wanted: Metadata) -> Iterator[str]:
    """llama-server hides some of these, and other programs that read the file do not."""
    for name, token in (("add_bos_token", "BOS"), ("add_eos_token", "EOS")):
        if (found := file.value(PREFIX + name)) != wanted[PREFIX + name]:
            yield f"{name} is {found}, so a prompt may get a second {token}, or lose its only one"
    for name in ("bos_token_id", STOP_KEYS[0]):
        if (
            PREFIX + name in wanted
            and (found := file.value(PREFIX + name)) != wanted[PREFIX + name]
        ):
            role = "stop token" if name in STOP_KEYS else "BOS"
            yield f"its {role} ({name}) is {found}, and should be {wanted[PREFIX + name]}"
    if file.value(TEMPLATE) != wanted[TEMPLATE]:
        yield "its chat template is not the model's"


def position_faults(file: GgufFile, config: dict[str, Any]) -> Iterator[str]:
    """Short answers can survive all of these, so the gate would not show them."""
    length, own = file.setting("context_length", 0), config.get("max_position_embeddings") or 0
    if length < own:
        yield f"its context length is {length:,}, and should be {own:,}"
    rope = config.get("rope_parameters") or config.get("rope_scaling") or {}
    local, rope = rope.get("sliding_attention") or {}, rope.get("full_attention") or rope
    base, found = (
        rope.get("rope_theta", config.get("rope_theta")),
        file.setting("rope.freq_base", USUAL_BASE),
    )
    # Hunyuan's `alpha` is multiplied into the base.
    if base and not rope.get("alpha") and not _same(found, base):
        yield f"its RoPE base is {found:,.0f}, and should be {base:,.0f}"
    if local_base := local.get("rope_theta"):
        stored = file.setting("rope.freq_base_swa")
        if not any(
            _same(each, local_base) for each in ([stored] if stored else [found, USUAL_BASE])
        ):
            yield f"the RoPE base of its sliding windows is not {local_base:,.0f}"
    width, turned = config.get("head_dim"), file.setting("rope.dimension_count")
    share = rope.get("partial_rotary_factor") or config.get("partial_rotary_factor") or 1
    # Proportional RoPE turns part of a head by its factors, and latent attention has its own width.
    is_plain = rope.get("rope_type") != "proportional" and "qk_rope_head_dim" not in config
    if width and turned and is_plain and turned != int(width * share):
        yield f"its RoPE turns {turned} values of a head, and should turn {int(width * share)}"
    yield from _scaling_faults(file, rope, config)


def number_faults(file: GgufFile) -> Iterator[str]:
    """llama-quantize checks the tensors that it reads and writes, and the converter does not."""
    for name, tensor in file.tensors.items():
        if tensor.tensor_type.name == "Q8_0":  # A block of 34 bytes begins with its scale.
            values = tensor.data.reshape(-1).view(np.float16)[::17]
        elif tensor.tensor_type.name in ("F16", "F32"):
            values = tensor.data.reshape(-1)
        else:
            continue
        parts = (values[at : at + VALUES_AT_ONCE] for at in range(0, len(values), VALUES_AT_ONCE))
        if not all(np.isfinite(part).all() for part in parts):
            yield f"{name} holds a NaN or an infinity, as any weight above 65,504 becomes in F16"
            return


def _scaling_faults(file: GgufFile, rope: dict[str, Any], config: dict[str, Any]) -> Iterator[str]:
    kind = rope.get("rope_type") or rope.get("type") or "default"
    found, factor = file.setting("rope.scaling.type", "linear"), file.setting("rope.scaling.factor")
    if found == "none" or not factor:
        factor = 1.0
    if kind in ("linear", "yarn") and rope.get("factor"):
        if found != kind or not _same(factor, rope["factor"]):
            yield f"its RoPE scaling is {found} by {factor:g}, not {kind} by {rope['factor']:g}"
        length = rope.get("original_max_position_embeddings")
        if (
            kind == "yarn"
            and length
            and file.setting("rope.scaling.original_context_length") != length
        ):
            yield f"its RoPE scaling does not begin from a context of {length:,}"
    elif not _same(factor, 1.0):
        yield f"it has RoPE scaling by {factor:g}, which the model has not"
    if kind not in SCALING_TENSORS:
        return
    if (tensor := file.tensors.get(SCALING_TENSORS[kind])) is None:
        yield f"it lacks the model's {kind} RoPE scaling"
    elif (
        factors := _factors(kind, rope, config, len(tensor.data))
    ) is not None and not np.allclose(tensor.data, factors, rtol=1e-3):
        yield f"its factors for {kind} RoPE scaling are not the model's"


def _factors(kind: str, rope: dict[str, Any], config: dict[str, Any], count: int) -> Any:
    """By which each frequency is divided. None where the converter alone defines them."""
    if kind == "longrope":
        return rope["long_factor"]
    if kind != "llama3":
        return None
    base = rope.get("rope_theta") or config["rope_theta"]
    turns = rope["original_max_position_embeddings"] / (
        2 * np.pi * base ** (np.arange(count) / count)
    )
    kept = np.interp(turns, [rope["low_freq_factor"], rope["high_freq_factor"]], [0, 1])
    return 1 / (kept + (1 - kept) / rope["factor"])


def _same(stored: float, wanted: float) -> bool:
    """The file has 32 bits for a number."""
    return math.isclose(stored, wanted, rel_tol=1e-6)
