"""Both ways of scoring with transformers, against the model's own work on each prompt alone."""

import json
import random
from dataclasses import replace
from functools import cache

import jsonschema
import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from tests.tiny import build_tokenizer
from xtrain_dagster.inference.engine import (
    UNENDED,
    Choice,
    Decoding,
    NotANumberError,
    ParallelEngine,
    Passage,
)
from xtrain_dagster.inference.placing import place_copies
from xtrain_dagster.inference.schemas.held import held_schema
from xtrain_dagster.inference.torch_engine import TorchEngine
from xtrain_dagster.inference.tree.bands import Step
from xtrain_dagster.inference.tree.sizes import Sizes
from xtrain_dagster.inference.tree.support import MODEL_TYPES

SHAPE = {
    "vocab_size": 320,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "max_position_embeddings": 256,
    "initializer_range": 0.3,
    "tie_word_embeddings": False,
    "bos_token_id": None,
    "eos_token_id": 2,
    "pad_token_id": 0,
}
ON_A_TREE = {
    "mistral": {"sliding_window": None},
    "gpt2": {"num_key_value_heads": 4},
    "gpt_neox": {"num_key_value_heads": 4},
    "qwen3_moe": {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16},
    "smollm3": {"no_rope_layer_interval": 2},
}
PADDED = {
    "a window": ("mistral", {"sliding_window": 8}),
    "a softcap": ("gemma2", {"attn_logit_softcapping": 1.0}),
    "dynamic rope": ("llama", {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}}),
    "an unlisted type": ("starcoder2", {}),
}
MODELS = {name: (name, ON_A_TREE.get(name, {})) for name in MODEL_TYPES} | PADDED
STOP_TOKENS = [2, *range(100, 130)]
"""Many, so that answers end at different steps."""
tokenizer = cache(build_tokenizer)


def engine_for(model_type="llama", settings=None, dtype=torch.float32):
    torch.manual_seed(0)
    config = AutoConfig.for_model(model_type, **SHAPE | (settings or {}))
    model = AutoModelForCausalLM.from_config(config, dtype=dtype)
    model.generation_config.eos_token_id = STOP_TOKENS
    engine = TorchEngine(model, tokenizer())
    engine.padded.batch_tokens = 500
    if engine.sizes:
        engine.sizes = Sizes(one_pass=24, block=7, cache=480, slack=4, few_rows=8)
    return engine


@pytest.fixture(scope="module", params=MODELS)
def engine(request):
    engine = engine_for(*MODELS[request.param])
    assert (engine.failure, engine.sizes is None) == (None, request.param in PADDED)
    return engine


def prompts():
    """Uneven: with a long shared beginning, a short one and none, a twin, and a part of another."""
    rng = random.Random(0)
    draw = lambda count: tuple(rng.randrange(3, 300) for _ in range(count))  # noqa: E731
    start = draw(40)
    rows = [start[:shared] + draw(rng.randint(1, 12)) for shared in [40] * 9 + [3] * 3 + [0]]
    return [*rows, rows[0], start]


def ignore(_):
    pass


def alone(engine, prompt, most):
    ids = torch.tensor([prompt])
    options = {"attention_mask": torch.ones_like(ids), "max_new_tokens": most, "do_sample": False}
    tokens = engine.model.generate(ids, **options)[0, len(prompt) :].tolist()
    return [token for token in tokens if token not in STOP_TOKENS]


def text(tokens):
    return tokenizer().decode(tokens, skip_special_tokens=True)


def tokens_computed(engine):
    counts, layer = [], engine.model.get_input_embeddings()
    layer.register_forward_pre_hook(lambda _, inputs: counts.append(inputs[0].numel()))
    return counts


def test_batched_answers_equal_those_of_each_prompt_alone(engine):
    done = []
    answers = engine.generate(prompts(), Decoding(6), done.append)
    assert answers == [text(alone(engine, prompt, 6)) for prompt in prompts()]
    assert len(set(answers)) > 5
    assert sum(done) == len(answers) >= len(done) > 1


@pytest.mark.parametrize("name", ["llama", "a window"])
def test_a_prompt_is_read_once_for_all_its_options(name):
    engine, options = engine_for(*MODELS[name]), tuple(range(150, 300))
    counts = tokens_computed(engine)
    found = engine.choose([Choice(prompt, options) for prompt in prompts()])
    assert sum(counts) <= len(prompts()) * max(map(len, prompts()))
    for prompt, own in zip(prompts(), found, strict=True):
        logits = engine.model(torch.tensor([prompt])).logits[0, -1, options]
        assert own == pytest.approx(logits.log_softmax(-1).tolist(), abs=1e-4)
    engine.model.lm_head.weight.data[200] = torch.nan
    with pytest.raises(NotANumberError):
        engine.choose([Choice(prompts()[0], options)])


