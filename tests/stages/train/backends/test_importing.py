import json
from pathlib import Path

import pytest
import yaml
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from tests.product import built, run_here, xtrain_json
from tests.tiny import topic_rows, write_jsonl
from xtrain_dagster.base.errors import UsageError
from xtrain_dagster.recipe.fields import flatten
from xtrain_dagster.recipe.schema import Recipe
from xtrain_dagster.stages.train.backends.importing import import_config

AXOLOTL = """\
base_model: Qwen/Qwen3-8B
load_in_4bit: true
adapter: qlora
lora_r: 32
lora_alpha: 16
lora_dropout: 0.05
lora_target_linear: true
lora_model_dir:
datasets:
  - path: data/rows.jsonl
    type: chat_template
    field_messages: dialogue
    roles_to_train: [assistant]
  - path: someone/general-chat
    name: english
    type: alpaca
val_set_size: 0.01
sequence_len: 2048
sample_packing: true
micro_batch_size: 2
gradient_accumulation_steps: 4
num_epochs: 2
learning_rate: 2e-4
optimizer: muon
warmup_steps: 10
bf16: auto
tf32: false
flash_attention: true
neftune_noise_alpha: 5
wandb_project: mine
"""
LLAMA_FACTORY = """\
model_name_or_path: Qwen/Qwen3-8B
stage: dpo
do_train: true
finetuning_type: lora
lora_rank: 4
lora_target: q_proj, v_proj
pref_beta: 0.2
dataset: pairs
template: qwen3
num_train_epochs: 1.5
learning_rate: 5.0e-6
lr_scheduler_type: cosine
bf16: true
"""
CATALOG = {
    "pairs": {
        "file_name": "rows.jsonl",
        "columns": {"messages": "turns", "chosen": "good", "images": "pictures"},
    },
    "topics": {"file_name": "rows.jsonl", "columns": {"prompt": "words", "response": "topic"}},
}


@pytest.fixture(autouse=True)
def _data():
    rows = [{"words": row["prompt"], "topic": row["completion"]} for row in topic_rows(16)]
    write_jsonl(Path("data/rows.jsonl"), rows)
    Path("data/dataset_info.json").write_text(json.dumps(CATALOG))


def imported(text, encoding="utf-8", **changes):
    text = yaml.safe_dump(yaml.safe_load(text) | changes) if changes else text
    Path("config.yml").write_bytes(text.encode(encoding))
    result = import_config(Path("config.yml"))
    lost = [line.partition(":")[0] for line in result.left_out]
    return flatten(Recipe.model_validate(result.recipe)), lost


def holds(fields, expected):
    assert {name: fields[name] for name in expected} == expected


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_an_axolotl_configuration(encoding):
    fields, lost = imported(AXOLOTL.replace("\n", "\r\n"), encoding)
    holds(fields, {"model.name": "Qwen/Qwen3-8B", "train.backend": "axolotl", "data.seq_len": 2048})
    holds(fields, {"train.method.kind": "qlora", "train.method.r": 32, "train.method.alpha": 16})
    holds(fields, {"train.method.target_modules": ["all-linear"], "train.optimizer.lr": 0.0002})
    holds(fields, {"data.path": str(Path.cwd() / "data/rows.jsonl"), "data.eval_split": 0.05})
    holds(fields, {"data.columns": {"messages": "dialogue"}, "train.schedule.warmup_steps": 10})
    holds(fields["data.mix"][0], {"hf_id": "someone/general-chat", "hf_config": "english"})
    assert sorted(lost) == [
        *("datasets", "datasets.roles_to_train", "datasets.type", "neftune_noise_alpha"),
        *("optimizer", "val_set_size", "wandb_project"),
    ]


def test_what_a_configuration_leaves_unsaid_takes_its_programs_default():
    fields, lost = imported("base_model: a/b\ndatasets: [{path: c/d}]\nlearning_rate: 0.1")
    holds(fields, {"train.method.kind": "full", "train.schedule.epochs": 1, "data.packing": False})
    holds(fields, {"train.optimizer.betas": [0.9, 0.999], "train.optimizer.weight_decay": 0})
    assert (fields["train.batch.per_device"], lost) == (1, [])


