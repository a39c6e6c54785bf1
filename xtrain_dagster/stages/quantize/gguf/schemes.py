"""The recipe's GGUF schemes in llama.cpp's terms, and the types that an export ends up with."""

from dataclasses import dataclass


@dataclass(frozen=True)
class GgufScheme:
    converted: str
    """The type that the converter writes."""
    quantized: str | None
    """What llama-quantize makes of that, for a type that the converter lacks."""
    types: tuple[str, ...]
    """Those that it gives a matrix whose rows divide into its blocks."""
    block: int


SCHEMES = {
    "gguf_f16": GgufScheme("f16", None, ("F16",), 1),
    "gguf_q8_0": GgufScheme("q8_0", None, ("Q8_0",), 32),
    "gguf_q4_k_m": GgufScheme("f16", "Q4_K_M", ("Q4_K", "Q5_K", "Q6_K"), 256),
}
UNQUANTIZED = "F32"
"""Of norms, biases and routers, in every scheme."""
NOTED_SHARE = 0.05


def types_text(weights: dict[str, int]) -> str:
    """`weights` are counted by type."""
    total = sum(weights.values())
    shares = sorted(((count / total, name) for name, count in weights.items()), reverse=True)
    return ", ".join(f"{share:.0%} {name}" for share, name in shares if share >= 0.005)


def fallback_notice(name: str, weights: dict[str, int]) -> str | None:
    """llama.cpp changes a matrix's type where the scheme's does not fit, and only logs that."""
    scheme = SCHEMES[name]
    others = sum(n for kind, n in weights.items() if kind not in (*scheme.types, UNQUANTIZED))
    if others < NOTED_SHARE * sum(weights.values()):
        return None
    return (
        f"{name} needs rows whose width divides by {scheme.block}, and llama.cpp gave this "
        f"model's other rows a larger type. The weights are {types_text(weights)}."
    )
