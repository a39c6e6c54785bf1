"""The next values to try. They follow from the trials so far, so a kill changes none of them."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import optuna
from optuna import distributions
from optuna.trial import FrozenTrial, TrialState, create_trial
from pydantic import JsonValue

from xtrain_dagster.apps.sweeps.space import Range, Search
from xtrain_dagster.base.hashing import hash_value
from xtrain_dagster.pipeline.pruning import by_quarter
from xtrain_dagster.pipeline.trial import Trial, Values

RANDOM_BEFORE_TPE = 4
"""Optuna's own ten would be the whole budget of most fine-tuning searches."""
MOST_DRAWS = 200


def propose(search: Search, trials: Sequence[Trial]) -> Values | None:
    """None when nothing is left that has not been tried."""
    tried = [trial.values for trial in trials]
    candidates = _grid(search) if search.method == "grid" else _draws(search, trials)
    return next((values for values in candidates if values not in tried), None)


def _grid(search: Search) -> Iterator[Values]:
    """From the middle of the lists outwards, so that an extreme value has rivals to lose to."""
    lists = [domain for domain in search.space.values() if isinstance(domain, list)]

    def distance(places: tuple[int, ...]) -> float:
        return sum(
            abs((at + 0.5) / len(each) - 0.5) for at, each in zip(places, lists, strict=True)
        )

    points = itertools.product(*(range(len(each)) for each in lists))
    for places in sorted(points, key=lambda places: round(distance(places), 9)):
        yield {name: each[at] for name, each, at in zip(search.space, lists, places, strict=True)}


def _draws(search: Search, trials: Sequence[Trial]) -> Iterator[Values]:
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    space = {name: _distribution(domain) for name, domain in search.space.items()}
    seed = int(hash_value([search.seed, len(trials)])[:8], 16)
    studies = []
    if search.method == "tpe":
        sampler = optuna.samplers.TPESampler(seed=seed, n_startup_trials=RANDOM_BEFORE_TPE)
        studies.append(optuna.create_study(sampler=sampler))
        studies[0].add_trials(_frozen(trial, search, space) for trial in trials)
    # In a small space, a sampler soon offers what has been tried.
    studies += [optuna.create_study(sampler=optuna.samplers.RandomSampler(seed))] * MOST_DRAWS
    for study in studies:
        drawn = study.ask(space).params
        yield {
            name: drawn[name] if isinstance(domain, Range) else domain[drawn[name]]
            for name, domain in search.space.items()
        }


def _distribution(domain: list[JsonValue] | Range) -> distributions.BaseDistribution:
    if isinstance(domain, list):  # By position, because a choice may itself be a list.
        return distributions.CategoricalDistribution(range(len(domain)))
    if isinstance(domain.low, int) and isinstance(domain.high, int):
        return distributions.IntDistribution(domain.low, domain.high, log=domain.log)
    return distributions.FloatDistribution(domain.low, domain.high, log=domain.log)


def _frozen(
    trial: Trial, search: Search, space: dict[str, distributions.BaseDistribution]
) -> FrozenTrial:
    """A failed trial counts as pruned, or TPE would learn nothing from it and go there again."""
    params: dict[str, Any] = {
        name: trial.values[name] if isinstance(domain, Range) else domain.index(trial.values[name])
        for name, domain in search.space.items()
    }
    return create_trial(
        state=TrialState.COMPLETE if trial.state == "complete" else TrialState.PRUNED,
        value=trial.loss,
        params=params,
        distributions=space,
        intermediate_values=by_quarter(trial.curve),
    )
