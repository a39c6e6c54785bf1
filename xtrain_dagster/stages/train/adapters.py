"""A recipe's target modules, as the PEFT configuration that adapts them in this model."""

from collections.abc import Iterable

from peft import LoraConfig
from torch import nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from xtrain_dagster.base.errors import UsageError
from xtrain_dagster.recipe.methods import Adapter, Dora
from xtrain_dagster.stages.train.targets import ROUTERS, nothing_to_adapt

FUSED_INTO = {"gate_proj": "gate_up_proj", "up_proj": "gate_up_proj"}


def lora_config(model: PreTrainedModel, adapter: Adapter) -> tuple[LoraConfig, list[str]]:
    """The configuration, and notices about targets that were widened or left out."""
    layers = {
        name: module
        for name, module in model.named_modules()
        if isinstance(module, nn.Linear | nn.Embedding | Conv1D) and _last(name) not in ROUTERS
    }
    experts = [name for name, p in model.named_parameters() if p.ndim == 3 and "experts." in name]
    targets = list(dict.fromkeys(adapter.target_modules))
    if "all-linear" in targets:
        ends = (model.get_input_embeddings(), model.get_output_embeddings())
        inner = [name for name, module in layers.items() if module not in ends]
        targets = [t for t in targets if t != "all-linear"] + sorted({*map(_last, inner + experts)})
    modules = [target for target in targets if _matches(target, layers)]
    fused = {t: _fused_name(t) for t in targets if _matches(_fused_name(t), experts)}
    own = ", ".join(sorted({*map(_last, [*layers, *experts])}))
    if not modules and not fused:
        raise nothing_to_adapt(targets, own)
    notices = []
    if missing := [target for target in targets if target not in modules and target not in fused]:
        notices.append(
            f"target_modules: {', '.join(missing)} did not apply, because this model has no such "
            f"layer to adapt. It has: {own}."
        )
    if fused and (isinstance(adapter, Dora) or adapter.dropout):
        raise UsageError(
            f"target_modules: this model fuses its experts' {', '.join(fused)}, where PEFT has "
            "neither DoRA nor dropout. Use lora with dropout 0, or target attention alone."
        )
    if len(halves := FUSED_INTO.keys() & {*map(_last, fused)}) == 1:
        notices.append(
            f"target_modules: {halves.pop()} was widened to the experts' gate_up_proj, because "
            "this model holds gate_proj and up_proj in one tensor."
        )
    if fused:  # With the parent's name, so PEFT does not take a dense `up_proj` for half an expert.
        modules = sorted(name for name in layers if any(_matches(t, [name]) for t in modules))
    config = LoraConfig(
        task_type="CAUSAL_LM",
        r=adapter.r,
        lora_alpha=adapter.alpha,
        lora_dropout=adapter.dropout,
        use_dora=isinstance(adapter, Dora),
        target_modules=modules,
        target_parameters=sorted({_expert_target(name) for name in fused.values()}) or None,
    )
    return config, notices


def _expert_target(name: str) -> str:
    return name if "." in name else f"experts.{name}"


def _fused_name(target: str) -> str:
    parent, dot, name = target.rpartition(".")
    return parent + dot + FUSED_INTO.get(name, name)


def _matches(target: str, names: Iterable[str]) -> bool:
    return any(name == target or name.endswith(f".{target}") for name in names)


def _last(name: str) -> str:
    return name.rpartition(".")[2]
