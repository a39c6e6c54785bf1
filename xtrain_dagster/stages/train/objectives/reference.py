"""The starting model's log-probability of each reply, computed once before training."""

from collections.abc import Callable, Iterator

import numpy as np
import torch

from xtrain_dagster.base.files import replacing
from xtrain_dagster.stages.train.batches import TokenRow, in_batches
from xtrain_dagster.stages.train.forward import Targets, by_row
from xtrain_dagster.stages.train.objectives.objective import Setup

REFERENCE = "reference-v1.npz"


def reference_scores(
    setup: Setup, replies: Callable[[TokenRow], list[Targets]]
) -> dict[str, list[float]]:
    """By row id, for each of the row's `replies`. With these, training needs no second model."""
    saved, group = setup.state / REFERENCE, setup.path.learner.group
    if not group.any(not saved.exists()):
        with np.load(saved) as arrays:
            return dict(zip(arrays["ids"].tolist(), arrays["scores"].tolist(), strict=True))
    path, scores = setup.path, dict[str, list[float]]()
    path.learner.model.eval()
    for batch in _rows_in_use(setup):
        rows = [row for row in batch if row["id"] not in scores]
        if not rows:
            continue
        targets = [reply for row in rows for reply in replies(row)]
        totals = np.zeros(len(targets), dtype=np.float32)
        with torch.no_grad():
            for indices, counts in path.learner.spread.turns(path.own_batches(targets), [0]):
                part = [targets[index] for index in indices]
                each = by_row(path.log_probabilities(part), part)
                if counts:
                    totals[indices] = [reply.sum().item() for reply in each]
        totals = np.sum(group.gather(totals), axis=0)
        ids = [row["id"] for row in rows]
        scores.update(zip(ids, totals.reshape(len(rows), -1).tolist(), strict=True))
        setup.reporter.progress(len(scores), None, "rows scored by the reference model")
    path.learner.model.train()
    if group.leads:
        with replacing(saved) as file:
            np.savez(file, ids=list(scores), scores=np.array([*scores.values()], dtype=np.float32))
    return scores


def _rows_in_use(setup: Setup) -> Iterator[list[TokenRow]]:
    yield from map(setup.steps.rows, range(setup.steps.total))
    if setup.validation:
        yield from in_batches(setup.validation, setup.steps.size)
