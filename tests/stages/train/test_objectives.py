import json
import math
from statistics import fmean

import pytest
import torch
from datasets import Dataset
from transformers import AutoModelForCausalLM, AutoTokenizer
from trl import DPOConfig, DPOTrainer, GRPOConfig, GRPOTrainer, SFTConfig, SFTTrainer

from tests.stages.train.rig import objective_for, take_gradients, token_rows, train
from xtrain_dagster.base.errors import UsageError
from xtrain_dagster.recipe.methods import DpoLoss

SUPERVISED = [
    {"train.method.kind": "full"},
    {"train.method.kind": "lora"},
    {"train.method.kind": "dora"},
    {"train.method.kind": "cpt"},
    {"train.method.kind": "cpt", "train.method.adapter.r": 16},
    {"train.method.kind": "qlora"},
    {"train.method.kind": "qlora", "train.method.quant_bits": 8},
]
STARTS_WITH_A_SPACE = {
    "train.method.rewards": [{"name": "regex", "pattern": "^ "}],
    "train.method.max_completion_tokens": 2,
}


@pytest.fixture(autouse=True)
def _trl_reports_to_nobody(monkeypatch):
    monkeypatch.setattr("trl.trainer.base_trainer.send_telemetry", lambda *_, **__: None)


def stock(bench, config, **settings):
    """A trainer's arguments, with TRL's own choices for all that decides the loss."""
    arguments = config(
        output_dir=str(bench.folder / "trl"),
        use_cpu=True,
        bf16=False,
        report_to="none",
        activation_checkpointing=False,
        **settings,
    )
    return {"args": arguments, "processing_class": AutoTokenizer.from_pretrained(bench.model)}


def fresh_model(bench):
    return AutoModelForCausalLM.from_pretrained(bench.model)


def disturb(learner):
    """Move the weights off the reference's, and give a plain model that has the same ones."""
    torch.manual_seed(1)
    for weight in learner.trained.values():
        weight.data += 0.01 * torch.randn_like(weight)
    twin = type(learner.base)(type(learner.base.config).from_pretrained(learner.base.name_or_path))
    twin.load_state_dict(learner.base.state_dict())
    return twin


def reply_score(model, prompt, reply):
    ids = torch.tensor(prompt + reply)
    scores = model(ids[None]).logits[0, :-1].log_softmax(-1).gather(1, ids[1:, None])
    return scores[len(prompt) - 1 :, 0]


def assert_same_step(objective, learner, rows, loss, twin):
    loss.backward()
    measured = objective.measure(rows, 0, torch.Tensor.backward)
    assert measured.loss == pytest.approx(loss.item(), rel=1e-4)
    expected = take_gradients(twin)
    scale = max(each.abs().max() for each in expected.values())
    torch.testing.assert_close(
        take_gradients(learner.model), expected, rtol=1e-3, atol=1e-4 * scale
    )


@pytest.mark.parametrize("changes", SUPERVISED, ids=lambda changes: str([*changes.values()]))
def test_a_supervised_method_starts_at_trls_loss_and_lowers_it(bench, changes):
    rows = token_rows(bench.model, changes["train.method.kind"], 8)
    run = train(bench, changes | {"train.schedule.epochs": 20}, rows)
    labelled = [
        {"input_ids": ids, "labels": [i if m else -100 for i, m in zip(ids, mask, strict=True)]}
        for ids, mask in ((row["input_ids"], row["loss_mask"]) for row in rows)
    ]
    data = Dataset.from_list(labelled)
    trainer = SFTTrainer(fresh_model(bench), train_dataset=data, **stock(bench, SFTConfig))
    expected = trainer.compute_loss(trainer.model, trainer.data_collator(labelled)).item()
    quantized = changes["train.method.kind"] == "qlora"
    assert run.curve()[0] == pytest.approx(expected, rel=0.03 if quantized else 1e-6)
    assert (run.curve()[0] != pytest.approx(expected, rel=1e-5)) == quantized
    assert run.curve()[-1] < 0.6 * run.curve()[0]
    assert run.metrics["path"] == "fast"


@pytest.mark.parametrize("family", ["qwen3_moe", "qwen3_5_moe"])
def test_a_mixture_of_experts_learns(bench_of, family):
    losses = train(bench_of(family), {"train.schedule.epochs": 8}).curve()
    assert losses[-1] < 0.6 * losses[0]


