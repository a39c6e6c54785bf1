"""The example experiment, and a tiny one. `changes` are dotted fields."""

import json

from xtrain_dagster.recipe.overrides import with_value
from xtrain_dagster.stages.scaling.config import Experiment

EXAMPLE = {
    "architecture_config": {
        "hidden_size": 448,
        "num_attention_heads": 7,
        "num_key_value_heads": 7,
        "head_dim": 64,
        "intermediate_size": 1280,
        "num_hidden_layers": 9,
        "vocab_size": 32000,
        "rms_norm_eps": 1e-6,
        "rope_theta": 1000000,
        "attention_bias": False,
        "tie_word_embeddings": False,
        "dtype": "bfloat16",
    },
    "optimizer_config": {},
    "train_batch_size": 128,
    "val_batch_size": 32,
    "total_train_tokens": 1048576,
    "max_runtime_seconds": 30,
}
TINY = {
    "model.hidden_size": 8,
    "model.num_attention_heads": 1,
    "model.num_key_value_heads": 1,
    "model.head_dim": 8,
    "model.intermediate_size": 16,
    "model.num_hidden_layers": 1,
    "model.vocab_size": 270,
    "model.dtype": "float32",
    "optimizer_config": {"lr_scheduler": {"peak_value": 0.02}, "weight_decay": 0.1},
    "train_batch_size": 2,
    "total_train_tokens": 8192,
    "n_evals": 1,
    "max_runtime_seconds": 600,
}


def example(changes=None):
    content = EXAMPLE
    for name, value in (changes or {}).items():
        path = name.replace("model.", "architecture_config.").split(".")
        content = with_value(content, path, value, name)
    return content


def tiny(changes=None):
    return Experiment.model_validate(example(TINY | (changes or {})))


def saved(folder, content, name="config.json"):
    content = content.model_dump() if isinstance(content, Experiment) else content
    (folder / name).write_text(json.dumps(content, indent=2))
    return folder / name
