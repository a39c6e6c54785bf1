"""The command line and environment of llama-server, and how many requests its memory holds."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from xtrain_dagster.base.device import USABLE_SHARE, Device, host_memory, usable_cores
from xtrain_dagster.base.errors import UsageError
from xtrain_dagster.base.numbers import memory_text
from xtrain_dagster.inference.command import Bundle
from xtrain_dagster.models.config import saved_config
from xtrain_dagster.models.weights import GGUF
from xtrain_dagster.programs.llama_cpp import SERVER

LLAMA_KEY_VARIABLE = "LLAMA_API_KEY"
SETTINGS_PREFIXES = ("LLAMA_", "AIP_")
"""llama-server takes flags, and even its port, from such variables."""
NO_USER_CONFIG = {"XDG_CONFIG_HOME": "/dev/null"}
"""It takes flags from llama.cpp/config.ini there too."""
CONTEXT_STEP = 256
"""It rounds a slot's context to a multiple of this."""
CACHE_SHARE = 0.5
"""Of the memory that the weights leave. It fills its whole cache with zeros when it starts."""
OWN_CACHES = "--no-kv-unified"
"""One for each slot, so that no request can take the room of the others."""
SHARED_CACHE = "--kv-unified"
"""For requests of a known length. Unequal prompts then share a batch, which is faster."""
PROMPT_CACHE_MIB = 1024
SAMPLERS = "penalties;dry;temperature;top_n_sigma;top_k;typ_p;top_p;min_p;xtc"
"""The temperature comes before the cuts, as in the other servers. By default it comes last."""


@dataclass(frozen=True)
class Room:
    """For the keys and values of a GGUF model on a device."""

    tokens: int
    token_bytes: int

    def slots(self, context: int, wanted: int) -> int:
        """One request may fill the memory, but several only their share of it."""
        return max(1, min(wanted, int(self.tokens * CACHE_SHARE) // padded(context)))


def room_for(folder: Path, device: Device, name: str, share: float = 1) -> Room:
    """Refuses weights that do not fit in that `share` of the device. `name` is for that error."""
    cards = device.count if device.torch_name == "cuda" else 1
    usable = int((device.usable_bytes or host_memory() * USABLE_SHARE) * cards * share)
    weights, token_bytes = (folder / GGUF).stat().st_size, _token_bytes(saved_config(folder))
    if (need := weights + CONTEXT_STEP * token_bytes) > usable:
        raise UsageError(
            f"Running {name} needs about {memory_text(need)}, and {device.name} has "
            f"{memory_text(usable)} for it. Use a smaller quantize.scheme, or a smaller model."
        )
    return Room((usable - weights) // token_bytes, token_bytes)


def padded(context: int) -> int:
    return -(-context // CONTEXT_STEP) * CONTEXT_STEP


def base_command(model: str, host: str, port: int, slots: int, context: int) -> list[str]:
    command = [SERVER, "--model", model, "--host", host, "--port", str(port)]
    command += ["--parallel", str(slots), "--ctx-size", str(slots * padded(context))]
    command += ["--no-cache-idle-slots", "--no-context-shift", "--fit", "off"]
    return [*command, "--offline", "--no-ui", "--no-slots", "--log-verbosity", "1"]


def serving_command(
    bundle: Bundle,
    folder: Path,
    model: str,
    host: str,
    port: int,
    slots: int | None = None,
    cache: str = OWN_CACHES,
) -> list[str]:
    """Decodes as the gate did, unless a request says otherwise. `model` names `folder`'s file."""
    serve, penalty = bundle.serve, generation_settings(folder).get("repetition_penalty") or 1
    command = base_command(model, host, port, slots or serve.slots, serve.max_model_len)
    command += [cache, "--cache-ram", str(PROMPT_CACHE_MIB), "--alias", bundle.served_name]
    command += ["--samplers", SAMPLERS, "--temp", "0", "--top-k", "0", "--top-p", "1"]
    command += ["--min-p", "0", "--repeat-penalty", str(penalty)]
    command += ["--repeat-last-n", str(serve.max_model_len), "--jinja", "--no-prefill-assistant"]
    # It works its parsers out from the chat template, so they can only be switched off.
    if serve.reasoning_parser == serve.tool_call_parser == "none":
        command += ["--skip-chat-parsing"]
    command += ["--reasoning-format", "none" if serve.reasoning_parser == "none" else "deepseek"]
    if bundle.chat_template_kwargs:
        variables = json.dumps(bundle.chat_template_kwargs, sort_keys=True)
        command += ["--chat-template-kwargs", variables]
    return command


def device_flags(device: Device, cards: int) -> list[str]:
    threads = ["--threads", str(usable_cores())]
    if device.kind == "cpu":
        return [*threads, "--device", "none", "--gpu-layers", "0"]
    return [*threads, *gpu_flags(cards)]


def gpu_flags(cards: int) -> list[str]:
    return ["--gpu-layers", "all", "--split-mode", "layer" if cards > 1 else "none"]


def generation_settings(folder: Path) -> dict[str, Any]:
    path = folder / "generation_config.json"
    return json.loads(path.read_bytes()) if path.is_file() else {}


def llama_environment(environment: Mapping[str, str], key: str) -> dict[str, str]:
    kept = {k: v for k, v in environment.items() if not k.startswith(SETTINGS_PREFIXES)}
    return kept | NO_USER_CONFIG | {LLAMA_KEY_VARIABLE: key}


def _token_bytes(config: dict[str, Any]) -> int:
    """In 16 bits. Too much for a model whose layers do not all attend to everything."""

    def size(*names: str) -> int:
        return next((config[name] for name in names if config.get(name)), 1)

    heads = size("num_attention_heads", "n_head", "n_heads")
    width = config.get("head_dim") or size("hidden_size", "n_embd", "d_model") // heads
    layers = size("num_hidden_layers", "n_layer", "n_layers", "num_layers")
    return 2 * 2 * layers * (config.get("num_key_value_heads") or heads) * width
