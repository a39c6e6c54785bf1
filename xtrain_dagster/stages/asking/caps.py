"""`max_requests` and `max_cost`, which hold for a whole run, and what has been spent."""

import threading
from dataclasses import replace

from xtrain_dagster.base.errors import UsageError
from xtrain_dagster.stages.asking.pins import PinnedModel
from xtrain_dagster.stages.asking.request import Reply, Spending
from xtrain_dagster.stages.asking.stored_replies import KeyedRequest, StoredReplies

TEMPLATE_TOKENS = 100
"""Room for what a server adds to a prompt, such as a system prompt of its own."""
KEPT = "Every reply is stored, and is not paid for again"


class Tally:
    """What one stage has spent. For many threads."""

    def __init__(self, model: PinnedModel) -> None:
        self.price, self._lock = model.spec.price, threading.Lock()
        nothing = 0.0 if self.price else None
        self.spent = Spending(cost=nothing, saved=nothing)

    def cost(self, reply: Reply) -> float:
        return self.price.of(reply.prompt_tokens, reply.completion_tokens) if self.price else 0

    def add(self, reply: Reply) -> None:
        with self._lock:
            was, cost = self.spent, self.cost(reply)
            if not reply.is_new:
                saved = None if was.saved is None else was.saved + cost
                self.spent = replace(was, stored=was.stored + 1, saved=saved)
                return
            self.spent = replace(
                was,
                requests=was.requests + 1,
                prompt_tokens=was.prompt_tokens + reply.prompt_tokens,
                completion_tokens=was.completion_tokens + reply.completion_tokens,
                cost=None if was.cost is None else was.cost + cost,
                is_estimate=was.is_estimate or not reply.is_counted,
            )


class Caps:
    """A request is booked at its worst before it is made, where the run's other stages see it."""

    def __init__(self, model: PinnedModel, replies: StoredReplies, tally: Tally) -> None:
        self.field, self.spec, self.replies, self.tally = model.field, model.spec, replies, tally
        self._is_capped = self.spec.max_requests is not None or self.spec.max_cost is not None
        self._settled = threading.Condition()
        self._open = 0
        self._dearest: float | None = None

    def require_room(self, estimate: Spending) -> None:
        if not estimate.requests:
            return
        requests, cost = self._booked()
        if cap := self._passed(requests + estimate.requests, cost + (estimate.cost or 0)):
            before = f" This run has made {self._amount(requests, cost)}." if requests else ""
            raise UsageError(
                f"{cap}, and the work ahead is estimated at "
                f"{self._amount(estimate.requests, estimate.cost or 0)}.{before} None of it was "
                "asked. Raise the cap, or use fewer rows."
            )

    def book(self, keyed: KeyedRequest, *, wait: bool = True) -> float | None:
        """The cost to `settle`. None where it would have to wait for another request's end."""
        if not self._is_capped:
            return 0
        size, price = keyed.request.size + TEMPLATE_TOKENS, self.spec.price
        with self._settled:
            while True:
                worst = max(price.of(size, keyed.allowance) if price else 0, self._dearest or 0)
                # The first reply shows whether the server counts more than it was sent.
                waits_for_first = self._open and self.spec.max_cost and self._dearest is None
                if not waits_for_first:
                    if not (cap := self._add(1, worst)):
                        self._open += 1
                        return worst
                    if not self._open:
                        raise self._reached(cap, worst)
                if not wait:
                    return None
                self._settled.wait()

    def settle(self, booked: float, reply: Reply | None) -> None:
        """With no reply, it was not carried out. One that was not counted stays at its worst."""
        if reply:
            self.tally.add(reply)
        if not self._is_capped:
            return
        with self._settled:
            self._open -= 1
            self._settled.notify_all()
            if reply is None:
                self._add(-1, -booked)
                return
            cost = self.tally.cost(reply)
            self._dearest = max(self._dearest or 0, cost)
            if reply.is_counted and cost != booked:
                self._add(0, cost - booked)

    def _add(self, requests: int, cost: float) -> str | None:
        """A further request is not added if it would pass a cap, which is then returned."""
        statement = (
            "INSERT INTO spending VALUES (?, ?, ?, ?) ON CONFLICT DO UPDATE "
            "SET requests = requests + ?3, cost = cost + ?4 RETURNING requests, cost"
        )
        with self.replies.transaction() as database:
            row = (self.replies.run, self.field, requests, cost)
            (sums,) = database.execute(statement, row).fetchall()
            cap = self._passed(*sums) if requests > 0 else None
            if cap:
                database.rollback()
        return cap

    def _booked(self) -> tuple[int, float]:
        query = "SELECT requests, cost FROM spending WHERE run = ? AND field = ?"
        with self.replies.transaction() as database:
            rows = database.execute(query, (self.replies.run, self.field)).fetchall()
        return rows[0] if rows else (0, 0)

    def _passed(self, requests: int, cost: float) -> str | None:
        if self.spec.max_requests is not None and requests > self.spec.max_requests:
            return f"{self.field}.max_requests is {self.spec.max_requests:,}"
        if self.spec.max_cost is not None and cost > self.spec.max_cost:
            return f"{self.field}.max_cost is {cost_text(self.spec.max_cost)}"
        return None

    def _reached(self, cap: str, worst: float) -> UsageError:
        following = f" The next could cost {cost_text(worst)}." if "max_cost" in cap else ""
        return UsageError(
            f"{cap}, and this run has made {self._amount(*self._booked())}.{following} {KEPT}. "
            "Raise the cap, and run again."
        )

    def _amount(self, requests: int, cost: float) -> str:
        counted = "1 request" if requests == 1 else f"{requests:,} requests"
        return f"{counted}, at a cost of {cost_text(cost)}" if self.spec.price else counted


def cost_text(cost: float) -> str:
    """In the currency of `price`. A small one does not read as nothing."""
    if cost >= 1 or cost == round(cost, 2):
        return f"{cost:,.2f}"
    return f"{cost:.{4 if cost >= 0.01 else 8}f}".rstrip("0").rstrip(".")
