import subprocess
import sys

import pytest

from tests.bench import CPU
from tests.telemetry.scripts import Clock, events, perform, steps
from xtrain_dagster.base.device import Device
from xtrain_dagster.base.errors import UsageError
from xtrain_dagster.recipe.load import load_recipe
from xtrain_dagster.recipe.telemetry import Telemetry
from xtrain_dagster.telemetry.hardware import peak_tflops
from xtrain_dagster.telemetry.requirements import check_exporters, otlp_address
from xtrain_dagster.telemetry.run import open_telemetry, training_config

FACTS = {
    "dtype": "float32",
    "global_batch_size": 8,
    "micro_batch_size": 4,
    "steps": 30,
    "seq_length": 49.6,
    "flops_per_token": 10**9,
}


@pytest.fixture
def recipe(tmp_path):
    def load(telemetry="{}", train="{}"):
        path = tmp_path / "recipe.yaml"
        path.write_text(
            "meta: {project: shop, run_name: bot}\nmodel: {name: org/tiny}\n"
            f"data: {{source: local, path: rows}}\ntrain: {train}\ntelemetry: {telemetry}\n"
        )
        return load_recipe(path).recipe

    return load


def run_job(recipe, path):
    """The summary, and every setting that the job reported."""
    clock = Clock()
    with open_telemetry(recipe, CPU, path, log=print, clock=clock) as recorder:
        recorder.configure(training_config(recipe, CPU, **FACTS))
        perform(recorder, clock, [("train_start",), *steps(1, 1, end=[100]), ("train_end",)])
    reported = events(path, "one_logger_initialization")[-1]
    return recorder.summary(), reported | events(path, "update_training_telemetry_config")[-1]


def test_batch_size_flops_and_targets_fill_themselves_in(recipe, tmp_path):
    summary, reported = run_job(recipe(), tmp_path / "t")
    expected = {
        "application_name": "shop",
        "global_batch_size": 8,
        "micro_batch_size": 4,
        "seq_length": 50,
        "flops_per_sample": 50 * 10**9,
        "train_iterations_target": 30,
        "train_samples_target": 240,
    }
    assert {name: reported[name] for name in expected} == expected
    assert (summary.tflops_per_device, summary.peak_flops_share) == (0.1, None)
    assert "no float32 peak for test CPU" in summary.peak_flops_share_reason
    assert summary.notices == ()


def test_each_setting_of_the_recipe_is_the_one_reported(recipe, tmp_path):
    written = {
        "application_name": "mine",
        "perf_tag": ["a", "b"],
        "session_tag": "nightly",
        "is_baseline_run": True,
        "summary_data_schema_version": "2.0.0",
        "world_size": 2,
        "global_batch_size": 10,
        "micro_batch_size": 5,
        "seq_length": 64,
        "flops_per_sample": 10**11,
        "train_iterations_target": 7,
        "train_samples_target": 70,
        "log_every_n_train_iterations": 3,
        "peak_tflops": 4.0,
        "is_train_iterations_enabled": False,
        "is_validation_iterations_enabled": False,
        "is_test_iterations_enabled": False,
        "is_save_checkpoint_enabled": False,
    }
    others = {"save_checkpoint_strategy": "async", "custom_metadata": {"team": "ml", "n": 2}}
    summary, reported = run_job(recipe(written | others), tmp_path / "t")
    assert {name: reported[name] for name in written} == written
    assert reported["checkpoint_strategy"] == "async"
    assert reported["custom_metadata"] == ["team:ml", "n:2"]
    assert summary.peak_flops_share == 10 * 10**11 / (2 * 4e12)
    assert "is_test_iterations_enabled did not apply" in summary.notices[0]


def test_tags_tell_a_fresh_start_from_a_resume_and_a_change_of_speed(recipe, tmp_path):
    def tags(path, train="{}"):
        _, reported = run_job(recipe(train=train), tmp_path / path)
        return reported["perf_tag"], reported["session_tag"]

    def same(other):
        return [a == b for a, b in zip(first, other, strict=True)]

    first = tags("one")
    assert same(tags("two", "{optimizer: {lr: 0.5}}")) == [True, False]
    assert same(tags("three", "{method: {kind: full}}")) == [False, False]
    assert same(tags("one")) == [True, True]
    assert same(tags("one", "{gradient_checkpointing: false}")) == [False, True]


