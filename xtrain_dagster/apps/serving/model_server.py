"""One inference server for one release."""

import asyncio
import sys
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock

from xtrain_dagster.base.device import Device
from xtrain_dagster.base.errors import UsageError
from xtrain_dagster.base.numbers import memory_text
from xtrain_dagster.base.processes import python_module
from xtrain_dagster.base.requirements import require_extra
from xtrain_dagster.inference.command import SERVERS, server_command
from xtrain_dagster.inference.decoder_client import DecoderChooser
from xtrain_dagster.inference.engine import Chooser
from xtrain_dagster.inference.llama_client import LlamaClient, LlamaProcess
from xtrain_dagster.inference.llama_command import (
    OWN_CACHES,
    SHARED_CACHE,
    device_flags,
    room_for,
    serving_command,
)
from xtrain_dagster.inference.process import LOOPBACK, Json, Reply, ServerProcess, request
from xtrain_dagster.inference.programs import find_program
from xtrain_dagster.inference.served_choosers import SglangChooser, VllmChooser
from xtrain_dagster.models.config import is_float32
from xtrain_dagster.models.processor import lacks_processor
from xtrain_dagster.programs.llama_cpp import require_llama_cpp
from xtrain_dagster.programs.table import LLAMA_CPP
from xtrain_dagster.releases.registry import Registry
from xtrain_dagster.releases.released import Released


@dataclass
class ModelServer:
    release: Released
    process: ServerProcess
    model: str
    """What this server calls the model."""
    engine: str = "transformers"
    """Or llama.cpp, vllm or sglang."""
    chooser: Chooser | None = None
    """It blocks, so call it from a thread."""
    notices: tuple[str, ...] = ()
    in_flight: int = 0
    hold: FileLock | None = None
    """It keeps the weights from `xtrain gc`."""

    def post(self, route: str, body: Json) -> Reply:
        # One model is served here, so any name means it. A rename then breaks no client.
        return request("POST", self.process.url + route, body | {"model": self.model})

    async def stop(self) -> None:
        await asyncio.to_thread(self.process.stop)
        if isinstance(self.chooser, LlamaClient):
            self.chooser.close()
        if self.hold:
            self.hold.release()


def why_not_own_server(release: Released, device: Device) -> str | None:
    """Why the server that the recipe names cannot run here, if another takes its place."""
    if release.weights.gguf:
        return None
    if device.torch_name != "cuda":
        return "this machine has no ROCm or CUDA card"
    program = SERVERS[release.bundle.serve.backend].program
    return None if find_program(program) else f"{program} is not on PATH"


def start_server(
    release: Released, device: Device, logs: Path, *, share_cards: bool
) -> ModelServer:
    """`share_cards` leaves room for the next release to start beside this one."""
    listing = release.listing
    log = logs / f"serve-{listing.recipe}-{listing.number}.log"
    hold = Registry(Path(str(release.weights.folder)).parents[1]).hold(listing.number)
    try:
        if release.weights.gguf:
            server = _start_llama(release, release.weights.gguf, device, log, share_cards)
        elif why_not_own_server(release, device):
            server = _start_transformers(release, device, log)
        else:
            server = _start_own(release, log, share_cards)
    except BaseException:
        hold.release()
        raise
    server.hold = hold
    return server


def _start_llama(
    release: Released, file: Path, device: Device, log: Path, share_cards: bool
) -> ModelServer:
    bundle, serve, name = release.bundle, release.bundle.serve, release.weights.name
    program = require_llama_cpp(f"Serving {name}, a GGUF file,").server
    cards = serve.tensor_parallel if device.torch_name == "cuda" else 1
    device = device.model_copy(update={"count": cards})
    if share_cards:
        name += " with room for another (--follow)"
    room = room_for(file.parent, device, name, 0.5 if share_cards else 1)
    if room.tokens < serve.max_model_len:
        raise UsageError(
            f"serve.max_model_len: beside {name}, {device.name} holds {room.tokens} tokens, "
            f"not {serve.max_model_len}. Lower it and run the recipe again."
        )
    slots, notices = room.slots(serve.max_model_len, serve.slots), []
    if slots < serve.slots:
        each = memory_text(serve.max_model_len * room.token_bytes)
        notices.append(
            f"It works on {slots} of serve.slots' {serve.slots} requests at once, since each takes "
            f"{each}. With a lower serve.max_model_len more would fit."
        )
    if cards < serve.tensor_parallel:
        notices.append(f"serve.tensor_parallel does not apply on {device.name}.")

    # For labels only xtrain asks, and it has refused a prompt that is too long.
    cache = SHARED_CACHE if release.answering.labels else OWN_CACHES

    def command(port: int) -> list[str]:
        serving = serving_command(bundle, file.parent, str(file), LOOPBACK, port, slots, cache)
        return [*serving, *device_flags(device, cards)]

    process = LlamaProcess(program, command, log)
    chooser = LlamaClient(process)
    return ModelServer(release, process, bundle.served_name, LLAMA_CPP, chooser, tuple(notices))


def _start_own(release: Released, log: Path, share_cards: bool) -> ModelServer:
    bundle, folder = release.bundle, Path(str(release.weights.folder))
    server = SERVERS[bundle.serve.backend]
    program = find_program(server.program)
    assert program is not None, "why_not_own_server has checked that"

    def command(port: int) -> list[str]:
        memory = server.half_memory if share_cards else ()
        traits = {"float32": is_float32(folder), "text_only": lacks_processor(folder)}
        return [*server_command(bundle, str(folder), LOOPBACK, port, **traits), *memory]

    process = ServerProcess(program, command, log)
    name = bundle.served_name
    chooser = VllmChooser(process, name) if server.program == "vllm" else SglangChooser(process)
    return ModelServer(release, process, name, server.program, chooser)


def _start_transformers(release: Released, device: Device, log: Path) -> ModelServer:
    if release.bundle.quantized:
        require_extra("quark", "quantize", "Serving a quantized release with transformers")
    folder = str(Path(str(release.weights.folder)).parent)

    def command(port: int) -> list[str]:
        module = "xtrain_dagster.apps.serving.decoder.server"
        return python_module(module, folder, device.model_dump_json(), str(port))

    process = ServerProcess(Path(sys.executable), command, log)
    name = release.bundle.served_name
    return ModelServer(release, process, name, chooser=DecoderChooser(process.url))
