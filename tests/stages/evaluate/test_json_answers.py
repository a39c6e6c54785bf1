"""A schema holds from where the reasoning ends, in the gate and in the server's decoder."""

import pytest
import torch

from tests.families.build import family_tokenizer
from tests.stages.data.rig import assistant, user
from xtrain_dagster.inference.engine import UNENDED, Decoding
from xtrain_dagster.inference.schemas.held import held_schema
from xtrain_dagster.inference.schemas.masks import Reasoning, SchemaMasks
from xtrain_dagster.recipe.schema import Model
from xtrain_dagster.stages.asking.json_answers import generate_json
from xtrain_dagster.stages.asking.reading import ReplyReader
from xtrain_dagster.stages.data.eval_sets.answers import final_answer
from xtrain_dagster.stages.data.tokens.encoder import Encoder

ALLOWED = '"fruit"'
SCHEMA = held_schema({"const": "fruit"})
NAMES = ["qwen3", "qwen3_5", "deepseek_distill", "gptoss"]


class Reciter:
    """Likes best the tokens that one reply is trained as, and then to stop."""

    def __init__(self, name, answer, reasoning):
        self.tokenizer = family_tokenizer(name)
        self.encoder = Encoder(self.tokenizer, Model(name=name))
        reply = assistant(answer, **{"reasoning_content": reasoning} if reasoning else {})
        self.prompt = (*self.encoder.prompt([user("a")]),)
        *self.reply, self.stop = self.encoder.reply([user("a")], [reply])
        self.masks, self.calls = SchemaMasks(self.tokenizer, [self.stop]), 0

    def generate(self, prompts, decoding, advance, reasoning=None):
        (prompt,), said = prompts, []
        held = self.masks.processor(decoding.schema, reasoning) if decoding.schema else None
        self.calls += 1
        while len(said) < decoding.max_new_tokens and self.stop not in said:
            at = len(prompt) - len(self.prompt) + len(said)
            logits = torch.zeros(1, len(self.tokenizer))
            logits[0, [*self.reply[at:], self.stop][0]] = 1
            logits = held(torch.tensor([[*prompt, *said]]), logits) if held else logits
            said.append(int(logits.argmax()))
        text = self.tokenizer.decode([token for token in said if token != self.stop])
        return [decoding.answer(text, ended=self.stop in said)]

    def gated(self, cap=200):
        decoding = Decoding(cap, must_end=True, keeps_special=True, schema=SCHEMA)
        return generate_json(self.generate, self.encoder.writer, [self.prompt], decoding, None)[0]

    def served(self):
        thinking = self.encoder.writer.thinking
        is_open = thinking.is_open(self.tokenizer.decode(self.prompt))
        reasoning = Reasoning(thinking.opening, thinking.closing, is_open, thinking.lead)
        return self.generate([self.prompt], Decoding(200, schema=SCHEMA), None, reasoning)[0]


@pytest.mark.parametrize("reasoning", [None, "Why {not}?"])
@pytest.mark.parametrize("name", NAMES)
def test_a_right_answer_is_left_alone_and_a_wrong_one_is_held(name, reasoning):
    right, wrong = (Reciter(name, answer, reasoning) for answer in (ALLOWED, "An animal."))
    trained = right.tokenizer.decode(right.reply)
    assert (right.gated(), right.calls) == (trained, 1)
    assert right.served() == wrong.served() == wrong.gated() == trained
    assert final_answer(ReplyReader(right.encoder.writer).read(trained, right.prompt)) == ALLOWED


def test_a_model_that_does_not_reason_is_asked_once():
    wrong = Reciter("llama3", "An animal.", None)
    assert (wrong.gated(), wrong.calls) == (ALLOWED, 1)


def test_reasoning_that_the_cap_cuts_off_is_no_answer():
    assert Reciter("qwen3", ALLOWED, "Why not? " * 20).gated(cap=12).startswith(UNENDED)
