"""Asking a teacher or a judge. Each request is paid for once."""

from collections.abc import Iterable, Iterator
from typing import Self

from xtrain_dagster.core.invocation import Invocation
from xtrain_dagster.core.stage import Reporter
from xtrain_dagster.stages.asking.pins import PinnedModel
from xtrain_dagster.stages.asking.request import Reply, Request, Spending


class Respondent:
    """The first request with no stored reply loads the model, or connects to its endpoint."""

    def __init__(self, model: PinnedModel, invocation: Invocation, reporter: Reporter) -> None:
        self.model, self.invocation, self.reporter = model, invocation, reporter
        self.spent = Spending()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        """Frees the device. It may be entered again."""

    def ask(self, requests: Iterable[Request], total: int, note: str) -> Iterator[Reply]:
        """In their order. One with a `failure` was asked for again, where that could help."""
        raise NotImplementedError

    def estimate(self, requests: Iterable[Request]) -> Spending:
        """What asking these would take. Nothing is asked, and torch is not imported."""
        raise NotImplementedError

    def require_budget(self, estimate: Spending) -> None:
        """Refuses work that the recipe's caps leave no room for in this run."""
        raise NotImplementedError
