"""Whether a model trains on the fast path or on the plain one."""

from xtrain_dagster.recipe.schema import Recipe
from xtrain_dagster.stages.train.fast.attention import NotServedError
from xtrain_dagster.stages.train.fast.forward import FastPath
from xtrain_dagster.stages.train.forward import ModelPath, PlainPath
from xtrain_dagster.stages.train.learner import Learner

SERVED_LAYERS = {"full_attention", "sliding_attention", "linear_attention"}


def choose_path(learner: Learner, recipe: Recipe) -> ModelPath:
    """The fast path or, with a notice on the learner, the plain one."""
    tuning, path = learner.tuning, FastPath(learner)
    basic = tuning.model_copy(update={"kernels": "eager", "attention_backend": None})
    try:
        _require_served(learner, recipe)
        try:
            path.tune(tuning)
        except NotServedError as reason:
            if tuning == basic:
                raise
            path.tune(basic)
            learner.notices.append(
                f"Training used eager kernels and sdpa, and not {tuning.kernels} kernels and "
                f"{tuning.attention_backend or 'sdpa'} attention, because with those {reason}."
            )
    except NotServedError as reason:
        learner.notices.append(f"This model trains on the plain, padded path, because {reason}.")
        learner.tuning = basic.model_copy(update={"tuned_gemms": False})
        return PlainPath(learner)
    return path


def _require_served(learner: Learner, recipe: Recipe) -> None:
    """Refuse what a few short rows would not reveal."""
    config = learner.base.config.get_text_config()
    if strange := set(getattr(config, "layer_types", None) or ()) - SERVED_LAYERS:
        raise NotServedError(f"it has layers of type {', '.join(sorted(strange))}")
    if getattr(config, "final_logit_softcapping", None):
        raise NotServedError("it caps its logits")
    if recipe.model.attn_implementation == "eager":
        raise NotServedError("the recipe sets model.attn_implementation: eager")
    if learner.router_balance:
        raise NotServedError("its router is trained, with a balancing loss over padded batches")
    rope = getattr(config, "rope_parameters", None) or {}
    if rope.get("rope_type") in ("dynamic", "longrope"):
        original = rope.get("original_max_position_embeddings", config.max_position_embeddings)
        if recipe.data.seq_len > original:
            raise NotServedError("its position encoding depends on the longest row in a batch")
