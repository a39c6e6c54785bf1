"""llama-server as an engine, against transformers on the same tiny weights."""

import json
import random
import shutil
from contextlib import closing

import gguf
import jsonschema
import psutil
import pytest
from transformers import AutoModelForCausalLM

from tests.llama import weights_at
from xtrain_dagster.base.device import Device
from xtrain_dagster.base.errors import UsageError
from xtrain_dagster.inference.engine import UNENDED, Choice, Decoding, NotANumberError, Passage
from xtrain_dagster.inference.llama_engine import LlamaEngine, generation_request
from xtrain_dagster.inference.torch_engine import TorchEngine
from xtrain_dagster.models.generation import set_stops
from xtrain_dagster.models.tokenizer import load_tokenizer
from xtrain_dagster.recipe.schema import Model

CPU = Device(kind="cpu", name="CPU")
VOCABULARY = 300
"""Its first tokens, which hold the stop token and every byte, whole character or not."""


def quiet(_):
    pass


def prompts(count, seed=0, longest=40):
    chance = random.Random(seed)
    shared = (1, *chance.choices(range(3, VOCABULARY), k=6))
    lengths = [chance.randint(1, longest) for _ in range(count)]
    return [(*shared, *chance.choices(range(3, VOCABULARY), k=length)) for length in lengths]


def engine_on(folder):
    tokenizer = load_tokenizer(weights_at(folder), Model(name="tiny"))
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XTRAIN_CORES", "1")
        log = folder.parent / "server.log"
        with closing(LlamaEngine(weights_at(folder), tokenizer, CPU, log)) as engine:
            yield engine


@pytest.fixture(scope="module")
def engine(tiny_gguf):
    yield from engine_on(tiny_gguf)


@pytest.fixture
def changed(tiny_gguf, tmp_path):
    """An engine on a copy of the weights. It starts when it is first asked."""
    yield from engine_on(shutil.copytree(tiny_gguf, tmp_path / "model"))


@pytest.fixture
def reference(tiny_model, engine):
    model = AutoModelForCausalLM.from_pretrained(tiny_model)
    set_stops(model, engine.stop_tokens)
    return TorchEngine(model, engine.tokenizer)


@pytest.mark.llama
def test_likelihoods_are_those_of_transformers_for_any_token(engine, reference):
    passages = [Passage(each, range(7, len(each))) for each in prompts(10, longest=12)]
    passages += [Passage((*prompts(1)[0], token), (len(prompts(1)[0]),)) for token in range(512)]
    passages += [Passage((5, 2, 0, 2, 9, 9, 9), (1, 2, 5, 6)), Passage((5, 6), ())]
    passages = [each for each in passages if max(each.tokens) < len(engine.tokenizer)]
    done = []

    found = engine.likelihoods(passages, done.append)

    expected = reference.likelihoods(passages, quiet)
    assert [each[0] for each in found] == pytest.approx([each[0] for each in expected], abs=0.01)
    assert [each.is_greedy for each in found] == [each.is_greedy for each in expected]
    assert any(each.is_greedy for each in found[:-1])
    assert sum(done) == len(passages)


@pytest.mark.llama
def test_options_get_the_chances_of_transformers_also_in_mid_character(engine, reference):
    halves = [engine.tokenizer.encode(text)[0] for text in ("é", "語")]
    options = [(*halves,), (0, 2, 40), (7,), (*range(VOCABULARY),)]
    choices = [Choice(prompt, options[n % 4]) for n, prompt in enumerate(prompts(12))]

    for found, expected in zip(engine.choose(choices), reference.choose(choices), strict=True):
        assert found == pytest.approx(expected, abs=0.005)


@pytest.mark.llama
@pytest.mark.parametrize("sampling", [{}, {"repetition_penalty": 1.5}])
def test_greedy_answers_are_those_of_transformers(engine, reference, sampling):
    asked, decoding = prompts(6) * 2, Decoding(4, sampling=sampling, keeps_special=True)

    assert engine.generate(asked, decoding, quiet) == reference.generate(asked, decoding, quiet)


