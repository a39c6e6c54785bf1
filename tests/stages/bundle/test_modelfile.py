"""The Go template against the Jinja one that it is derived from."""

import json
import subprocess
from datetime import date

import pytest

from tests.families.build import TEMPLATES, family_tokenizer
from tests.families.table import FAMILIES
from tests.ollama import ollama_environment, running_ollama
from tests.tiny import build_tokenizer
from xtrain_dagster.inference.answering import Answering
from xtrain_dagster.inference.command import Bundle
from xtrain_dagster.models.tokenizer import CHATML
from xtrain_dagster.recipe.release import Serve
from xtrain_dagster.stages.bundle.ollama.build import _parameters, add_modelfile, ollama_model
from xtrain_dagster.stages.bundle.ollama.layout import NoModelfileError
from xtrain_dagster.stages.bundle.ollama.modelfile import OllamaModel
from xtrain_dagster.stages.data.messages import turn
from xtrain_dagster.stages.data.tokens.template import Template
from xtrain_dagster.stages.publish.ollama_api import OllamaApi
from xtrain_dagster.stages.publish.wire import SendError
from xtrain_dagster.stages.quantize.gguf.file import GgufFile

ASKED = [turn("user", " \n Où est {{ .System }} \u3000")]
LONG = [
    *ASKED,
    turn("assistant", "\nLà.\n"),
    turn("user", "Why?"),
    turn("assistant", "So."),
    *ASKED,
]
RULE = turn("system", "\n Be brief.\xa0\n")
UNLIKE = ("smollm2", "llama3_1", "gemma", "mistral_v0_3", "gptoss")
"""A default system prompt, a BOS, a system prompt in the first turn or the last, and a date."""
AWKWARD = 'Say """\nFROM other\n""" {{ .Prompt }} \\n \u200d\xa0\r\nPARAMETER stop x\n"'


def template_of(source, **variables):
    tokenizer = build_tokenizer()
    tokenizer.chat_template = source
    return Template(tokenizer, variables)


def model_of(template, system_prompt=None, bos=""):
    parameters = {"num_ctx": 4096, "num_thread": 1}
    return ollama_model(template, system_prompt, parameters=parameters, stops=("</s>",), bos=bos)


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        (CHATML.replace("message.role", "loop.index|string"), "by its place or content"),
        (CHATML.replace("message.content", "message.content|replace('\\r', '')"), "rewrites"),
        ("{{ messages[-1].content }}" + CHATML, "refuses, repeats or moves a turn"),
        ("{{ strftime_now('%A') }}" + CHATML, "Fix the date in model.chat_template_kwargs"),
    ],
)
def test_a_template_that_go_cannot_follow_gets_no_modelfile(source, cause):
    with pytest.raises(NoModelfileError, match=cause):
        model_of(template_of(source))


def test_the_bos_that_ollama_adds_is_left_out_and_one_that_the_gate_lacks_is_refused():
    layout = model_of(template_of("<s>" + CHATML), bos="<s>").layout
    assert layout.render([turn("user", "Hi")], date.today()).startswith("<|im_start|>user\nHi")
    with pytest.raises(NoModelfileError, match="would put <s> before each prompt"):
        model_of(template_of(CHATML), bos="<s>")


def test_the_decoding_is_the_gates(tmp_path):
    greedy = {"temperature": 0, "top_k": 0, "top_p": 1, "repeat_penalty": 1, "num_ctx": 512}
    assert _parameters(Answering(max_new_tokens=8), 512, tmp_path) == greedy | {"num_predict": 9}
    (tmp_path / "generation_config.json").write_text(json.dumps({"repetition_penalty": 1.2}))
    assert _parameters(Answering(), 512, tmp_path) == greedy | {
        "repeat_penalty": 1.2,
        "repeat_last_n": 512,
        "num_predict": 512,
    }
    assert _parameters(Answering(labels=("a", "b")), 512, tmp_path)["repeat_penalty"] == 1


@pytest.mark.llama
@pytest.mark.parametrize(
    ("changes", "opening"),
    [
        ({}, "<|im_start|>"),
        ({"tokenizer.chat_template": "{{ ' ' }}" + CHATML}, " <|im_start|>"),
        ({"general.architecture": "gemma4"}, None),
    ],
)
def test_the_modelfile_goes_by_the_gguf_file(tiny_gguf, tmp_path, monkeypatch, changes, opening):
    value = GgufFile.value
    monkeypatch.setattr(GgufFile, "value", lambda file, key: changes.get(key) or value(file, key))
    bundle = Bundle(
        serve=Serve(backend="llama.cpp"),
        served_name="tiny",
        quantized=True,
        trust_remote_code=False,
        chat_template_kwargs={},
    )
    _, notices = add_modelfile(bundle, tiny_gguf, tmp_path)
    if opening is None:
        assert ("ignores the template" in notices[0], [*tmp_path.glob("Modelfile")]) == (True, [])
        return
    layout = OllamaModel.read(tmp_path / "ollama.json").layout
    for turns in (ASKED, [RULE, *LONG]):
        assert layout.render(turns, date.today()).startswith(opening)