ORDER = {
    "properties": {
        "size": {"enum": ["groß", "small"]},
        "count": {"type": "integer", "minimum": 1, "maximum": 40},
        "note": {"type": "string", "maxLength": 3},
    },
    "required": ["size", "count"],
}


def test_a_random_model_is_held_to_a_schema_alike_on_a_tree_and_in_padded_batches():
    engine, held = engine_for(), Decoding(150, must_end=True, schema=held_schema(ORDER))
    engine.model.generation_config.eos_token_id = [2, 1]
    answers = engine.generate(prompts()[7:], held, ignore)
    assert answers == engine.padded.generate(prompts()[7:], held, ignore)
    assert len(set(answers)) > 3
    sampled = replace(held, sampling={"do_sample": True, "top_k": 2})
    for answer in answers + engine.generate(prompts()[:3], sampled, ignore):
        jsonschema.validate(json.loads(answer), ORDER)
    (cut,) = engine.generate(prompts()[:1], replace(held, max_new_tokens=4), ignore)
    assert cut.startswith(UNENDED + "{")


def test_batched_likelihoods_equal_the_models_own(engine):
    rows = [row for row in prompts() if len(row) > 2]
    passages = [Passage(row, range(len(row) - 1 - n % 2, len(row))) for n, row in enumerate(rows)]
    passages.append(Passage((*passages[0].tokens[:-1], 7), passages[0].targets))
    passages += [Passage(rows[1], [2, 3, 30, 40]), Passage(rows[2], [])]
    best = engine.model(torch.tensor([rows[3]])).logits[0, -1].argmax().item()
    passages.append(Passage((*rows[3], best), [len(rows[3])]))
    found = engine.likelihoods(passages, ignore)
    for (tokens, targets), (total, is_greedy) in zip(passages, found, strict=True):
        chances = engine.model(torch.tensor([tokens])).logits[0].log_softmax(-1)
        assert total == pytest.approx(sum(chances[n - 1, tokens[n]].item() for n in targets), 1e-4)
        assert is_greedy == all(chances[n - 1].argmax() == tokens[n] for n in targets)
    assert found[-1].is_greedy


@pytest.mark.parametrize(
    "settings",
    [
        {"repetition_penalty": 3.0},
        {"repetition_penalty": 3.0, "no_repeat_ngram_size": 3},
        {"suppress_tokens": list(range(130, 250))},
        {"min_new_tokens": 6},
    ],
)
def test_the_models_generation_config_holds(settings):
    engine = engine_for()
    plain = engine.generate(prompts(), Decoding(6), ignore)
    engine.model.generation_config.update(**settings)
    answers = engine.generate(prompts(), Decoding(6), ignore)
    assert plain != answers == [text(alone(engine, prompt, 6)) for prompt in prompts()]


def test_an_answer_ends_with_the_token_that_completes_a_stop_string():
    engine = engine_for()
    whole = [alone(engine, prompt, 12) for prompt in prompts()]
    pairs = [text(tokens[1:3]) for tokens in whole if len(tokens) > 3]
    until = tuple(pair for pair in pairs if pair.isascii())
    expected = []
    for tokens in whole:
        parts = [text(tokens[:n]) for n in range(len(tokens) + 1)]
        expected.append(next((p for p in parts if any(s in p for s in until)), parts[-1]))
    assert (
        engine.generate(prompts(), Decoding(12, until), ignore) == expected != [*map(text, whole)]
    )


def test_no_token_is_computed_twice_nor_for_padding_or_an_answer_that_has_ended():
    engine = engine_for()
    engine.sizes = replace(engine.sizes, few_rows=0)
    steps = sum(min(5, len(alone(engine, prompt, 6))) for prompt in prompts())
    beginnings = {prompt[: n + 1] for prompt in prompts() for n in range(len(prompt))}
    counts = tokens_computed(engine)
    engine.generate(prompts(), Decoding(6), ignore)
    assert sum(counts) == len(beginnings) + steps
    assert steps < 5 * len(prompts())


