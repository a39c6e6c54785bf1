"""Made-up scores, for the gate's rules alone."""

from xtrain_dagster.recipe.evaluation import Regression
from xtrain_dagster.stages.data.eval_sets.items import Task
from xtrain_dagster.stages.evaluate.gate import Rival, assess
from xtrain_dagster.stages.evaluate.rules import Rules
from xtrain_dagster.stages.evaluate.scores import ModelScores, TaskScores


def task(name="intent", items=450, **fields):
    fields = {"source": "suite", "metric": "exact_match", **fields}
    return Task(name=name, items=items, fingerprint="items", **fields)


def loss_task(name="validation_loss", source="validation", items=40):
    return task(name, items, source=source, metric="loss", unit="loss", higher_is_better=False)


def marks(values, weights=None, answers=()):
    weights = weights or [1] * len(values)
    return TaskScores(fingerprint="items", values=values, weights=weights, answers=answers)


def right(count, items=450, start=0):
    return marks([100.0 * (start <= n < start + count) for n in range(items)])


def verdict(tasks, candidate, regression=None, items=None, **rivals):
    """The candidate and each rival, named by its role, are TaskScores by task."""
    rules = Rules(tasks, Regression(**regression or {}), quantize_threshold=-2.0)
    others = [Rival(role, role, ModelScores(weights=role, tasks=s)) for role, s in rivals.items()]
    return assess(rules, ModelScores(weights="new", tasks=candidate), others, items)