class Created:
    """Models that the real command makes from their Modelfiles, all with the tiny weights."""

    def __init__(self, folder, url):
        self.folder, self.api = folder, OllamaApi(url, 60)

    def create(self, model):
        (self.folder / "bundle" / "Modelfile").write_text(model.as_modelfile(), "utf-8")
        command = ["ollama", "create", "tried", "-f", "bundle/Modelfile"]
        environment = ollama_environment(self.folder, self.api.url)
        subprocess.run(command, cwd=self.folder, env=environment, check=True, capture_output=True)

    def prompt(self, turns, **more):
        answer = self.api.post(
            "chat", model="tried", messages=turns, _debug_render_only=True, **more
        )
        return answer["_debug_info"]["rendered_template"]


@pytest.fixture(scope="module")
def ollama(tmp_path_factory, tiny_gguf):
    folder = tmp_path_factory.mktemp("ollama")
    (folder / "bundle").mkdir()
    (folder / "model").symlink_to(tiny_gguf)
    with running_ollama(folder) as url:
        yield Created(folder, url)


@pytest.mark.llama
@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=() if name in UNLIKE else pytest.mark.slow)
        for name, each in FAMILIES.items()
        if each.template and "/" not in each.template
    ],
)
def test_ollama_writes_each_familys_prompts_as_its_template_does(ollama, name):
    template, own = Template(family_tokenizer(name), {}), FAMILIES[name].vocabulary
    bos = own.bos if own.adds_bos else ""
    ollama.create(model_of(template, bos=bos))
    for turns in (ASKED, LONG, [RULE, *ASKED], [RULE, *LONG]):
        assert bos + ollama.prompt(turns) == template.render(turns, generate=True)


@pytest.mark.llama
@pytest.mark.parametrize("system", [AWKWARD, '"Quoted"\n\t{{ x }} \\ ""', " "])
def test_a_system_prompt_stays_text_and_a_clients_own_wins(ollama, system):
    template = template_of('"""\n{{ "{{ .Tools }}\\\\\u200b" }}' + CHATML)
    ollama.create(model_of(template, system))
    with_own = template.render([turn("system", system), *ASKED], generate=True)
    assert ollama.prompt(ASKED) == with_own
    assert ollama.prompt([RULE, *ASKED]) == template.render([RULE, *ASKED], generate=True)


@pytest.mark.llama
def test_ollama_writes_todays_date(ollama):
    template = template_of("{{ strftime_now('%d %b %Y, %B %y-%m') }}" + CHATML)
    ollama.create(model_of(template))
    before, prompt = template.render(ASKED, generate=True), ollama.prompt(ASKED)
    assert prompt in (before, template.render(ASKED, generate=True))


@pytest.mark.llama
def test_reasoning_follows_the_recipes_variables_and_the_clients_wish(ollama):
    source = (TEMPLATES / "qwen3.jinja").read_text("utf-8")
    without = template_of(source, enable_thinking=False)
    ollama.create(model_of(without))
    assert ollama.prompt(ASKED).endswith("<think>\n\n</think>\n\n")
    with pytest.raises(SendError, match="does not support thinking"):
        ollama.prompt(ASKED, think=True)
    ollama.create(model_of(template_of(source)))
    assert ollama.prompt(ASKED, think=True).endswith("<|im_start|>assistant\n")
    assert ollama.prompt(ASKED, think=False) == without.render(ASKED, generate=True)


@pytest.mark.llama
def test_other_conversations_are_written_rightly_or_refused(ollama):
    template = template_of(CHATML)
    ollama.create(model_of(template))
    for turns in (LONG[1:], [*LONG[:2], RULE, *ASKED]):
        assert ollama.prompt(turns) == template.render(turns, generate=True)
    begun = turn("assistant", "It is")
    assert ollama.prompt([*ASKED, begun]) == template.render(ASKED, generate=True) + "It is"
    with pytest.raises(SendError, match="not tested on turns in this order"):
        ollama.prompt([*LONG[:2], turn("tool", "3")])
    with pytest.raises(SendError, match="does not support tools"):
        ollama.prompt(ASKED, tools=[{"type": "function", "function": {"name": "a"}}])
