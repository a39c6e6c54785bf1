"""The gate marks what the client of a server gets."""

import re
from dataclasses import replace
from types import SimpleNamespace

import pytest
from transformers.cli.serving.utils import parse_assistant_message

from tests.families.build import TEMPLATES, family_tokenizer
from tests.families.table import ANY, FAMILIES, THINK, Vocabulary
from tests.stages.data.conversations import TOOLS, calls, trained_runs
from tests.stages.data.rig import assistant, user
from xtrain_dagster.inference.engine import Decoding
from xtrain_dagster.recipe.schema import Model
from xtrain_dagster.stages.data.eval_sets.answers import read_calls
from xtrain_dagster.stages.data.tokens.encoder import Encoder
from xtrain_dagster.stages.data.tokens.responses import response_template
from xtrain_dagster.stages.evaluate.askable import Asker
from xtrain_dagster.stages.evaluate.subject import Subject

NAMES = ["qwen3", "qwen3_5", "glm", "deepseek_distill", "gptoss", "gemma4", "mistral3", "llama3"]


class Parrot:
    """Writes the tokens that a reply is trained as."""

    def __init__(self, name, reply, tokenizer=None):
        self.tokenizer = tokenizer or family_tokenizer(name)
        options = {"context": 8192, "chat": True, "reporter": None}
        self.subject = Subject(self, self.tokenizer, Model(name=name), **options)
        self.tools = TOOLS if "tool_calls" in reply else []
        sequences = self.subject.encoder.sequences([user("a"), reply], self.tools)
        ((self.prompt, self.reply),) = trained_runs(sequences)

    def generate(self, prompts, decoding, advance):
        tokens = self.reply[:-1][: decoding.max_new_tokens]
        return [self.tokenizer.decode(tokens, skip_special_tokens=not decoding.keeps_special)]

    def marked(self):
        (answer,) = self.subject.answers([tuple(self.prompt)], Decoding(512), None, [self.tools])
        return answer

    def served(self):
        self.tokenizer.response_template = response_template(self.subject.encoder.writer)
        config = SimpleNamespace(model_type="qwen2")
        return parse_assistant_message(self.tokenizer, config, self.reply, self.prompt)


@pytest.mark.parametrize("reasoning", [None, "Why not?"])
@pytest.mark.parametrize("name", NAMES)
def test_the_answer_is_parted_from_the_reasoning(name, reasoning):
    more = {"reasoning_content": reasoning} if reasoning else {}
    parrot = Parrot(name, assistant("final fruit", **more))
    assert parrot.marked() == "final fruit"
    assert parrot.served() == ("final fruit", reasoning, None)


@pytest.mark.parametrize("name", NAMES)
def test_a_call_is_read_in_the_familys_own_form(name):
    parrot = Parrot(name, assistant("", reasoning_content="So.", tool_calls=calls("7 up")))
    assert read_calls(parrot.marked(), TOOLS) == [("add", {"a": "7 up"})]
    content, reasoning, (call,) = parrot.served()
    assert (content, reasoning) == ("", "So.")
    assert (call.name, call.arguments) == ("add", '{"a": "7 up"}')


def test_a_probe_of_gpt_oss_holds_no_channels_name():
    parrot = Parrot("gptoss", assistant("fruit", reasoning_content="So."))
    assert parrot.subject.probe([tuple(parrot.prompt)], 96) == ["<think>So.</think>fruit"]


def test_gpt_oss_is_given_room_to_reason_and_chooses_in_its_final_channel():
    subject = Parrot("gptoss", assistant("fruit")).subject
    assert subject.thinks
    subject.for_likelihood = True
    assert subject.apply_chat_template([user("a")]).endswith("assistant<|channel|>final<|message|>")


def tokenizer_with(template):
    source = (TEMPLATES / f"{template}.jinja").read_text()
    special = " ".join(sorted({*re.findall(r"<[|｜][^<>\s'\"]+>|<[^<>\s'\"]+[|｜]>", source)}))
    vocabulary = Vocabulary(ANY, "<EOS>", special, THINK, bos="<BOS>")
    return family_tokenizer(replace(FAMILIES["llama3"], template=template, vocabulary=vocabulary))


@pytest.mark.parametrize("template", ["olmo3_instruct", "lfm2_v2", "gemma4_v2"])
def test_a_call_is_read_though_the_model_does_not_reason(template):
    reply = assistant("", tool_calls=calls("7 up"))
    marked = Parrot(template, reply, tokenizer_with(template)).marked()
    assert read_calls(marked, TOOLS) == [("add", {"a": "7 up"})]


def test_a_form_of_calls_that_nothing_reads_is_an_obstacle():
    asker = Asker(SimpleNamespace(name="it"), Model(name="it"))
    asker.encoder = Encoder(tokenizer_with("inkling"), asker.model)
    test = SimpleNamespace(task=SimpleNamespace(metric="tool_call"), items=())
    assert asker.obstacle(test) == "tool_call cannot read the form in which it writes its calls"


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ('f(a=[true, null])\nx.g(b="true")', [("f", {"a": [True, None]}), ("x.g", {"b": "true"})]),
        ("f(1)", None),
        ("f(a=open())", None),
        ("f(a=", None),
    ],
)
def test_calls_written_as_python_are_read_and_never_run(body, expected):
    assert read_calls(f"So.<function_calls>{body}</function_calls>") == expected