@pytest.mark.llama
def test_an_answer_ends_at_its_stop_token_or_text_or_is_marked(engine):
    schema = {"const": "abcdef"}
    whole, cut, stopped = (
        engine.generate(prompts(1), decoding, quiet)[0]
        for decoding in (
            Decoding(40, must_end=True, keeps_special=True, schema=schema),
            Decoding(2, must_end=True, schema=schema),
            Decoding(40, until=("b",), schema=schema),
        )
    )

    assert json.loads(whole) == "abcdef"
    assert cut.startswith(f'{UNENDED}"')
    assert stopped.startswith('"ab')
    assert "f" not in stopped
    assert "".join(engine.stream(prompts(1)[0], Decoding(40, schema=schema))).strip() == '"abcdef"'


@pytest.mark.llama
def test_samples_of_one_prompt_differ_and_hold_to_a_schema(engine):
    schema = {"type": "integer", "minimum": 100, "maximum": 999}
    decoding = Decoding(40, sampling={"do_sample": True}, schema=schema)

    texts = engine.generate(prompts(1) * 4, decoding, quiet)

    assert len({json.loads(text) for text in texts}) > 1
    for text in texts:
        jsonschema.validate(json.loads(text), schema)


@pytest.mark.llama
def test_a_call_gives_the_same_bits_whatever_was_asked_before(engine, changed):
    asked = prompts(40, longest=150)
    choices = [Choice(prompt, (10, 20, 30)) for prompt in asked]
    passages = [Passage(prompt, (len(prompt) - 2, len(prompt) - 1)) for prompt in asked]
    fresh = changed.choose(choices), changed.likelihoods(passages, quiet)

    engine.generate([*asked[5:20], (3,) * 600], Decoding(3), quiet)
    likelihoods = engine.likelihoods(passages, quiet)

    assert (engine.choose(choices), likelihoods) == fresh


@pytest.mark.llama
def test_a_nan_is_not_hidden(changed):
    file = gguf.GGUFReader(changed.weights.gguf, "r+")
    next(each for each in file.tensors if each.name == "output_norm.weight").data[0] = float("nan")
    file.data.flush()

    with pytest.raises(NotANumberError):
        changed.generate(prompts(1), Decoding(2), quiet)
    with pytest.raises(NotANumberError):
        changed.likelihoods([Passage((4, 5), (1,))], quiet)
    with pytest.raises(NotANumberError):
        changed.choose([Choice((4, 5), (6, 7))])


@pytest.mark.llama
def test_the_users_settings_for_llama_cpp_change_nothing(changed, monkeypatch, tmp_path):
    monkeypatch.setenv("LLAMA_ARG_API_PREFIX", "/elsewhere")
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))
    (tmp_path / "llama.cpp").mkdir()
    (tmp_path / "llama.cpp" / "config.ini").write_text("[*]\napi-prefix = /elsewhere\n")

    assert changed.choose([Choice((4, 5), (6,))]) == [[0]]

    file = str(changed.weights.gguf)
    (server,) = [each for each in psutil.Process().children() if file in each.cmdline()]
    assert server.environ()["LLAMA_API_KEY"] not in " ".join(server.cmdline())
    changed.close()
    assert not server.is_running()


def test_a_task_samples_with_its_settings_and_then_the_models():
    own = {"temperature": 0.6, "top_p": 0.9, "top_k": None, "repetition_penalty": 1.1}
    greedy = generation_request(Decoding(8), own, 100)
    sampled = generation_request(Decoding(8, sampling={"do_sample": True, "top_p": 0.5}), own, 100)

    assert (greedy["top_k"], greedy["repeat_penalty"], greedy["repeat_last_n"]) == (1, 1.1, 100)
    assert (sampled["temperature"], sampled["top_p"], sampled["top_k"]) == (0.6, 0.5, 50)
    with pytest.raises(UsageError, match="cannot generate with num_beams"):
        generation_request(Decoding(8, sampling={"num_beams": 4}), own, 100)
