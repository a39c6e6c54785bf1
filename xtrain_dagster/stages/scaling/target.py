"""What to train for a given amount of compute, and the loss to expect."""

import math
from dataclasses import dataclass, field
from typing import Literal

import numpy as np

from xtrain_dagster.base.device import Device
from xtrain_dagster.base.errors import UsageError
from xtrain_dagster.base.record import Record
from xtrain_dagster.stages.scaling.bootstrap import Interval, interval
from xtrain_dagster.stages.scaling.config import SEQ_LEN, Experiment
from xtrain_dagster.stages.scaling.family import ROUNDING, Family, SharedTraining
from xtrain_dagster.stages.scaling.fit import Fit
from xtrain_dagster.stages.scaling.isoflop import LARGEST_LOG
from xtrain_dagster.stages.scaling.ledger import StudyRecord
from xtrain_dagster.stages.scaling.runs import comparable
from xtrain_dagster.stages.scaling.study import Study
from xtrain_dagster.telemetry.hardware import peak_tflops

Method = Literal["parametric", "parabola", "min_point"]

UTILIZATION = 0.35
"""The share of an MI300X's peak that hours are taken to give. It is an assumption."""
TIME_MARGIN = 3
FAR = 100
"""Beyond this many times the largest budget, a prediction gets a warning."""


class Prediction(Record):
    parameters: float
    tokens: float
    predicted_loss: float
    intervals: dict[str, Interval | None]


class ReadyConfig(Record):
    """The family's nearest model, with the tokens that spend the same compute."""

    config: Experiment
    unique_id: str
    parameters: int
    tokens: int
    predicted_loss: float
    interval: Interval | None


class Target(Prediction):
    flops: float
    method: Method
    estimates: dict[Method, Prediction]
    ready: ReadyConfig | None
    warnings: tuple[str, ...]


@dataclass(frozen=True)
class ConfigTemplate:
    """What a ready config is modelled on."""

    models: Family = field(default_factory=Family)
    training: SharedTraining = field(default_factory=SharedTraining)
    flops_per_second: float | None = None
    corpus_tokens: int | None = None


def mi300x_flops_per_second(utilization: float) -> float:
    peak = peak_tflops(Device(kind="rocm", name="MI300X"), "bfloat16")
    assert peak is not None, "the table of peaks has this card"
    return peak * 1e12 * utilization


def template_of(record: StudyRecord, study: Study | None) -> ConfigTemplate:
    """The study's own family or, where it lays nothing out, that of its largest run."""
    largest, status = max(comparable(record), key=lambda pair: pair[0].training_config.flops)
    config = largest.training_config
    models, training = Family.like(config.architecture_config), SharedTraining.like(config)
    if study and study.compute_budgets and study.models.vocab_size == models.vocab_size:
        models, training = study.models, study.training
    pace = config.flops / max(status.used_runtime_seconds, 1)
    return ConfigTemplate(models, training, pace, largest.corpus.train_tokens)


def plan_target(fit: Fit, flops: float, method: Method, template: ConfigTemplate) -> Target:
    estimates = _estimates(fit, flops)
    if method not in estimates:
        others = f" Try --method {next(iter(estimates))}." if estimates else " Add runs."
        raise UsageError(f"The {method} fit gives no best size for {flops:.3g} FLOPs.{others}")
    chosen, ready, warnings = estimates[method], None, []
    if (reach := flops / fit.runs[-1].compute_budget) > FAR:
        warnings.append(f"The target is {reach:,.0f} times the largest budget that was run.")
    try:
        ready = _ready(fit, flops, chosen.parameters, template)
    except UsageError as error:
        warnings.append(f"There is no ready config: {error}")
    if ready and not 1 / 2 < ready.parameters / chosen.parameters < 2:
        warnings.append(
            f"The ready config has {ready.parameters:,} parameters, because the family of models "
            "has none nearer to the best size."
        )
    if ready and template.corpus_tokens and ready.tokens > template.corpus_tokens:
        warnings.append(
            f"The ready config needs {ready.tokens:,} tokens, and the study's corpus has "
            f"{template.corpus_tokens:,}."
        )
    return Target(
        **dict(chosen),
        flops=flops,
        method=method,
        estimates=estimates,
        ready=ready,
        warnings=tuple(warnings),
    )


def _estimates(fit: Fit, flops: float) -> dict[Method, Prediction]:
    """Whichever fit gives the size, only the parametric one can give a loss."""
    law, estimates = fit.parametric, {}
    sizes: dict[Method, tuple[float | None, list[float]]] = {
        "parametric": (law.best_size(flops), [d.best_size(flops) or math.nan for d in law.draws])
    }
    methods: tuple[Method, ...] = ("parabola", "min_point")
    for method in methods:
        if power := getattr(fit.isoflop, method, None):
            logs = [math.log(k) + a * math.log(flops) for a, k in power.draws]
            drawn = np.exp(np.clip(logs, -LARGEST_LOG, LARGEST_LOG)).tolist()
            sizes[method] = power.parameters(flops), drawn
    for method, (size, drawn) in sizes.items():
        if size and 1 < size < flops / 6:
            tokens = flops / 6 / size
            estimates[method] = Prediction(
                parameters=size,
                tokens=tokens,
                predicted_loss=law.loss(size, tokens),
                intervals={
                    "parameters": interval(drawn),
                    "tokens": interval([flops / 6 / each for each in drawn]),
                    "predicted_loss": interval([draw.loss(size, tokens) for draw in law.draws]),
                },
            )
    return estimates


def _ready(fit: Fit, flops: float, size: float, template: ConfigTemplate) -> ReadyConfig:
    model, training = template.models.member(template.models.heads_near(size)), template.training
    pace = template.flops_per_second or mi300x_flops_per_second(UTILIZATION)
    limit = float(math.ceil(max(60, TIME_MARGIN * flops / pace)))
    # A short run validates less often, so that whole steps can come close to its tokens.
    steps = flops / 6 / model.parameters / (SEQ_LEN * training.train_batch_size)
    n_evals = max(1, min(training.n_evals, int(2 * ROUNDING * steps)))
    training = training.model_copy(update={"max_runtime_seconds": limit, "n_evals": n_evals})
    config, law = training.experiment(model, flops), fit.parametric
    tokens = config.total_train_tokens
    return ReadyConfig(
        config=config,
        unique_id=config.unique_id,
        parameters=model.parameters,
        tokens=tokens,
        predicted_loss=law.loss(model.parameters, tokens),
        interval=interval([draw.loss(model.parameters, tokens) for draw in law.draws]),
    )