@pytest.mark.parametrize(
    ("telemetry", "says"),
    [
        ("{exporters: [tensorbord]}", "telemetry.exporters.0.kind should be one of"),
        ("{exporters: [{kind: wandb, projet: x}]}", "Did you mean project?"),
        ("{exporters: [{kind: otlp, endpoint: 'localhost:4318'}]}", "such as http://"),
        ("{exporters: [{kind: mlflow, tracking_uri: 'https://me:hush@h'}]}", "no user, password"),
        ("{exporters: [{kind: otlp, endpoint: 'https://h?key=hush'}]}", "no user, password"),
        ("{custom_metadata: {owner: {name: x}}}", "owner should be text"),
        ("{log_every_n_train_iterations: 0}", "greater than 0"),
    ],
)
def test_a_bad_section_is_refused_in_the_recipes_own_terms(telemetry, says, recipe):
    with pytest.raises(UsageError) as refusal:
        recipe(telemetry)
    assert says in str(refusal.value)
    assert "hush" not in str(refusal.value)


@pytest.mark.parametrize("kind", ["tensorboard", "mlflow", "wandb"])
def test_an_exporter_whose_extra_is_missing_is_refused_up_front(kind, monkeypatch):
    monkeypatch.setitem(sys.modules, kind, None)
    with pytest.raises(UsageError, match=rf"pip install 'xtrain-dagster\[{kind}\]'"):
        check_exporters(Telemetry(exporters=[kind]))


def test_otlp_goes_only_to_an_address_that_someone_named(monkeypatch):
    section = Telemetry(exporters="otlp")
    with pytest.raises(UsageError, match="OTEL_EXPORTER_OTLP_ENDPOINT"):
        check_exporters(section)
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", "http://127.0.0.1:1/base/")
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_TRACES_ENDPOINT", "http://127.0.0.1:1/own")
    assert otlp_address(section.exporters[0], "metrics") == "http://127.0.0.1:1/base/v1/metrics"
    assert otlp_address(section.exporters[0], "traces") == "http://127.0.0.1:1/own"


def test_wandb_online_needs_a_login(monkeypatch, tmp_path):
    monkeypatch.setattr("xtrain_dagster.telemetry.requirements.require_extra", lambda *_: None)
    section = Telemetry(exporters=[{"kind": "wandb", "mode": "online"}])
    with pytest.raises(UsageError, match="WANDB_API_KEY"):
        check_exporters(section)
    (tmp_path / "netrc").write_text("machine api.wandb.ai login user password made-up\n")
    check_exporters(section)


def test_the_check_up_front_loads_no_heavy_library():
    code = "import sys, xtrain_dagster.telemetry.requirements; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"torch", "numpy", "opentelemetry", "wandb", "mlflow"} & set(loaded)


@pytest.mark.parametrize(
    ("name", "dtype", "peak"),
    [
        ("AMD Instinct MI300X VF", "bfloat16", 1307.4),
        ("AMD Instinct MI300X", "float32", None),
        ("NVIDIA H100 PCIe", "float16", 756),
        ("NVIDIA A100-SXM4-80GB", "bfloat16", 312),
        ("NVIDIA A100-SXM4-80GB MIG 1g.10gb", "bfloat16", None),
        ("NVIDIA RTX A1000", "bfloat16", None),
    ],
)
def test_a_peak_is_known_only_for_a_whole_listed_card_in_16_bits(name, dtype, peak):
    assert peak_tflops(Device(kind="cuda", name=name), dtype) == peak


def test_peak_memory_remembers_what_has_been_freed():
    code = (
        "from xtrain_dagster.telemetry.hardware import peak_resident_bytes as peak\n"
        "before = peak(); block = b'x' * 2**27; del block; print(before, peak())"
    )
    before, after = map(int, subprocess.check_output([sys.executable, "-c", code]).split())
    assert after - before == pytest.approx(2**27, rel=0.05)
