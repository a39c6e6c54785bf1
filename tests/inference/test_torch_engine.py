import random

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.tiny import build_model
from xtrain_dagster.inference.engine import Decoding, NotANumberError, ParallelEngine, Passage
from xtrain_dagster.inference.torch_engine import TorchEngine

ARCHITECTURES = {
    "llama": {},
    "qwen3": {},
    "mistral": {"sliding_window": 8},
    "gpt2": {"max_position_embeddings": 128},
}


def engine_for(folder):
    model = AutoModelForCausalLM.from_pretrained(folder)
    tokenizer = AutoTokenizer.from_pretrained(folder)
    model.generation_config.eos_token_id = [tokenizer.eos_token_id]
    engine = TorchEngine(model, tokenizer)
    engine.batch_tokens = 500
    return engine


@pytest.fixture(scope="module", params=ARCHITECTURES)
def engine(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    settings = {"initializer_range": 0.3, **ARCHITECTURES[request.param]}
    return engine_for(build_model(folder, request.param, **settings))


def prompts():
    """Uneven lengths: a group with a long shared beginning, some with a short one, and a twin."""
    rng = random.Random(0)
    draw = lambda count: tuple(rng.randrange(3, 300) for _ in range(count))  # noqa: E731
    start = draw(40)
    rows = [start[:shared] + draw(rng.randint(1, 12)) for shared in [40] * 11 + [3] * 5]
    return [*rows, rows[0]]


def ignore(_):
    pass


def test_batched_answers_equal_those_of_each_prompt_alone(engine):
    def alone(prompt):
        ids = torch.tensor([prompt])
        tokens = engine.model.generate(
            ids, attention_mask=torch.ones_like(ids), max_new_tokens=6, do_sample=False
        )
        return engine.tokenizer.decode(tokens[0, len(prompt) :], skip_special_tokens=True)

    done = []
    answers = engine.generate(prompts(), Decoding(6), done.append)
    assert answers == [alone(prompt) for prompt in prompts()]
    assert len(set(answers)) > 5
    assert sum(done) == len(answers) > len(done)


def test_batched_likelihoods_equal_the_models_own_loss(engine):
    passages = [
        Passage(row, range(len(row) - 1 - n % 2, len(row))) for n, row in enumerate(prompts())
    ]
    passages.append(Passage((*passages[0].tokens[:-1], 7), passages[0].targets))
    for (tokens, targets), found in zip(
        passages, engine.likelihoods(passages, ignore), strict=True
    ):
        labels = torch.tensor([[t if n in targets else -100 for n, t in enumerate(tokens)]])
        loss = engine.model(torch.tensor([tokens]), labels=labels).loss.item()
        assert found.log_probability == pytest.approx(-loss * len(targets), abs=1e-3)


def test_requests_spread_over_copies_come_back_in_order(tiny_model):
    one, spread = engine_for(tiny_model), ParallelEngine([engine_for(tiny_model) for _ in range(3)])
    for asked in (prompts(), prompts()[:2]):
        assert spread.generate(asked, Decoding(4), ignore) == one.generate(
            asked, Decoding(4), ignore
        )


def test_a_batch_that_does_not_fit_is_halved(tiny_model):
    engine = engine_for(tiny_model)
    expected = engine.generate(prompts(), Decoding(4), ignore)

    def small_card(_, inputs):
        if len(inputs[0]) > 2:
            raise torch.OutOfMemoryError

    engine.model.get_input_embeddings().register_forward_pre_hook(small_card)
    assert engine.generate(prompts(), Decoding(4), ignore) == expected


def test_a_nan_is_raised_and_not_decoded(tiny_model):
    engine = engine_for(tiny_model)
    engine.model.model.norm.weight.data[0] = torch.nan
    with pytest.raises(NotANumberError):
        engine.generate([(5, 6)], Decoding(2), ignore)
    with pytest.raises(NotANumberError):
        engine.likelihoods([Passage((5, 6), [1])], ignore)


def test_a_shared_beginning_goes_through_the_model_once(tiny_model):
    engine, seen = engine_for(tiny_model), []
    layer = engine.model.get_input_embeddings()
    layer.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0].numel()))
    engine.generate([(*range(3, 103), last) for last in range(200, 220)], Decoding(1), ignore)
    assert sum(seen) == 100 + 20
