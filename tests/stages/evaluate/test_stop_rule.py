"""An answer that does not end is wrong. The model here is built to say known tokens."""

from contextlib import contextmanager
from types import SimpleNamespace

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests import vllm_stand_in
from tests.tiny import build_model
from xtrain_dagster.core.stage import Silence
from xtrain_dagster.inference.engine import Decoding
from xtrain_dagster.inference.torch_engine import TorchEngine
from xtrain_dagster.inference.vllm_engine import VllmSettings, running_vllm
from xtrain_dagster.recipe.schema import Model
from xtrain_dagster.stages.data.eval_sets.items import Item, Task
from xtrain_dagster.stages.evaluate.metrics import BUILT_IN
from xtrain_dagster.stages.evaluate.subject import Subject
from xtrain_dagster.stages.evaluate.suite_scores import score_answers

NEXT_TOKEN = {
    "saw": "tool",
    "tool": "<|im_start|>",
    "<|im_start|>": "<|im_start|>",
    "pear": "red",
    "red": " fruit",
    " fruit": "<|im_end|>",
    "goat": "<think>",
    "<think>": "tool",
}
ANSWERS = {"saw": "tool", "pear": "red fruit"}
ECHO = "{% for m in messages %}{{ m.content }}{% endfor %}"
METRICS = BUILT_IN | {"own": lambda answer, item: 1.0}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """With its layers silenced, the model's next token follows from the last one alone."""
    folder = build_model(tmp_path_factory.mktemp("model"), tie_word_embeddings=False)
    model = AutoModelForCausalLM.from_pretrained(folder).requires_grad_(False)
    tokenizer = AutoTokenizer.from_pretrained(folder)
    tokenizer.add_tokens(["<think>"])
    tokenizer.save_pretrained(folder)
    for name, weight in model.named_parameters():
        if "norm" not in name:
            weight.zero_()
    for n, pair in enumerate(NEXT_TOKEN.items()):
        (last,), (following,) = map(tokenizer.encode, pair)
        model.model.embed_tokens.weight[last, n] = model.lm_head.weight[following, n] = 1
    model.save_pretrained(folder)
    return folder


@contextmanager
def transformers_engine(folder, tokenizer):
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    model.generation_config.eos_token_id = [tokenizer.eos_token_id]
    yield TorchEngine(model, tokenizer)


@contextmanager
def vllm_engine(folder, tokenizer):
    with pytest.MonkeyPatch.context() as monkeypatch:
        programs = vllm_stand_in.install(folder / "bin", monkeypatch)
        settings = VllmSettings(folder, "float32", 1, 1, 512, trust_remote_code=False)
        stops, log = [tokenizer.eos_token_id], programs / "log"
        with running_vllm(programs / "vllm", settings, stops, log) as engine:
            yield engine


@pytest.fixture(scope="module", params=[transformers_engine, vllm_engine])
def engine(request, folder):
    with request.param(folder, AutoTokenizer.from_pretrained(folder)) as engine:
        yield engine


@pytest.fixture
def subject(engine, folder):
    tokenizer = AutoTokenizer.from_pretrained(folder)
    tokenizer.chat_template = ECHO
    options = {"context": 512, "chat": True, "reporter": Silence()}
    subject = Subject(engine, tokenizer, Model(name=str(folder)), **options)
    subject.cap = 4
    return subject


def scored(subject, metric="exact_match", references=ANSWERS):
    items = [
        Item(
            task="own",
            id=prompt,
            prompt=prompt,
            text=prompt,
            reference=reference,
            messages=({"role": "user", "content": prompt},),
        )
        for prompt, reference in references.items()
    ]
    task = Task(name="own", source="suite", metric=metric, items=len(items), fingerprint="items")
    scores = score_answers(subject, task, items, METRICS[metric])
    return list(zip(scores.answers, scores.values, strict=True))


@pytest.mark.parametrize("metric", ["exact_match", "contains", "tool_call", "own"])
def test_the_right_words_with_no_stop_token_earn_nothing(subject, metric):
    assert scored(subject, metric) == [("[did not end] tool", 0), ("red fruit", 100)]


def test_the_stop_token_does_not_count_against_the_cap(subject):
    subject.cap = 2
    assert scored(subject)[1] == ("red fruit", 100)
    subject.cap = 1
    assert scored(subject)[1] == ("[did not end] red fruit", 0)


def test_a_plain_base_model_need_not_stop_and_gets_no_extra_token(subject):
    subject.chat, subject.cap = False, 1
    assert scored(subject) == [("tool", 100), ("red", 0)]


def test_reasoning_that_never_ends_is_flagged_and_not_shown(subject):
    assert scored(subject, "own", {"goat": "animal"}) == [("[did not end] ", 0)]


def test_lm_evals_tasks_and_the_probes_get_the_text_as_the_cap_left_it(subject):
    subject.cap = 1
    requests = [SimpleNamespace(args=(prompt, {"until": []})) for prompt in ANSWERS]
    assert subject.generate_until(requests) == ["tool", "red"]
    prompts = [tuple(subject.tok_encode(prompt)) for prompt in ANSWERS]
    assert subject.generate(prompts, Decoding(1), lambda _: None) == ["tool", "red"]