@pytest.mark.parametrize("adapter", [{}, {"train.method.adapter.r": 8}], ids=["full", "adapter"])
@pytest.mark.parametrize(("kind", "first"), [("dpo", math.log(2)), ("kto", 0.5), ("orpo", None)])
def test_a_preference_method_widens_its_margin(bench, kind, first, adapter):
    changes = {"train.method.kind": kind, "train.method.beta": 1.0, "train.optimizer.lr": 0.003}
    rows = token_rows(bench.model, kind, 8)
    run = train(bench, changes | adapter | {"train.schedule.epochs": 10}, rows)
    assert run.curve("margin")[-1] > run.curve("margin")[0] + 1
    assert run.curve()[-1] < run.curve()[0]
    assert (run.path / ("adapter" if adapter else "model")).is_dir()
    if first:
        assert run.curve()[0] == pytest.approx(first, abs=1e-5)


@pytest.mark.parametrize("loss_type", DpoLoss.__args__)
def test_dpo_takes_the_step_that_trl_takes(bench, loss_type):
    rows = token_rows(bench.model, "dpo", 6)
    changes = {"train.method.kind": "dpo", "train.method.loss_type": loss_type}
    objective, learner = objective_for(bench, changes, rows)
    twin, data = (
        disturb(learner),
        Dataset.from_list([{"prompt": "a", "chosen": " b", "rejected": " c"}]),
    )
    settings = stock(bench, DPOConfig, loss_type=[loss_type])
    trainer = DPOTrainer(twin, fresh_model(bench), train_dataset=data, **settings)
    loss = trainer.compute_loss(twin, trainer.data_collator(rows))
    assert_same_step(objective, learner, rows, loss, twin)


def test_orpo_takes_the_step_of_the_sum_done_by_hand(bench):
    rows = token_rows(bench.model, "orpo", 6)
    objective, learner = objective_for(bench, {"train.method.kind": "orpo"}, rows)
    twin = disturb(learner)

    def log_odds(row, side):
        mean = reply_score(twin, row["prompt_ids"], row[side]).mean()
        return mean - torch.log(1 - mean.exp())

    gaps = torch.stack(
        [log_odds(row, "chosen_ids") - log_odds(row, "rejected_ids") for row in rows]
    )
    texts = [row["prompt_ids"] + row["chosen_ids"] for row in rows]
    supervised = -torch.cat([reply_score(twin, ids[:1], ids[1:]) for ids in texts]).mean()
    assert_same_step(objective, learner, rows, supervised - 0.1 * gaps.sigmoid().log().mean(), twin)


def test_kto_takes_the_step_of_the_sum_done_by_hand(bench):
    rows = token_rows(bench.model, "kto", 8)
    objective, learner = objective_for(bench, {"train.method.kind": "kto"}, rows)
    twin, start = disturb(learner), fresh_model(bench).requires_grad_(False)

    def gain(row, source):
        pair = (row["prompt_ids"], source["completion_ids"])
        return reply_score(twin, *pair).sum() - reply_score(start, *pair).sum()

    baseline = max(0, fmean(gain(row, rows[n - 1]).item() for n, row in enumerate(rows)))
    values = [(gain(row, row) - baseline) * (1 if row["label"] else -1) for row in rows]
    loss = (1 - torch.sigmoid(0.1 * torch.stack(values))).mean()
    assert_same_step(objective, learner, rows, loss, twin)


@pytest.mark.parametrize(
    "changes",
    [
        {"train.method.kind": "grpo", "train.method.adapter.r": 8},
        {"train.method.kind": "gspo", "train.optimizer.lr": 0.003},
    ],
    ids=["grpo", "gspo"],
)
def test_a_reinforcement_method_raises_its_reward(bench, changes):
    batch = {"train.batch.per_device": 64, "train.method.num_generations": 16}
    rewards = train(bench, changes | STARTS_WITH_A_SPACE | batch | {"train.schedule.epochs": 5})
    assert fmean(rewards.curve("reward")[-3:]) > fmean(rewards.curve("reward")[:3]) + 0.3


