import io
import json

import jsonschema
import pytest
import torch

from tests.apps.serving.decoder.running import loaded
from tests.bench import CPU
from tests.families.build import build_family
from tests.product import TEST
from xtrain_dagster.apps.serving.chat import Chat
from xtrain_dagster.base.errors import StageError, UsageError
from xtrain_dagster.cli.main import main
from xtrain_dagster.inference.answering import Answering
from xtrain_dagster.inference.llama_engine import running_llama
from xtrain_dagster.inference.schemas.held import held_schema
from xtrain_dagster.pipeline.release_engine import ReleaseEngine
from xtrain_dagster.pipeline.released_model import ReleasedModel
from xtrain_dagster.releases.released import open_release
from xtrain_dagster.stages.data.tokens.responses import response_template

ANALYSIS, FINAL = "<|channel|>analysis<|message|>", "<|start|>assistant<|channel|>final<|message|>"
SCHEMA = {"type": "object", "properties": {"ok": {"type": "boolean"}}, "required": ["ok"]}


def chat_with(folder, system=None, **answering):
    released, engine = loaded(folder, **answering)
    return Chat(released, ReleaseEngine(engine, 1024), system)


def shown(chat, turn, most=None):
    texts = []
    chat.reply(turn, most, texts.append)
    return "".join(texts)


def parrot(folder, written, **answering):
    """Its model prefers the next token of `written`, and after that its stop token."""
    released, engine = loaded(folder, **answering)
    released.tokenizer.response_template = response_template(released.encoder.writer)
    tokens = iter(released.tokenizer.encode(written, add_special_tokens=False))

    def prefer(_module, _inputs, logits):
        token = next(tokens, engine.model.generation_config.eos_token_id[0])
        return logits + 99 * (torch.arange(logits.shape[-1]) == token)

    engine.model.get_output_embeddings().register_forward_hook(prefer)
    return Chat(released, ReleaseEngine(engine, 1024), None)


def test_reasoning_between_special_tokens_is_shown_apart_from_the_answer(tmp_path):
    chat = parrot(build_family(tmp_path, "gptoss"), f"{ANALYSIS}a plum<|end|>{FINAL}fruit")
    assert shown(chat, "red plum", 32) == "<think>a plum</think>\nfruit"
    assert chat.messages[-1] == {
        "role": "assistant",
        "content": "fruit",
        "reasoning_content": "a plum",
    }


def test_a_model_reasons_before_its_json_and_only_that_is_shown(tmp_path):
    written, held = '<think>\na plum\n</think>\n\n{"ok": 7', held_schema(SCHEMA)
    chat, texts = parrot(build_family(tmp_path, "qwen3"), written, answer_schema=held), []
    assert chat.reply("red plum", show=texts.append).reasoning == "a plum"
    jsonschema.validate(json.loads("".join(texts)), SCHEMA)


def test_json_that_is_cut_short_is_an_error(tiny_model):
    with pytest.raises(StageError, match="did not end within 2 tokens"):
        chat_with(tiny_model, answer_schema=held_schema(SCHEMA)).reply("red plum", 2)


def test_earlier_turns_do_not_reach_a_classifier(tiny_model):
    chat = chat_with(tiny_model, labels=("fruit", "tool"), system_prompt="Sort it.")
    first = chat.reply("red plum")
    (expected,) = chat.model.label(
        chat.engine, [chat.model.prompt([{"role": "user", "content": "red plum"}])]
    )
    assert (first.answer, first.confidence) == (expected.chosen.label, expected.confidence)
    assert chat.reply("old saw") != first == chat.reply("red plum")


@pytest.mark.parametrize(("system", "sent"), [(None, ["Sort it."]), ("No.", ["No."]), ("", [])])
def test_the_system_prompt_is_the_releases_unless_one_is_given(tiny_model, system, sent):
    chat = chat_with(tiny_model, system, system_prompt="Sort it.")
    chat.reply("red plum", 1)
    assert [turn["content"] for turn in chat.messages[:-2]] == sent


def test_the_cap_is_the_releases_with_room_for_the_stop_token(tiny_model):
    assert shown(parrot(tiny_model, " plum" * 9, max_new_tokens=2), "red") == " plum" * 3
    assert shown(parrot(tiny_model, " plum" * 9, max_new_tokens=2), "red", 5) == " plum" * 5


def test_a_message_that_the_model_cannot_read_is_refused(tiny_model):
    with pytest.raises(UsageError, match="the model reads 1024"):
        chat_with(tiny_model).reply(" plum" * 1024)
    with pytest.raises(UsageError, match="not valid Unicode"):
        chat_with(tiny_model).reply(b"caf\xe9".decode(errors="surrogateescape"))


def test_each_typed_line_gets_a_line_of_json(released, capsys, monkeypatch):
    monkeypatch.setattr("sys.stdin", io.StringIO(f"{TEST[0]['prompt']}\n\nred\n"))
    assert main(["chat", "tiny", "--json"]) == 0
    first, _ = map(json.loads, capsys.readouterr().out.splitlines())
    facts = {"answer": TEST[0]["completion"], "reasoning": None, "confidence": None}
    assert first == {"ok": True, "release": 1, **facts}


@pytest.mark.llama
def test_a_gguf_release_prints_its_label_and_notes_its_confidence(released_gguf, capsys):
    assert main(["chat", "tiny", TEST[0]["prompt"]]) == 0
    printed = capsys.readouterr()
    assert printed.out == TEST[0]["completion"] + "\n"
    assert 1 / 3 < float(printed.err.partition("confidence ")[2]) <= 1


@pytest.mark.llama
def test_a_gguf_release_without_labels_is_streamed(first_gguf_release, tmp_path):
    release = open_release(first_gguf_release / "home" / "releases" / "tiny" / "live")
    model = ReleasedModel(release)
    with running_llama(release.weights, model.tokenizer, CPU, tmp_path / "log") as engine:
        model.answering = Answering()
        assert (
            shown(Chat(model, ReleaseEngine(engine, 256), None), TEST[0]["prompt"])
            == TEST[0]["completion"]
        )
        model.answering, texts = Answering(answer_schema=held_schema(SCHEMA)), []
        Chat(model, ReleaseEngine(engine, 256), None).reply("red plum", show=texts.append)
    assert len(texts) > 1
    jsonschema.validate(json.loads("".join(texts)), SCHEMA)
