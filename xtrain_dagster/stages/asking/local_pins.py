"""A teacher or a judge that xtrain runs itself, checked and frozen before a run starts."""

from xtrain_dagster.base.record import Record
from xtrain_dagster.core.invocation import Invocation
from xtrain_dagster.models.weights import Weights


class LocalModel(Record):
    weights: Weights
    is_release: bool = False

    @property
    def name(self) -> str:
        return self.weights.name

    @property
    def identity(self) -> str:
        return self.weights.identity


def pin_local(invocation: Invocation, name: str, field: str) -> LocalModel:
    return LocalModel(weights=invocation.model(name, field))
