"""The real decoder, behind `xtrain serve`."""

import shutil
import threading

import pytest

from tests.apps.serving.serving import serving
from tests.product import MORE, TEST, built, run_here, xtrain, xtrain_json
from tests.tiny import write_jsonl
from tests.waiting import wait_for
from xtrain_dagster.base.ports import free_port
from xtrain_dagster.cli.main import main

QUESTION = [{"role": "user", "content": TEST[0]["prompt"]}]


def test_a_new_release_and_a_rollback_lose_no_request(released, tmp_path, capsys):
    answers, stop = [], threading.Event()

    def ask_steadily(client, stream):
        while not stop.wait(0.1):
            try:
                raw = client.chat.completions.with_raw_response.create(
                    model="tiny", messages=QUESTION, max_tokens=4, temperature=0, stream=stream
                )
                parts = list(raw.parse()) if stream else [raw.parse()]
                choices = [choice for part in parts for choice in part.choices]
                text = "".join((c.delta if stream else c.message).content or "" for c in choices)
                answers.append((raw.headers["X-Xtrain-Release"], parts[0].model, text))
            except Exception as error:
                answers.append((None, None, error))

    with serving(tmp_path / "log", "--follow") as served:
        served.says("on xtrain's decoder, not vllm-rocm")
        client = served.client
        assert [model.id for model in client.models.list()] == ["tiny"]
        reply = client.responses.create(model="tiny", input=TEST[0]["prompt"], top_logprobs=1)
        (part,) = reply.output[0].content
        assert part.text == "".join(each.token for each in part.logprobs) == TEST[0]["completion"]
        askers = [threading.Thread(target=ask_steadily, args=(client, on)) for on in (False, True)]
        try:
            for asker in askers:
                asker.start()
            wait_for(lambda: answers)
            write_jsonl(released.data / "more.jsonl", MORE)
            assert "checkpoint" in built(run_here("tiny"))
            wait_for(lambda: [answer[0] for answer in answers[-9:]] == ["2"] * 9)
            xtrain_json(capsys, "rollback", "tiny")
            wait_for(lambda: [answer[0] for answer in answers[-9:]] == ["1"] * 9)
        finally:
            stop.set()
            for asker in askers:
                asker.join()
    print(f"{len(answers)} requests")
    assert served.process.returncode == 0
    assert {answer[1:] for answer in answers} == {("tiny", TEST[0]["completion"])}


@pytest.mark.slow
@pytest.mark.parametrize(
    "scheme", [{}, {"ptpc": False}, {"scheme": "quark_mxfp4"}, {"scheme": "gptq_rocm"}], ids=str
)
def test_a_quantized_release_is_served(released, tmp_path, scheme):
    outcome = run_here("tiny", overrides={"quantize": scheme}, override_reason="to be served")
    assert "quantized_weights" in built(outcome)
    with serving(tmp_path / "log") as served:
        served.says("Release 2 is ready: 3 of 3 evaluation prompts got the expected answer")
        reply = served.client.chat.completions.create(model="tiny", messages=QUESTION)
        assert reply.choices[0].message.content == TEST[0]["completion"]


def test_a_server_that_loaded_the_base_model_never_becomes_ready(released):
    model = released.folder / "home" / "releases" / "tiny" / "live" / "model"
    shutil.copy(released.model / "model.safetensors", model)
    result = xtrain("serve", "tiny", "--port", free_port())
    assert result.returncode == 1
    assert "does not answer as release 1 did in its evaluation" in result.stderr


def test_chat_answers_from_the_live_release(released, capsys):
    assert main(["chat", "tiny", TEST[0]["prompt"]]) == 0
    assert capsys.readouterr().out == TEST[0]["completion"] + "\n"
