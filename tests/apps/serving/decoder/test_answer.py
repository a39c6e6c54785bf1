"""What each family is trained to write, read back token by token."""

import random

import pytest
from tokenizers.decoders import DecodeStream

from tests.families.build import family_tokenizer
from tests.stages.data.conversations import TOOLS, calls, trained_runs
from tests.stages.data.rig import assistant, user
from xtrain_dagster.apps.serving.decoder.answer import AnswerStream, Question
from xtrain_dagster.apps.serving.decoder.stop_strings import StopStrings
from xtrain_dagster.inference.openai_replies import ChatWriter
from xtrain_dagster.inference.pieces import Ending, Logprob, Piece
from xtrain_dagster.inference.token_bytes import TokenBytes
from xtrain_dagster.recipe.schema import Model
from xtrain_dagster.stages.asking.reading import ReplyReader
from xtrain_dagster.stages.data.tokens.encoder import Encoder

NAMES = ["qwen3", "qwen3_5", "deepseek_distill", "gptoss", "gemma4", "mistral3"]


def served(name, reply, *, dropped=1, **asked):
    """The choice that a client gets. `dropped` tokens are not written: at least the stop token."""
    tokenizer, tools = family_tokenizer(name), TOOLS if "tool_calls" in reply else []
    encoder, bytes_of = Encoder(tokenizer, Model(name=name)), TokenBytes(tokenizer)
    ((prompt, tokens),) = trained_runs(encoder.sequences([user("a"), reply], tools))
    question = Question((*prompt,), 999, ReplyReader(encoder.writer), tools=tools, **asked)
    writer = ChatWriter(name, {"logprobs": True})
    answer = AnswerStream(question, writer.add)
    text = DecodeStream(skip_special_tokens=not answer.decoding.keeps_special)
    for token in tokens[:-dropped]:
        new = text.step(tokenizer.backend_tokenizer, token)
        answer.add(new or "", (Logprob(bytes_of(token), 0),))
    assert writer.pieces or tools, "nothing was given before the end"
    answer.finish(tokenizer.decode(tokens[-1:]) if dropped == 1 else "")
    return writer.whole(Ending(False, 0, 0))["choices"][0]


@pytest.mark.parametrize("name", NAMES)
def test_only_the_content_has_logprobs_and_stop_strings(name):
    choice = served(name, assistant("the fruit. So", reasoning_content="Why not."), stop=["."])
    message = choice["message"]
    assert (message["reasoning_content"], message["content"]) == ("Why not.", "the fruit")
    assert "".join(each["token"] for each in choice["logprobs"]["content"]) == "the fruit"


@pytest.mark.parametrize("name", NAMES)
def test_a_call_is_read_in_the_familys_own_form(name):
    choice = served(name, assistant("", reasoning_content="So.", tool_calls=calls("7 up")))
    (call,) = choice["message"]["tool_calls"]
    assert call["function"] == {"name": "add", "arguments": '{"a": "7 up"}'}
    assert (choice["message"]["content"], choice["finish_reason"]) == (None, "tool_calls")


@pytest.mark.parametrize("name", ["qwen2_5", "smollm2", "llama3_1"])
def test_a_call_is_read_for_a_model_that_does_not_reason(name):
    (call,) = served(name, assistant("", tool_calls=calls("7 up")))["message"]["tool_calls"]
    assert call["function"] == {"name": "add", "arguments": '{"a": "7 up"}'}


def test_a_call_that_is_cut_short_stays_text():
    reply = assistant("", reasoning_content="So.", tool_calls=calls("7 up"))
    message = served("qwen3", reply, dropped=6)["message"]
    assert (message["reasoning_content"], message.get("tool_calls")) == ("So.", None)
    assert message["content"].lstrip().startswith('<tool_call>\n{"name": "add"')


def test_json_that_spells_a_call_stays_whole():
    text = '{"a": "<tool_call>1</tool_call>"}'
    assert served("qwen3", assistant(text), schema={"type": "object"})["message"]["content"] == text


def test_stop_strings_cut_any_pieces_as_they_would_the_whole_text():
    rng = random.Random(0)

    def words(most):
        return [
            "".join(rng.choices("ab", k=rng.randint(1, 4))) for _ in range(rng.randint(1, most))
        ]

    for _ in range(300):
        texts, (stop,) = words(6), words(1)
        stops = StopStrings([stop])
        pieces = stops.feed(Piece("content", text) for text in texts) + stops.rest()
        assert "".join(piece.text for piece in pieces) == "".join(texts).partition(stop)[0]
