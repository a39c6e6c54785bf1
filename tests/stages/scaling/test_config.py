import json
import re

import pytest
import yaml
from pydantic import ValidationError

from tests.product import xtrain_json
from tests.stages.scaling.configs import EXAMPLE, example, saved
from xtrain_dagster.base.errors import UsageError
from xtrain_dagster.stages.scaling.catalog import load_experiment
from xtrain_dagster.stages.scaling.config import AdamW, Experiment, RateSchedule, Sgd
from xtrain_dagster.stages.scaling.identity import canonical, unique_id

ID = "94d036a865b199dc6d5d"
SCHEDULE = "optimizer_config.lr_scheduler"
SIZES = [name for name, value in EXAMPLE["architecture_config"].items() if type(value) is int]
BROKEN = [
    *(({f"model.{name}": 0}, f"{name} should be greater than 0") for name in SIZES),
    ({"model.hidden_size": 512}, "num_attention_heads × head_dim, 448"),
    ({"model.num_key_value_heads": 1}, "no grouped-query attention"),
    ({"model.num_key_value_heads": 3}, "should equal num_attention_heads"),
    ({"model.head_dim": 63, "model.hidden_size": 441}, "head_dim: should be even"),
    ({"model.intermediate_size": 447}, "at least hidden_size"),
    ({"model.rms_norm_eps": 0}, "rms_norm_eps should be greater than 0"),
    ({"model.rope_theta": 10000.5}, "rope_theta should be a valid integer"),
    ({"model.attention_bias": "perhaps"}, "attention_bias should be a valid boolean"),
    ({"model.tie_word_embeddings": 2}, "tie_word_embeddings should be a valid boolean"),
    ({"model.dtype": "float16"}, "'float32' or 'bfloat16'"),
    ({"model.dropout": 0.1}, "unknown key architecture_config.dropout"),
    ({"train_batch_size": 0}, "train_batch_size should be greater than 0"),
    ({"train_batch_size": True}, "should be a number, not true"),
    ({"val_batch_size": 0}, "val_batch_size should be greater than 0"),
    ({"val_batch_size": 48}, "a power of two up to 512"),
    ({"val_batch_size": 1024}, "a power of two up to 512"),
    ({"total_train_tokens": 0}, "total_train_tokens should be greater than 0"),
    ({"total_train_tokens": 2**39}, "less than or equal to 500000000000"),
    ({"total_train_tokens": 1048576 + 512}, "65,536. Try total_train_tokens: 1048576"),
    ({"n_evals": 0}, "n_evals should be greater than 0"),
    ({"n_evals": 5}, "should divide the 16 optimizer steps"),
    ({"max_runtime_seconds": 0.99}, "greater than or equal to 1"),
    ({"max_runtime_seconds": float("inf")}, "finite"),
    ({"model_seed": -1}, "model_seed should be greater than or equal to 0"),
    ({"seq_len": 512}, "unknown key seq_len"),
    ({"n_val_tokens": 2**18}, "unknown key n_val_tokens"),
    ({f"{SCHEDULE}.peak_value": 0}, "peak_value should be greater than 0"),
    ({f"{SCHEDULE}.peak_value": float("nan")}, "peak_value should be a finite number"),
    ({f"{SCHEDULE}.init_value": -0.1}, "init_value should be greater than or equal to 0"),
    ({f"{SCHEDULE}.warmup_frac": 1}, "warmup_frac should be less than 1"),
    ({f"{SCHEDULE}.warmup_frac": -0.1}, "warmup_frac should be greater than or equal to 0"),
    ({f"{SCHEDULE}.final_lr_frac": 1.1}, "final_lr_frac should be less than or equal to 1"),
    ({f"{SCHEDULE}.final_lr_frac": -0.1}, "final_lr_frac should be greater than or equal to 0"),
    ({f"{SCHEDULE}.peak": 0.1}, f"unknown key {SCHEDULE}.peak"),
    ({"optimizer_config.grad_clip_norm": 0}, "grad_clip_norm should be greater than 0"),
    ({f"{SCHEDULE}": {}, "optimizer_config.grad_clip_norm": 0}, "should be greater than 0"),
    ({"optimizer_config.weight_decay": -1}, "weight_decay should be greater than or equal to 0"),
    ({"optimizer_config.beta1": 1}, "beta1 should be less than 1"),
    ({"optimizer_config.beta1": -0.1}, "beta1 should be greater than or equal to 0"),
    ({"optimizer_config.beta2": 1}, "beta2 should be less than 1"),
    ({"optimizer_config.beta2": -0.1}, "beta2 should be greater than or equal to 0"),
    ({"optimizer_config.eps": 0}, "eps should be greater than 0"),
    ({"optimizer_config.eps_root": -1}, "eps_root should be greater than or equal to 0"),
    ({"optimizer_config.type": "adamw"}, "unknown key optimizer_config.type"),
    ({"optimizer_config": "adamw"}, "optimizer_config should be a section"),
]


