"""Cross-entropy on the trained tokens: full, lora, qlora, dora and cpt."""

from dataclasses import dataclass

import torch

from xtrain_dagster.stages.train.batches import TokenRow
from xtrain_dagster.stages.train.forward import ModelPath, Targets
from xtrain_dagster.stages.train.objectives.objective import Backward, Measured, Setup


@dataclass(frozen=True)
class Supervised:
    path: ModelPath

    def measure(self, rows: list[TokenRow], step: int, backward: Backward | None) -> Measured:
        targets = [Targets.of(row["input_ids"], row["loss_mask"]) for row in rows]
        count = sum(len(row.tokens) for row in targets)
        learner, batches = self.path.learner, self.path.own_batches(targets)
        total, passes = torch.zeros((), device=learner.device), learner.group.sum(len(batches))
        for batch, counts in learner.spread.turns(batches, [0]):
            loss = -self.path.total_log_probability([targets[index] for index in batch]) / count
            if backward:
                backward((loss + self.path.penalty / passes) * counts)
            total += loss.detach() * counts
        tokens = sum(len(row["input_ids"]) for row in rows)
        return Measured(learner.group.sum(total.item()), count, tokens)


def make(setup: Setup) -> Supervised:
    return Supervised(setup.path)