def test_a_llama_factory_configuration():
    fields, lost = imported(LLAMA_FACTORY)
    holds(
        fields, {"train.method.kind": "dpo", "train.method.beta": 0.2, "train.schedule.epochs": 2}
    )
    holds(fields, {"train.method.adapter.r": 4, "train.method.adapter.alpha": 8})
    holds(fields, {"train.method.adapter.target_modules": ["q_proj", "v_proj"]})
    holds(fields, {"data.columns": {"messages": "turns", "chosen": "good"}, "data.seq_len": 2048})
    assert sorted(lost) == ["dataset pairs, columns.images", "num_train_epochs", "template"]


def test_axolotls_grpo_with_one_ratio_for_each_reply_is_gspo():
    trl = {"importance_sampling_level": "sequence", "reward_funcs": ["my.rules.length"], "top_k": 5}
    fields, lost = imported(AXOLOTL, rl="grpo", trl=trl)
    holds(fields, {"train.method.kind": "gspo", "train.method.adapter.r": 32})
    assert fields["train.method.rewards"][0]["name"] == "my.rules:length"
    assert {"trl.top_k", "load_in_4bit"} <= set(lost)


def test_a_value_that_a_recipe_cannot_hold_is_listed():
    fields, lost = imported(AXOLOTL, lora_r=4096, sequence_len="long", val_set_size="0.1")
    assert fields["data.eval_split"] == 0.1
    assert {"lora_r", "sequence_len"} <= set(lost)
    assert fields["train.method.alpha"] == 16


@pytest.mark.parametrize(
    ("text", "changes", "cause"),
    [
        (AXOLOTL, {"rl": "simpo"}, "rl: xtrain has no simpo"),
        (AXOLOTL, {"datasets": []}, "datasets: each needs a path"),
        (LLAMA_FACTORY, {"stage": "ppo"}, "stage: xtrain has no ppo"),
        (LLAMA_FACTORY, {"finetuning_type": "freeze"}, "no freeze"),
        (LLAMA_FACTORY, {"dataset": "other"}, "does not describe other"),
        (LLAMA_FACTORY, {"dataset_dir": "elsewhere"}, "dataset_info.json was not found"),
        ("meta: {project: p}", {}, "has neither"),
        ("- a list", {}, "keys and values"),
    ],
)
def test_another_method_is_refused_and_never_stood_in_for(text, changes, cause):
    with pytest.raises(UsageError, match=f"config.yml.*{cause}"):
        imported(text, **changes)


ODD = st.sampled_from(
    [None, True, -1, 0.5, 1e400, "", "x", "\0", [], [3], ["a", "b"], {"a": [1]}, [{"path": 5}]]
)
MORE_KEYS = [
    "rl",
    "trl",
    "max_steps",
    "test_datasets",
    "eval_dataset",
    "pref_loss",
    "quantization_bit",
    "dataset_dir",
]


@settings(max_examples=80, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.sampled_from([AXOLOTL, LLAMA_FACTORY]), st.data())
def test_any_odd_value_gives_a_recipe_or_a_clear_error(text, data):
    keys = st.sampled_from([*yaml.safe_load(text), *MORE_KEYS])
    try:
        fields, _ = imported(text, **data.draw(st.dictionaries(keys, ODD, min_size=1, max_size=3)))
    except UsageError as error:
        assert str(error).startswith("config.yml")  # noqa: PT017
    else:
        assert fields["model.name"]


def test_init_writes_a_recipe_that_trains(tiny_model, capsys):
    config = {
        "model_name_or_path": str(tiny_model),
        "dataset": "topics",
        "cutoff_len": 64,
        "plot_loss": True,
    }
    Path("sft.json").write_text(json.dumps(config, indent="\t"))
    code, result = xtrain_json(capsys, "init", "--from", "sft.json")
    assert (code, result["program"], len(result["left_out"])) == (0, "LLaMA-Factory", 1)
    outcome = run_here(result["path"], to="checkpoint", overrides={"autotune.enabled": False})
    assert "checkpoint" in built(outcome)
    assert outcome.stages["checkpoint"].metrics["steps"] == 6
