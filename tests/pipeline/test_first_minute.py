"""What can be known up front about any stage stops the run before `source_rows` reads."""

import json
import shutil
from dataclasses import dataclass, field

import pytest

from tests.bench import CPU
from tests.inference import made_up_vllm
from tests.runtime.machines import write
from tests.stages.asking.test_memory import GIB, LLAMA_70B
from xtrain_dagster.base.device import Device
from xtrain_dagster.base.errors import UsageError
from xtrain_dagster.models.checks import check_template
from xtrain_dagster.pipeline.graph import STAGES

H100 = Device(kind="cuda", name="H100", arch="sm_90", memory_bytes=80 * GIB)
MI300X = Device(kind="rocm", name="MI300X", arch="gfx942", memory_bytes=192 * GIB)
LAPTOP = CPU.model_copy(update={"memory_bytes": 16 * GIB})
NOWHERE = "http://127.0.0.1:9"
SCORED = {"data.eval_split": 0.2}
WRITTEN = {"data.generate": "answers"}
JUDGED = {"eval.suites": [{"name": "a", "path": "data/rows.jsonl", "metric": "judge"}]}
ON_A_CARD = {"hardware.gpus": 1, "train.backend": "trl_local", "train.precision": "bfloat16"}
QLORA_70B = ON_A_CARD | SCORED | {"model.name": "70b", "train.method": {"kind": "qlora"}}
MODELS = {
    "70b": LLAMA_70B,
    "unknown": {"model_type": "no_such"},
    "own-code": {"model_type": "no_such", "auto_map": {"AutoModel": "own.Model"}},
}


@dataclass
class Fault:
    stage: str
    message: str
    changes: dict
    device: Device = CPU
    variables: dict = field(default_factory=dict)


FAULTS = [
    Fault("written_rows", "teacher.model: Running 70b", WRITTEN | {"teacher": "70b"}, LAPTOP),
    Fault("written_rows", "teacher.model: .* no weights", WRITTEN | {"teacher": "hollow"}),
    Fault("written_rows", "teacher.model: .* no_such", WRITTEN | {"teacher": "unknown"}),
    Fault("source_rows", "absent", {"data.path": "absent"}),
    Fault("eval_items", "has no file", {"eval.suites": [{"name": "a", "path": "absent"}]}),
    Fault("dataset_shards", "trust_remote_code", {"data.dedupe.semdedup": {"model": "own-code"}}),
    Fault("dataset_shards", "holds no weights", {"data.dedupe.semdedup": {"model": "hollow"}}),
    Fault("token_shards", "chat_template: line 1", {"model.chat_template": "{% for %}"}),
    Fault("token_shards", "a no_such model", {"model.name": "unknown"}),
    Fault("answering", "answer_schema", {"data.answer_schema": "absent.json"}),
    Fault("data_check", "Scoring 70b in float32", SCORED | {"model.name": "70b"}, LAPTOP),
    Fault("teacher_answers", "teacher.model: .* no weights", WRITTEN | {"teacher": "hollow"}),
    Fault("judge_test", "eval.judge.model: Running 70b", JUDGED | {"eval.judge": "70b"}, LAPTOP),
    Fault("autotune_plan", "Training needs", {"model.name": "70b", "autotune": {}}, LAPTOP),
    Fault("checkpoint", "Training needs", {"model.name": "70b"}, LAPTOP),
    Fault("checkpoint", "axolotl is not installed", {"train.backend": "axolotl"}),
    Fault("baseline_report", "Scoring 70b", SCORED | {"eval.regression.baseline": "70b"}, LAPTOP),
    Fault("baseline_report", "no weights", SCORED | {"eval.regression.baseline": "hollow"}),
    Fault("eval_report", r"Scoring 70b in bfloat16 .* H100 has 68\.0 GiB", QLORA_70B, H100),
    Fault("eval_report", "host's memory", QLORA_70B, MI300X, {"XTRAIN_K8S_MEMORY_GIB": "128"}),
    Fault(
        "quantized_weights",
        r"C\+\+ compiler",
        {"quantize": {"scheme": "quark_mxfp4"}},
        variables={"CXX": "absent"},
    ),
    Fault(
        "quantized_weights",
        "needs llama.cpp",
        {"quantize": {"scheme": "gguf_q8_0"}},
        variables={"XTRAIN_BACKEND_LLAMA_CPP": "absent"},
    ),
    Fault("merged_weights", "holds no config.json", {"model.name": "data"}),
    Fault("serving_bundle", "reads at most", {"serve.max_model_len": 100_000}),
    Fault("receipt", "key file", {}, variables={"XTRAIN_SIGNING_KEY": "absent"}),
    Fault("published_listing", "Nothing would judge", {"publish.mindx.api_url": NOWHERE}),
]


@pytest.fixture
def refuses(bench, monkeypatch):
    for name, config in MODELS.items():
        write(bench.folder / name / "config.json", json.dumps(config))
        write(bench.folder / name / "model.safetensors", "")
        write(bench.folder / name / "chat_template.jinja", "{{ messages }}")
    write(bench.folder / "hollow/config.json", (bench.model / "config.json").read_text())

    def refuses(stage, message, changes, **options):
        with pytest.raises(UsageError, match=message):
            STAGES[stage].pin(bench.invocation(changes, **options))
        # An earlier stage may object first.
        with pytest.raises(UsageError):
            bench.build(STAGES.last.name, changes, **options)
        assert not (bench.folder / "home/store/source_rows").exists()

    return refuses


def test_every_stage_has_a_case():
    assert {fault.stage for fault in FAULTS} == {stage.name for stage in STAGES}


@pytest.mark.parametrize("fault", FAULTS, ids=lambda fault: fault.stage)
def test_a_stages_fault_is_found_before_any_data_is_read(refuses, monkeypatch, fault):
    for name, value in fault.variables.items():
        monkeypatch.setenv(name, value)
    sends = STAGES[fault.stage].releases
    refuses(fault.stage, fault.message, fault.changes, device=fault.device, send=sends)


def test_so_is_a_vllm_for_another_vendor(refuses, bench, monkeypatch):
    made_up_vllm.install(bench.folder / "vllm", monkeypatch, hip=None)
    refuses("eval_report", "built for CUDA", ON_A_CARD | SCORED, device=MI300X)


def test_so_is_a_live_release_of_a_model_that_is_too_large(refuses, released):
    config = released.folder / "home/releases/tiny/live/model/config.json"
    config.unlink()
    config.write_text(json.dumps(LLAMA_70B))
    shutil.rmtree(released.folder / "home/store/source_rows")
    refuses("eval_report", "Scoring release 1 in float32", {}, device=LAPTOP)


@pytest.mark.usefixtures("refuses")
def test_a_large_model_passes_with_more_cards_or_with_nothing_to_score(bench, monkeypatch):
    monkeypatch.setenv("XTRAIN_K8S_MEMORY_GIB", "128")
    eight = H100.model_copy(update={"count": 8})
    pin = STAGES["eval_report"].pin
    assert pin(bench.invocation(QLORA_70B, device=eight)).dtype == "bfloat16"
    assert pin(bench.invocation({"model.name": "70b"}, device=LAPTOP)).dtype == "float32"


def test_a_template_may_use_what_transformers_adds_to_jinja():
    loop = "{% for m in messages %}{%- generation %}a{% endgeneration -%}{% break %}{% endfor %}"
    check_template(loop)
    with pytest.raises(UsageError, match="chat_template: line 1"):
        check_template(loop.replace("{% endgeneration -%}", ""))
