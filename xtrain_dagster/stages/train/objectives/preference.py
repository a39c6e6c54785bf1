"""DPO, ORPO and KTO: TRL's losses, on the log-probabilities that the model's path gives."""

from collections.abc import Iterator
from typing import Any

import pyarrow as pa
import torch
from trl import DPOConfig, DPOTrainer, KTOConfig, KTOTrainer

from xtrain_dagster.recipe.methods import Dpo, Kto, Orpo
from xtrain_dagster.stages.train.batches import TokenRow, split_by_cost
from xtrain_dagster.stages.train.forward import ModelPath, Targets, by_row
from xtrain_dagster.stages.train.objectives.objective import Backward, Measured, Setup, Tally
from xtrain_dagster.stages.train.objectives.reference import reference_scores
from xtrain_dagster.stages.train.objectives.trainers import make_trainer, model_on, take_figures

FIGURES = {"margin": "rewards/margins", "accuracy": "rewards/accuracies", "kl": "kl"}
_SCORED_ALREADY: dict[str, Any] = {"precompute_ref_log_probs": True, "max_length": None}

Turns = Iterator[tuple[list[TokenRow], bool]]


class DirectPreference:
    def __init__(self, setup: Setup) -> None:
        method = setup.file.recipe.train.method
        assert isinstance(method, Dpo)
        settings = {"beta": method.beta, "loss_type": [method.loss_type]} | _SCORED_ALREADY
        self.path, self.trainer = setup.path, make_trainer(DPOTrainer, DPOConfig, setup, settings)
        self.reference = reference_scores(setup, _both_replies)

    def measure(self, rows: list[TokenRow], step: int, backward: Backward | None) -> Measured:
        names = ("ref_chosen_logps", "ref_rejected_logps")
        scored = [row | dict(zip(names, self.reference[row["id"]], strict=True)) for row in rows]
        turns = _pair_turns(self.path, scored)
        return _mean_over_rows(self.path, self.trainer, turns, len(rows), backward)


class Feedback:
    """KTO. Each `per_device` rows estimate a baseline, from replies to other prompts."""

    def __init__(self, setup: Setup) -> None:
        method, self.size = setup.file.recipe.train.method, setup.file.recipe.train.batch.per_device
        assert isinstance(method, Kto)
        settings = {"beta": method.beta, "per_device_train_batch_size": self.size} | _SCORED_ALREADY
        self.path, self.trainer = setup.path, make_trainer(KTOTrainer, KTOConfig, setup, settings)
        self.seq_len = setup.file.recipe.data.seq_len
        self.other_replies = _previous_replies(setup.steps.table)
        if setup.validation:
            self.other_replies |= _previous_replies(setup.validation)
        self.reference = reference_scores(setup, self._own_and_other_reply)

    def measure(self, rows: list[TokenRow], step: int, backward: Backward | None) -> Measured:
        scored = [
            row
            | dict(zip(("ref_logps", "ref_KL_logps"), self.reference[row["id"]], strict=True))
            | {"KL_completion_ids": self._other_reply(row)}
            for row in rows
        ]
        batches = [scored[start : start + self.size] for start in range(0, len(rows), self.size)]
        learner = self.path.learner
        mine = [batches[at] for at in learner.group.share([*map(_tokens, batches)])]
        turns = learner.spread.turns(mine, scored[:1])
        return _mean_over_rows(self.path, self.trainer, turns, len(rows), backward)

    def _other_reply(self, row: TokenRow) -> list[int]:
        room = max(1, self.seq_len - len(row["prompt_ids"]))
        return self.other_replies[row["id"]].as_py()[:room]

    def _own_and_other_reply(self, row: TokenRow) -> list[Targets]:
        replies = (row["completion_ids"], self._other_reply(row))
        return [Targets.of_reply(row["prompt_ids"], reply) for reply in replies]


class OddsRatio:
    """ORPO. As in TRL, its supervised term covers the prompt as well as the chosen reply."""

    def __init__(self, setup: Setup) -> None:
        from trl.experimental.orpo import ORPOConfig, ORPOTrainer

        method = setup.file.recipe.train.method
        assert isinstance(method, Orpo)
        self.path = setup.path
        self.trainer = make_trainer(ORPOTrainer, ORPOConfig, setup, {"beta": method.beta})

    def measure(self, rows: list[TokenRow], step: int, backward: Backward | None) -> Measured:
        supervised = sum(len(row["prompt_ids"]) + len(row["chosen_ids"]) - 1 for row in rows)
        tally = Tally()
        for batch, counts in _pair_turns(self.path, rows):
            whole = [Targets.of_reply([], row["prompt_ids"] + row["chosen_ids"]) for row in batch]
            targets = whole + [_both_replies(row)[1] for row in batch]
            scores = by_row(self.path.log_probabilities(targets), targets)
            pairs = zip(scores, batch, strict=False)
            chosen = torch.stack([each[-len(row["chosen_ids"]) :].mean() for each, row in pairs])
            rejected = torch.stack([each.mean() for each in scores[len(batch) :]])
            odds, won, lost, *_ = self.trainer.odds_ratio_loss(chosen, rejected)
            loss = -torch.cat(scores[: len(batch)]).sum() / supervised - odds.sum() / len(rows)
            if backward:
                backward((loss + self.path.penalty * len(batch) / len(rows)) * counts)
            if counts:
                margin, accuracy = (won - lost).mean().item(), (won > lost).float().mean().item()
                figures = {"margin": margin, "accuracy": accuracy}
                tally.add(loss.item(), _tokens(batch), figures, len(batch))
        return tally.over(self.path.learner.group, len(rows))


def _mean_over_rows(
    path: ModelPath, trainer: Any, turns: Turns, count: int, backward: Backward | None
) -> Measured:
    tally = Tally()
    for batch, counts in turns:
        inputs = trainer._prepare_inputs(trainer.data_collator(batch))
        loss, share = trainer.compute_loss(model_on(path), inputs), counts * len(batch) / count
        if backward:
            backward((loss + path.penalty) * share)
        figures = take_figures(trainer, FIGURES)
        if counts:
            tally.add(loss.item() * share, _tokens(batch), figures, len(batch))
    return tally.over(path.learner.group, count)


def _both_replies(row: TokenRow) -> list[Targets]:
    replies = (row["chosen_ids"], row["rejected_ids"])
    return [Targets.of_reply(row["prompt_ids"], reply) for reply in replies]


def _pair_turns(path: ModelPath, rows: list[TokenRow]) -> Turns:
    learner = path.learner
    mine = [rows[at] for at in learner.group.share([_tokens([row]) for row in rows])]
    mine.sort(key=lambda row: _tokens([row]))
    runs = split_by_cost([_tokens([row]) for row in mine], learner.tuning.micro_batch_tokens)
    return learner.spread.turns([mine[run.start : run.stop] for run in runs if run], rows[:1])


def _tokens(rows: list[TokenRow]) -> int:
    """Each reply with its prompt."""
    return sum(
        len(row["prompt_ids"]) + len(row[reply])
        for row in rows
        for reply in ("chosen_ids", "rejected_ids", "completion_ids")
        if reply in row
    )


def _previous_replies(table: pa.Table) -> dict[str, pa.ListScalar]:
    replies = list(table["completion_ids"])
    return dict(zip(table["id"].to_pylist(), replies[-1:] + replies[:-1], strict=True))
