"""Keeps bitsandbytes to the kernels that were installed with it.

On a processor with AVX-512 BF16, merely importing it, as PEFT does, would download compiled code
from the Hub and run it. So would QLoRA on a new macOS. No key or receipt would name that code.
"""

import logging
import os

_REPOSITORIES = ("quantization-bitsandbytes", "bitsandbytes-mps")


def refuse_hub_kernels() -> None:
    """Points `kernels` at a place with no build, in this process and those that it starts."""
    nowhere = ":".join(f"kernels-community/{name}={os.devnull}" for name in _REPOSITORIES)
    os.environ.setdefault("LOCAL_KERNELS", nowhere)
    # It would advise installing what was just refused.
    logging.getLogger("bitsandbytes.backends.cpu.ops").setLevel(logging.ERROR)