def sampled(bench, changes):
    """An objective, and replies of uneven lengths and advantages."""
    rows = token_rows(bench.model, "grpo", 2)
    settings = STARTS_WITH_A_SPACE | {"train.method.max_completion_tokens": 5} | changes
    objective, learner = objective_for(bench, settings, rows)
    twin = disturb(learner)
    replies = objective.sample(rows, range(len(rows)))
    replies["completion_mask"] = (torch.arange(5) <= torch.arange(8)[:, None] % 5).long()
    replies["num_items_in_batch"] = replies["completion_mask"].sum()
    replies["advantages"] = torch.tensor([1.5, -0.5, -0.5, -0.5, -1.0, 1.0, 1.0, -1.0])
    return objective, learner, twin, replies


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("grpo", {"beta": 0.04}),
        ("gspo", {"importance_sampling_level": "sequence", "loss_type": "grpo"}),
    ],
)
def test_a_reinforcement_method_takes_the_step_that_trl_takes(bench, kind, settings):
    objective, learner, twin, replies = sampled(bench, {"train.method.kind": kind})
    data, config = Dataset.from_list([{"prompt": "a"}]), stock(bench, GRPOConfig, **settings)
    twin.config.name_or_path = str(bench.model)
    trainer = GRPOTrainer(twin, lambda **_: [], train_dataset=data, **config)
    trainer.current_gradient_accumulation_steps = 1
    inputs = dict(replies)
    if trainer.ref_model:
        parts = [(replies[f"prompt_{n}"], replies[f"completion_{n}"]) for n in ("ids", "mask")]
        whole = [torch.cat(pair, dim=1) for pair in parts]
        scored = trainer._get_per_token_logps_and_entropies(trainer.ref_model, *whole, 5)
        inputs["ref_per_token_logps"] = scored[0].detach()
    loss = trainer.compute_loss(twin, inputs)
    loss.backward()
    assert objective.learn(replies, torch.Tensor.backward) == pytest.approx(loss.item(), abs=1e-6)
    torch.testing.assert_close(
        take_gradients(learner.model), take_gradients(twin), rtol=1e-3, atol=1e-5
    )


def test_grpo_weighs_a_reply_by_its_length_and_gspo_does_not(bench):
    grpo, *_, replies = sampled(bench, {"train.method.kind": "grpo", "train.method.kl_coef": 0})
    gspo, *_ = sampled(bench, {"train.method.kind": "gspo"})
    lengths, advantages = replies["completion_mask"].sum(1), replies["advantages"]
    by_length = -(advantages * lengths).sum() / lengths.sum()
    assert abs(by_length) > 0.1
    assert grpo.learn(replies, torch.Tensor.backward) == pytest.approx(by_length.item())
    assert gspo.learn(replies, torch.Tensor.backward) == pytest.approx(0, abs=1e-6)


def test_gspo_takes_one_importance_ratio_for_a_whole_reply(bench):
    """Two tokens that drifted in opposite directions cancel for GSPO, and are clipped for GRPO."""
    losses = {}
    for kind, extra in {"gspo": {}, "grpo": {"train.method.kl_coef": 0}}.items():
        objective, _, twin, replies = sampled(bench, {"train.method.kind": kind} | extra)
        replies = {name: each[1:2] if each.ndim else each for name, each in replies.items()}
        replies |= {"advantages": torch.ones(1), "num_items_in_batch": torch.tensor(2)}
        prompt = replies["prompt_ids"][replies["prompt_mask"].bool()].tolist()
        now = reply_score(twin, prompt, replies["completion_ids"][0].tolist()).detach()
        replies["old_per_token_logps"] = (now + torch.tensor([0.5, -0.5, 0, 0, 0]))[None]
        losses[kind] = objective.learn(replies, torch.Tensor.backward)
    assert losses == pytest.approx({"gspo": -1, "grpo": -(math.exp(-0.5) + 1.2) / 2}, rel=1e-4)


def test_groups_of_equal_rewards_are_reported(bench):
    changes = {"train.method.kind": "gspo", "train.method.max_completion_tokens": 2}
    run = train(bench, changes | {"train.schedule.max_steps": 2})
    assert "In 100% of the groups every reply got the same reward" in run.notices


def test_rows_without_answers_stop_a_reward_that_compares_with_one(bench):
    rows = [row | {"answer": ""} for row in token_rows(bench.model, "grpo")]
    with pytest.raises(UsageError, match="no reward could score row row0x"):
        train(bench, {"train.method.kind": "grpo", "train.method.max_completion_tokens": 2}, rows)


def test_the_users_reward_gets_trls_arguments_and_its_weight(bench):
    bench.recipe()
    (bench.folder / "recipes" / "own_rewards.py").write_text(
        "import json\n"
        "def seven(prompts, completions, completion_ids, answer, **_):\n"
        "    json.dump([prompts[0], completions[0], answer[0]], open('seen.json', 'w'))\n"
        "    return [7] * len(completions)\n"
    )
    rewards = [{"name": "own_rewards:seven", "weight": 0.5}, {"name": "regex", "pattern": ".*"}]
    changes = {"train.method.kind": "gspo", "train.method.rewards": rewards}
    rows = token_rows(bench.model, "gspo", 1)
    run = train(bench, changes | {"train.method.max_completion_tokens": 2}, rows)
    prompt, completion, answer = json.loads((bench.folder / "seen.json").read_text())
    assert run.curve("reward") == [4.5] * 3
    assert (prompt, answer) == (json.loads(rows[0]["messages"]), rows[0]["answer"])
    assert completion[0]["role"] == "assistant"
