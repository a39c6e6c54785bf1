"""Moving between releases, on a stand-in for vLLM that can be slow or fail on demand."""

import os
import signal

import httpx2
import openai
import psutil
import pytest

from tests import vllm_stand_in
from tests.apps.serving.serving import WITH_A_CARD, serving
from tests.daemon import listening_ports
from tests.product import built, run_here
from tests.waiting import has_ended, wait_for

HELLO = {"model": "tiny", "messages": [{"role": "user", "content": "hello"}]}


@pytest.fixture
def vllm(tmp_path, monkeypatch):
    return vllm_stand_in.install(tmp_path / "bin", monkeypatch)


@pytest.fixture
def served(released, vllm, tmp_path):
    with serving(tmp_path / "log", "--follow", program=WITH_A_CARD) as served:
        yield served


def answering(served):
    reply = served.client.chat.completions.with_raw_response.create(**HELLO)
    return int(reply.headers["X-Xtrain-Release"])


def publish_another():
    built(run_here("tiny", overrides={"serve.max_model_len": 1024}))


def test_an_answer_under_way_is_finished_by_the_release_that_began_it(served, vllm):
    served.says("Starting release 1 on vllm-rocm.")
    (old,) = vllm_stand_in.starts(vllm)
    stream = iter(served.client.chat.completions.create(**HELLO, stream=True))
    assert next(stream).choices[0].delta.content == "begun"
    publish_another()
    served.says("Moved from release 1 to release 2.")
    assert answering(served) == 2
    assert not has_ended(old)
    (vllm / "go on").touch()
    assert [part.choices[0].delta.content for part in stream] == ["ended"]
    wait_for(lambda: has_ended(old))
    (new,) = (words for pid, words in vllm_stand_in.starts(vllm).items() if pid != old)
    assert "--max-model-len 1024" in " ".join(new)


def test_a_release_that_does_not_start_takes_nothing_down(served, vllm):
    (vllm / "crash").touch()
    publish_another()
    served.says("Staying on release 1. The server for release 2 did not start (exit code 1): HIP")
    assert answering(served) == 1


def test_the_key_guards_the_public_port_and_never_reaches_the_server(
    released, vllm, tmp_path, monkeypatch
):
    monkeypatch.setenv("XTRAIN_API_KEY", "marked-key")
    monkeypatch.setenv("XTRAIN_API_TOKEN", "marked-token")
    with serving(tmp_path / "log", program=WITH_A_CARD) as served:
        assert served.client.with_options(api_key="marked-key").chat.completions.create(**HELLO)
        with pytest.raises(openai.AuthenticationError, match="XTRAIN_API_KEY"):
            served.client.with_options(api_key="marked-token").chat.completions.create(**HELLO)
        ((pid, words),) = vllm_stand_in.starts(vllm).items()
        assert "marked-" not in f"{psutil.Process(pid).environ()} {words} {served.log.read_text()}"
        (port,) = listening_ports(pid)
        url = f"http://127.0.0.1:{port}/v1/chat/completions"
        assert httpx2.post(url, json=HELLO, trust_env=False).status_code == 401


def test_a_server_that_dies_ends_the_command_with_an_error(served, vllm):
    os.kill(*vllm_stand_in.starts(vllm), signal.SIGKILL)
    assert served.process.wait(30) == 1
    served.says("The model's server stopped by itself")


def test_a_killed_command_leaves_no_server_on_the_cards(served, vllm):
    served.process.kill()
    assert wait_for(lambda: has_ended(*vllm_stand_in.starts(vllm)), 10)


def test_bad_requests_are_refused_and_the_next_is_answered(served):
    with pytest.raises(openai.BadRequestError, match="must be a JSON object"):
        served.client.post("/chat/completions", body=[1], cast_to=object)
    with pytest.raises(openai.NotFoundError):
        served.client.post("/load_lora_adapter", body={}, cast_to=object)
    assert answering(served) == 1
