"""Keeps credentials out of messages and of a run's history.

What is signed and sent goes by an allow-list instead: see `receipt/listed*.py`.
"""

import json
import re
from collections.abc import Iterable

from pydantic import JsonValue

HIDDEN = "<hidden>"
SHORTEST_SECRET = 6
"""Hiding a shorter one would garble the text around it."""
TUNING_VARIABLES = frozenset(
    {
        "CUBLAS_WORKSPACE_CONFIG",
        "CUDA_DEVICE_MAX_CONNECTIONS",
        "FLASH_ATTENTION_TRITON_AMD_ENABLE",
        "GPU_MAX_HW_QUEUES",
        "HIP_FORCE_DEV_KERNARG",
        "HSA_NO_SCRATCH_RECLAIM",
        "HSA_OVERRIDE_GFX_VERSION",
        "MKL_NUM_THREADS",
        "NCCL_ALGO",
        "NCCL_MAX_NCHANNELS",
        "NCCL_MIN_NCHANNELS",
        "NCCL_PROTO",
        "NVTE_CK_IS_V3_ATOMIC_FP32",
        "NVTE_CK_USES_BWD_V3",
        "OMP_NUM_THREADS",
        "OMP_PLACES",
        "OMP_PROC_BIND",
        "OPENBLAS_NUM_THREADS",
        "PRIMUS_TURBO_ATTN_V3_ATOMIC_FP32",
        "PYTORCH_ALLOC_CONF",
        "PYTORCH_CUDA_ALLOC_CONF",
        "PYTORCH_HIP_ALLOC_CONF",
        "PYTORCH_ROCM_ARCH",
        "PYTORCH_TUNABLEOP_ENABLED",
        "PYTORCH_TUNABLEOP_TUNING",
        "TOKENIZERS_PARALLELISM",
        "TORCH_BLAS_PREFER_HIPBLASLT",
    }
)
"""The only variables whose values are known to be no secret."""
_SECRET_LABEL = re.compile(
    r"(KEY|TOKEN|SECRET|PASSWORD|PASSWD|CREDENTIALS?|HEADERS|AUTH|(^|_)PAT)(_|$)", re.IGNORECASE
)
_HARMLESS_PARAMETERS = ("cid-version", "format", "id", "page", "provider", "run_id")
_LOGIN = re.compile(r"(?<=://)[^/\s\"]+(?=@)")
_LONG_NAME = re.compile(r"(?<=[^/]/)(?=[\w-]*\d)[\w-]{20,}")
"""Some services take their key in the path."""
_QUERY = re.compile(r"(/[^\s/?\"'\\]*\?)([^\s\"'\\]+)")


def without_secrets(value: JsonValue, under: str = "") -> JsonValue:
    """A recipe, or a part of one, as it may be shown on this machine."""
    if isinstance(value, dict):
        return {
            name: HIDDEN if _may_be_secret(under, name, item) else without_secrets(item, name)
            for name, item in value.items()
        }
    if isinstance(value, list):
        return [without_secrets(item) for item in value]
    if not isinstance(value, str):
        return value
    is_url = re.fullmatch(r"\S+://\S+", value)
    if is_url and under.endswith(("url", "gateway")):
        return _LONG_NAME.sub(HIDDEN, text_without_secrets(value))
    return text_without_secrets(value) if is_url else _LOGIN.sub(HIDDEN, value)


def text_without_secrets(text: str, known: Iterable[str] = ()) -> str:
    """Hide the `known` secrets, also as JSON spells them, and the logins and queries of URLs."""
    for secret in sorted(known, key=len, reverse=True):
        if len(secret) >= SHORTEST_SECRET:
            text = text.replace(secret, HIDDEN).replace(json.dumps(secret)[1:-1], HIDDEN)
    return _QUERY.sub(
        lambda url: url[1] + "&".join(map(_parameter, url[2].split("&"))), _LOGIN.sub(HIDDEN, text)
    )


def _may_be_secret(section: str, name: str, value: JsonValue) -> bool:
    if section == "env":
        is_short = len(str(value)) < SHORTEST_SECRET and not _SECRET_LABEL.search(name)
        return name not in TUNING_VARIABLES and not is_short
    return section == "custom_metadata" and bool(_SECRET_LABEL.search(name))


def _parameter(parameter: str) -> str:
    name, _, value = parameter.partition("=")
    if name in _HARMLESS_PARAMETERS:
        return parameter
    if value.strip("="):
        return f"{name}={HIDDEN}"
    return HIDDEN if len(name) >= SHORTEST_SECRET else parameter
