"""The quantization scheme, and with it the server, that suit the machine and the model."""

from dataclasses import dataclass
from importlib.util import find_spec

from xtrain_dagster.apps.init.preview import ModelFiles, Preview
from xtrain_dagster.base.device import Device
from xtrain_dagster.inference.vllm_check import lacks_fp8
from xtrain_dagster.programs.llama_cpp import INSTALL, find_llama_cpp, newer_build
from xtrain_dagster.programs.table import LLAMA_CPP
from xtrain_dagster.recipe.schema import DEFAULT_GGUF
from xtrain_dagster.stages.quantize.architectures import why_no_fp8
from xtrain_dagster.stages.quantize.gguf.checks import why_no_gguf
from xtrain_dagster.stages.quantize.gguf.starts import Starts
from xtrain_dagster.store.store import Store


@dataclass(frozen=True)
class SuggestedScheme:
    name: str | None = None
    server: str | None = None
    why_none: str | None = None
    advice: str | None = None


def choose_scheme_for(
    device: Device, files: ModelFiles | None, store: Store, seen: Preview
) -> SuggestedScheme:
    if device.torch_name != "cuda":
        return _without_a_card(files, store, seen)
    if reason := _why_not_fp8(device, files):
        return SuggestedScheme(why_none=reason)
    return SuggestedScheme("quark_fp8")


def _without_a_card(files: ModelFiles | None, store: Store, seen: Preview) -> SuggestedScheme:
    if (llama := find_llama_cpp(converts=True)) is None:
        return SuggestedScheme(
            why_none=f"after `{INSTALL}`, replace this line with: scheme: {DEFAULT_GGUF}",
            advice=f"llama.cpp would serve this model faster here. To get it, run `{INSTALL}`, "
            f"and put `scheme: {DEFAULT_GGUF}` in place of `enabled: false` in the recipe.",
        )
    if files and (reason := why_no_gguf(llama, files.weights, store)):
        return SuggestedScheme(why_none=reason)
    if seen.template and Starts(llama, store).why_unreadable(seen.template, seen.variables):
        reason = "this llama-server cannot read the chat template that these rows need"
        return SuggestedScheme(why_none=f"{reason}, so {newer_build()}")
    return SuggestedScheme(DEFAULT_GGUF, LLAMA_CPP)


def _why_not_fp8(device: Device, files: ModelFiles | None) -> str | None:
    if lacks_fp8(device):
        return "vLLM loads FP8 weights from compute capability 8.9 on"
    if not find_spec("quark"):
        return "it needs the quantize extra"
    return why_no_fp8(files.config) if files else None