@pytest.mark.parametrize("penalty", [1.0, 1.05])
def test_guessed_tokens_save_passes_and_change_no_answer(penalty):
    """With few tokens to choose from, the model repeats itself, and so do its prompts."""
    engine, rng = engine_for(settings={"vocab_size": 12}), random.Random(0)
    engine.model.generation_config.update(eos_token_id=[12], repetition_penalty=penalty)
    asked = [tuple(rng.choices(range(3, 12), k=rng.randint(20, 30))) for _ in range(6)]
    expected = [text(alone(engine, prompt, 30)) for prompt in asked]
    counts, runs = tokens_computed(engine), []
    for few_rows in (0, 8):
        engine.sizes = Sizes(one_pass=64, block=7, cache=4000, slack=40, few_rows=few_rows)
        counts.clear()
        assert engine.generate(asked, Decoding(30), ignore) == expected
        runs.append(counts.copy())
    assert len(runs[1]) < len(runs[0])
    assert sum(runs[1]) > sum(runs[0]), "some guesses were wrong"


@pytest.mark.parametrize("model", ["llama", "an unlisted type"])
def test_a_shared_beginning_goes_through_the_model_once(model):
    engine = engine_for(*MODELS[model])
    counts = tokens_computed(engine)
    engine.generate([(*range(3, 103), last) for last in range(200, 220)], Decoding(1), ignore)
    assert sum(counts) == 100 + 20


def test_half_precision_passes_the_trial():
    engine = engine_for(settings={"initializer_range": 0.1}, dtype=torch.bfloat16)
    assert engine.sizes
    assert len(engine.generate(prompts(), Decoding(3), ignore)) == len(prompts())


@pytest.mark.parametrize("fault", ["differ from the model's own", "no such kernel"])
def test_a_tree_that_goes_wrong_on_a_device_is_not_used(monkeypatch, fault):
    def attend(step, layer, queries, states, scale):
        if "kernel" in fault:
            raise RuntimeError(fault)
        return states[1][:, None].expand_as(queries)

    expected = engine_for().generate(prompts(), Decoding(4), ignore)
    monkeypatch.setattr(Step, "attend", attend)
    engine = engine_for()
    assert fault in engine.failure
    assert engine.generate(prompts(), Decoding(4), ignore) == expected


def test_requests_spread_over_copies_come_back_in_order():
    one, spread = engine_for(), ParallelEngine([engine_for() for _ in range(3)])
    for asked in (prompts(), prompts()[:2]):
        expected = one.generate(asked, Decoding(4), ignore)
        assert spread.generate(asked, Decoding(4), ignore) == expected


def test_a_copy_that_lies_on_two_devices_answers_as_on_one(monkeypatch):
    """To accelerate, these are two devices, so it puts in the hooks that it would on cards."""
    # No tensor ever reports one of these devices, which accelerate's moving of weights relies on.
    monkeypatch.setattr("accelerate.hooks.set_module_tensor_to_device", lambda *_, **__: None)
    engine = engine_for()
    expected = engine.generate(prompts(), Decoding(4), ignore)
    (model,) = place_copies(engine.model, [["cpu:0", "cpu:1"]])
    assert model.model.layers[1]._hf_hook.execution_device == "cpu:1"
    spread = TorchEngine(model, tokenizer())
    assert spread.sizes
    assert spread.generate(prompts(), Decoding(4), ignore) == expected


@pytest.mark.parametrize(("model", "axis", "most"), [("llama", 1, 5), ("a window", 0, 2)])
def test_a_batch_that_does_not_fit_is_halved(model, axis, most):
    engine, done = engine_for(*MODELS[model]), []
    expected = engine.generate(prompts(), Decoding(4), ignore)

    def small_card(_, inputs):
        if inputs[0].shape[axis] > most:
            raise torch.OutOfMemoryError

    engine.model.get_input_embeddings().register_forward_pre_hook(small_card)
    assert engine.generate(prompts(), Decoding(4), done.append) == expected
    assert sum(done) == len(expected)


@pytest.mark.parametrize("model", ["llama", "a window"])
def test_a_nan_is_raised_and_not_decoded(model):
    engine = engine_for(*MODELS[model])
    engine.model.lm_head.weight.data[17] = torch.nan
    with pytest.raises(NotANumberError):
        engine.generate([(5, 6)], Decoding(2), ignore)
    with pytest.raises(NotANumberError):
        engine.likelihoods([Passage((5, 6), [1])], ignore)
