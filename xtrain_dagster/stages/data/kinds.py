"""Which kind of data each training method takes."""

from xtrain_dagster.recipe.schema import Recipe
from xtrain_dagster.stages.data.row import Kind

METHODS: dict[Kind, tuple[str, ...]] = {
    "conversation": ("lora", "qlora", "dora", "full"),
    "preference": ("dpo", "orpo"),
    "feedback": ("kto",),
    "prompt": ("grpo", "gspo"),
    "text": ("cpt",),
}
USUAL_COLUMNS: dict[Kind, str] = {
    "conversation": "input and output, or messages",
    "preference": "prompt, chosen and rejected",
    "feedback": "prompt, output and label",
    "prompt": "prompt and answer",
    "text": "text",
}


def kind_for(recipe: Recipe) -> Kind:
    return next(kind for kind, methods in METHODS.items() if recipe.train.method.kind in methods)
