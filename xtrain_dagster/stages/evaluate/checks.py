"""What scoring refuses before any data is read."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from xtrain_dagster.base.errors import UsageError
from xtrain_dagster.core.invocation import Invocation
from xtrain_dagster.inference.llama_command import room_for
from xtrain_dagster.inference.vllm_check import check_vllm
from xtrain_dagster.models.checks import check_loadable, require_tensors
from xtrain_dagster.models.config import read_config
from xtrain_dagster.models.weights import Weights
from xtrain_dagster.programs.llama_cpp import require_llama_cpp
from xtrain_dagster.releases.registry import Registry
from xtrain_dagster.releases.release import LISTING, Release
from xtrain_dagster.stages.asking.memory import check_merging, fit_copy

BASELINE = "eval.regression.baseline"


def check_scoring(invocation: Invocation, baseline: Weights, dtype: str, vllm: Path | None) -> None:
    """Each model that the run may score must fit its devices, and load in its engine."""
    recipe, device, base = invocation.recipe, invocation.device, invocation.base_model()
    scored = list(_releases(invocation.registry))
    if recipe.eval.task_names or recipe.data.has_validation:
        scored = [base, *scored]
        if baseline != base:
            check_loadable(baseline, BASELINE)
            require_tensors(baseline, BASELINE)
            scored.append(baseline)
    scheme = None if recipe.quantize.is_gguf else recipe.quantize.applied_scheme
    for weights in scored:
        if weights.gguf:
            require_llama_cpp(f"Comparing with {weights.name}, a GGUF file,")
            room_for(weights.gguf.parent, device, weights.name)
            continue
        config = read_config(weights)
        fit_copy(config, dtype, device, weights.name)
        is_merged = weights.base or (weights is base and recipe.train.adapter)
        if vllm:
            cache = invocation.store.cache_folder("vllm")
            check_vllm(vllm, device, cache, weights, dtype, scheme if weights is base else None)
        elif is_merged:
            check_merging(config, dtype, device, weights.name)


def _releases(registry: Registry) -> Iterator[Weights]:
    """The live one and the champion, which may be of another model than today's recipe.

    A damaged one is for the gate to refuse.
    """
    if (live := registry.live_number()) is None:
        return
    with suppress(OSError, ValueError, KeyError, UsageError):
        release = Release.read(registry.folder(live) / LISTING)
        champion = release.judgements[release.last_gate].references.get("champion", live)
        for number in sorted({live} if release.beats_champion else {live, champion}):
            weights = Weights(
                name=f"release {number}",
                identity=release.weights,
                folder=registry.folder(number) / "model",
                trust_remote_code=release.base_model.trust_remote_code,
            )
            read_config(weights)
            yield weights