def test_check_gives_the_examples_id_size_and_derived_values(tmp_path, capsys):
    code, facts = xtrain_json(capsys, "scaling", "check", saved(tmp_path, EXAMPLE))
    assert (code, facts["unique_id"], facts["parameters"]) == (0, ID, 51_389_888)
    assert facts["non_embedding_parameters"] == 22_717_888
    assert (facts["tokens_per_optimizer_step"], facts["total_optimizer_steps"]) == (65_536, 16)
    assert (facts["eval_every_tokens"], facts["optimizer_steps_per_eval"]) == (65_536, 1)
    assert facts["warnings"] == []
    assert Experiment.model_validate(facts["config"]).unique_id == ID


def test_the_id_hashes_the_published_bytes():
    assert unique_id({"b": (1, 2.0, None), "a": "x"}) == "e0f9e16aa76f234c9171"
    assert len(canonical(Experiment.model_validate(EXAMPLE))) == 936
    assert canonical({1: "é"}) == b'{"1":"\\u00e9"}'
    assert b'"cs336_scaling.training.optimizer.SGDConfig"' in canonical(Sgd(lr_scheduler={}))
    with pytest.raises(TypeError):
        unique_id({"a": {1}})


@pytest.mark.parametrize("change", [{"model_seed": 1}, {"max_runtime_seconds": 31}])
def test_the_seed_or_the_time_limit_alone_makes_a_new_id(change):
    assert Experiment.model_validate(example(change)).unique_id != ID


@pytest.mark.parametrize(("changes", "complaint"), BROKEN, ids=[str(c) for c, _ in BROKEN])
def test_each_rule_refuses_what_breaks_it(tmp_path, changes, complaint):
    with pytest.raises(UsageError, match=re.escape(complaint)):
        load_experiment(saved(tmp_path, example(changes)))


@pytest.mark.parametrize("name", [*EXAMPLE, *EXAMPLE["architecture_config"]])
def test_a_field_without_a_default_is_required(tmp_path, name):
    content = json.loads(json.dumps(EXAMPLE))
    (content if name in content else content["architecture_config"]).pop(name)
    with pytest.raises(UsageError, match=f"{name} is required"):
        load_experiment(saved(tmp_path, content))


def test_values_on_the_bounds_are_taken_and_a_config_cannot_change():
    schedule = {"warmup_frac": 0, "final_lr_frac": 1}
    optimizer = {"lr_scheduler": schedule, "beta1": 0, "eps_root": 0, "grad_clip_norm": None}
    edges = {"optimizer_config": optimizer, "val_batch_size": 512, "model.intermediate_size": 448}
    config = Experiment.model_validate(example(edges | {"max_runtime_seconds": 1e9}))
    assert config.optimizer_config.grad_clip_norm is None
    with pytest.raises(ValidationError, match="frozen"):
        config.optimizer_config.lr_scheduler.peak_value = 1


def test_an_error_names_the_line(tmp_path):
    with pytest.raises(UsageError, match=r"config\.json:6: architecture_config\.head_dim"):
        load_experiment(saved(tmp_path, example({"model.head_dim": 63})))


@pytest.mark.parametrize(
    ("optimizer", "kind"),
    [
        ({}, AdamW),
        ({"grad_clip_norm": 1}, AdamW),
        ({"lr_scheduler": {"peak_value": 0.1}, "beta1": 0.9}, AdamW),
        ({"lr_scheduler": {"peak_value": 0.1}}, Sgd),
        ({"lr_scheduler": {}, "grad_clip_norm": None}, Sgd),
    ],
)
def test_an_optimizer_that_is_sgd_by_omission_gets_a_warning(tmp_path, optimizer, kind):
    config, warnings = load_experiment(saved(tmp_path, example({"optimizer_config": optimizer})))
    assert type(config.optimizer_config) is kind
    assert ["read as SGD" in text for text in warnings] == [True] * (kind is Sgd)
    assert Experiment.model_validate_json(config.model_dump_json()) == config


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_the_id_is_the_same_however_the_file_is_saved(tmp_path, encoding):
    as_yaml = yaml.safe_dump(EXAMPLE).replace("1.0e-06", "1e-6").replace("1000000", "1e6")
    for text in (as_yaml, json.dumps(EXAMPLE, indent="\t"), json.dumps(EXAMPLE, separators=",:")):
        (tmp_path / "config").write_text(text, encoding, newline="\r\n")
        assert load_experiment(tmp_path / "config")[0].unique_id == ID


def test_the_schedule_has_the_published_values():
    rates = [RateSchedule().rate(step, 100) for step in (0, 1, 5, 50, 99)]
    assert rates == pytest.approx([0, 6e-5, 3e-4, 1.7615e-4, 3.0074e-5], rel=5e-5)
    assert RateSchedule(init_value=1e-4).rate(1, 100) == pytest.approx(1.4e-4)
    assert RateSchedule().rate(0, 19) == pytest.approx(3e-4)  # Too short for one step of warm-up.
