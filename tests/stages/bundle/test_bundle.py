import json
import os
import subprocess

import pytest
import yaml

from tests.product import run_here
from xtrain_dagster.base.errors import UsageError
from xtrain_dagster.inference.answering import Answering
from xtrain_dagster.inference.command import SERVERS, Bundle, server_command
from xtrain_dagster.programs.table import PROGRAMS
from xtrain_dagster.recipe.release import Serve
from xtrain_dagster.stages.bundle.kubernetes import manifest
from xtrain_dagster.stages.bundle.parsers import with_parsers
from xtrain_dagster.stages.bundle.stages import SERVING_BUNDLE

MXFP4_ON_SGLANG = {
    "quantize.enabled": True,
    "quantize.scheme": "quark_mxfp4",
    "serve.backend": "sglang",
}


def bundle(**serve):
    return Bundle(
        serve=Serve(**serve),
        served_name="support",
        quantized=True,
        trust_remote_code=False,
        chat_template_kwargs={},
    )


def test_each_server_gets_its_own_spelling():
    def command(**serve):
        return " ".join(server_command(bundle(**serve), "model", "127.0.0.1", 8000))

    assert command(tensor_parallel=2, reasoning_parser="qwen3", tool_call_parser="hermes") == (
        "vllm serve model --max-model-len 8192 --tensor-parallel-size 2 --reasoning-parser qwen3 "
        "--enable-auto-tool-choice --served-model-name=support --host 127.0.0.1 --port 8000 "
        "--tool-call-parser hermes --quantization quark"
    )
    assert command(backend="sglang", reasoning_parser="deepseek_r1", tool_call_parser="none") == (
        "python -m sglang.launch_server --model-path model --context-length 8192 --tp-size 1 "
        "--reasoning-parser deepseek-r1 --served-model-name=support --host 127.0.0.1 --port 8000 "
        "--quantization quark"
    )


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"serve.tensor_parallel": 3}, r"3 cards cannot share the 4 attention heads.*\[1, 2, 4\]"),
        ({"serve.max_model_len": 9000}, "reads at most 8192 tokens"),
        ({"serve.backend": "sglang", "serve.tool_call_parser": "olmo3"}, "sglang has no olmo3"),
        ({"serve.slots": 2}, "vllm-rocm sizes its own batches"),
        (MXFP4_ON_SGLANG, "SGLang runs quark_mxfp4 only on gfx950"),
    ],
)
def test_a_bundle_that_cannot_work_is_refused_up_front(bench, changes, message):
    with pytest.raises(UsageError, match=message):
        SERVING_BUNDLE.pin(bench.invocation(changes))


@pytest.mark.parametrize(
    "change", [{"hardware.gfx_arch": "gfx950"}, {"serve.backend": "vllm-rocm"}]
)
def test_mxfp4_is_served_natively_or_by_vllms_emulation(bench, change):
    assert SERVING_BUNDLE.pin(bench.invocation(MXFP4_ON_SGLANG | change)).max_model_len


@pytest.mark.parametrize("backend", SERVERS)
def test_the_image_has_the_version_that_is_installed(backend):
    deployment, *_ = yaml.safe_load_all(manifest(bundle(backend=backend), "a", "gfx942"))
    tag = deployment["spec"]["template"]["spec"]["containers"][0]["image"].partition(":v")[2]
    program = SERVERS[backend].program
    assert f"{program}=={tag.removesuffix('-rocm10-mi30x')}" in PROGRAMS[program].packages


def test_weights_that_were_scored_in_float32_are_served_in_it(released):
    folder = run_here("tiny").stages["serving_bundle"].path
    assert "--dtype float32" in (folder / "serve.sh").read_text()
    assert "- --dtype\n        - float32" in (folder / "kubernetes.yaml").read_text()


@pytest.mark.parametrize("backend", SERVERS)
def test_the_deployment_asks_for_the_callers_key_and_gets_no_other_secret(backend):
    deployment, _, *others = yaml.safe_load_all(manifest(bundle(backend=backend), "a", "gfx942"))
    (container,) = deployment["spec"]["template"]["spec"]["containers"]
    source = {"secretKeyRef": {"name": "xtrain-api", "key": "XTRAIN_API_KEY"}}
    secrets = [each for each in container["env"] if "valueFrom" in each]
    assert secrets == [{"name": "XTRAIN_ENGINE_KEY", "valueFrom": source}]
    if backend == "sglang":
        assert "--api-key $(XTRAIN_ENGINE_KEY)" in " ".join(container["command"])
    else:
        assert container["command"][-2:] == ["--middleware", "xtrain_key.RequireKey"]
        assert "class RequireKey" in others[0]["data"]["xtrain_key.py"]


def test_a_name_stays_text_in_the_script_and_the_manifest(released, tmp_path):
    name = "it's $(touch ran); `touch ran`"
    outcome = run_here("tiny", overrides={"meta.run_name": json.dumps(name)})
    release = outcome.stages["published_listing"].path
    server = tmp_path / "bin" / "vllm"
    server.parent.mkdir()
    server.write_text('#!/bin/sh\ntest -f "$2/config.json" && printf "%s\\n" "$@"\n')
    server.chmod(0o755)
    environment = {"PATH": f"{server.parent}:{os.environ['PATH']}"}
    words = subprocess.check_output([release / "bundle" / "serve.sh"], env=environment, text=True)
    assert f"--served-model-name={name}" in words.splitlines()
    assert not (release / "ran").exists()

    deployment, *_ = yaml.safe_load_all((release / "bundle" / "kubernetes.yaml").read_text())
    (container,) = deployment["spec"]["template"]["spec"]["containers"]
    assert f"--served-model-name={name.replace('$', '$$')}" in container["command"]
    assert container["resources"]["limits"] == {"amd.com/gpu": 1}


def test_a_parser_that_llama_cpp_makes_for_itself_is_noted(tmp_path):
    _, notices = with_parsers(Serve(backend="llama.cpp", tool_call_parser="mistral"), tmp_path)

    assert [each.partition(",")[0] for each in notices] == [
        "serve.tool_call_parser: llama.cpp has no mistral parser"
    ]


@pytest.mark.parametrize(
    ("backend", "flag"),
    [("vllm-rocm", "--structured-outputs-config"), ("sglang", "--grammar-backend")],
)
def test_a_schema_is_held_to_by_the_library_that_the_gate_used(backend, flag):
    plain = bundle(backend=backend)
    held = plain.model_copy(update={"answering": Answering(answer_schema={"type": "object"})})

    command = server_command(held, "model", "127.0.0.1", 8000)

    assert "guidance" in command[command.index(flag) + 1]
    assert flag not in server_command(plain, "model", "127.0.0.1", 8000)
