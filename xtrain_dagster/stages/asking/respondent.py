"""Asking a teacher or a judge. Each request is paid for once."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import cache, cached_property
from itertools import chain, islice
from types import TracebackType
from typing import TYPE_CHECKING, Self

from xtrain_dagster.core.forcing import ForcedStore
from xtrain_dagster.core.invocation import Invocation
from xtrain_dagster.core.stage import Reporter
from xtrain_dagster.stages.asking.caps import Caps, Tally
from xtrain_dagster.stages.asking.estimating import estimate_spending
from xtrain_dagster.stages.asking.pins import PinnedModel
from xtrain_dagster.stages.asking.redacted_replies import RedactedReplies
from xtrain_dagster.stages.asking.request import Backend, Reply, Request, Spending
from xtrain_dagster.stages.asking.stored_replies import KeyedRequest, StoredReplies
from xtrain_dagster.stages.asking.usable import checked

if TYPE_CHECKING:
    from xtrain_dagster.stages.asking.endpoint_pool import EndpointPool

BATCH = 1024
"""Requests that are looked up together, and given together to a model that runs here."""
AHEAD = 1024
"""How far the asking goes on beyond a reply that is slow to come."""


class Respondent:
    """The first request with no stored reply loads the model, or connects to its endpoint."""

    def __init__(
        self,
        model: PinnedModel,
        invocation: Invocation,
        reporter: Reporter,
        *,
        retry_failed: bool = False,
    ) -> None:
        """With `retry_failed`, as under `--force`, what failed in earlier runs is asked again."""
        self.model, self.invocation, self.reporter = model, invocation, reporter
        self.retry_failed = retry_failed or isinstance(invocation.store, ForcedStore)
        self._identity, self._tally, self._opened = model.identity, Tally(model), ExitStack()
        self._begun: dict[tuple[str, int], Future[Reply]] = {}
        self._notices: deque[str] = deque()
        """From the threads that ask. A reporter is for one thread."""

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        """Frees the device. It may be entered again."""
        for name in ("_replies", "_caps", "_pool", "_local"):
            vars(self).pop(name, None)
        self._begun.clear()
        self._opened.__exit__(kind, error, traceback)

    @property
    def spent(self) -> Spending:
        """So far, with every try that was answered."""
        return self._tally.spent

    def ask(self, requests: Iterable[Request], total: int, note: str) -> Iterator[Reply]:
        """In their order. One with a `failure` was asked for again, where that could help."""
        waiting: deque[tuple[KeyedRequest, Future[Reply], bool]] = deque()
        left: Iterator[KeyedRequest] = map(self._keyed, requests)
        given = 0

        def progress(more: int) -> None:
            while self._notices:
                self.reporter.log(self._notices.popleft())
            self.reporter.progress(given + more, total, note)

        # Nothing is begun before the stored replies at the start are given: they may end the run.
        while batch := [*islice(left, BATCH)]:
            self._replies.link(batch)
            unread = deque(batch)
            while unread and (stored := self._replies.find(unread[0])):
                unread.popleft()
                self._tally.add(stored)
                given += 1
                progress(0)
                yield stored
            if unread:
                left = chain(unread, left)
                break
        while (batch := [*islice(left, BATCH)]) or waiting:
            shown = self._begin(batch, waiting, progress) if batch else 0
            while waiting and (not batch or len(waiting) > AHEAD or waiting[0][1].done()):
                keyed, future, is_first = waiting.popleft()
                reply = future.result() if is_first else replace(future.result(), is_new=False)
                self._begun.pop((keyed.key, keyed.allowance), None)
                if not reply.is_new:
                    self._tally.add(reply)
                given, shown = given + 1, max(shown - 1, 0)
                progress(shown)
                yield reply

    def reject(self, texts: Iterable[str], rows: Sequence[str], cause: str) -> None:
        """Ends the asking, and makes failures of these replies and of their like in flight."""
        self.__exit__(None, None, None)
        with closing(self._open_replies(create=True)) as replies:
            replies.reject(texts, rows, cause)

    def estimate(self, requests: Iterable[Request]) -> Spending:
        """What asking these would take. Nothing is asked, and torch is not imported."""
        keyed, tally = map(self._keyed, requests), Tally(self.model)
        with closing(self._open_replies(create=False)) as replies:
            return estimate_spending(keyed, replies, tally)

    def require_budget(self, estimate: Spending) -> None:
        """Refuses work that the recipe's caps leave no room for in this run."""
        with closing(self._open_replies(create=False)) as replies:
            Caps(self.model, replies, self._tally).require_room(estimate)

    def _keyed(self, request: Request) -> KeyedRequest:
        return KeyedRequest.of(request, self._identity, self.model.spec.max_tokens)

    def _begin(
        self,
        batch: list[KeyedRequest],
        waiting: deque[tuple[KeyedRequest, Future[Reply], bool]],
        progress: Callable[[int], None],
    ) -> int:
        """Adds each to `waiting`. Returns how many were shown as done meanwhile."""
        self._replies.link(batch)
        first: dict[tuple[str, int], KeyedRequest] = {}
        for keyed in batch:
            if (name := (keyed.key, keyed.allowance)) not in self._begun:
                first.setdefault(name, keyed)
        missing = {}
        for name, keyed in first.items():
            if reply := self._replies.find(keyed):
                self._begun[name] = _finished(reply)
            else:
                missing[name] = keyed
        if self.model.local:
            replies = self._ask_here([*missing.values()], progress)
            self._begun.update(zip(missing, map(_finished, replies), strict=True))
        elif missing:
            self._begun.update(zip(missing, self._pool.begin([*missing.values()]), strict=True))
        for keyed in batch:
            name = (keyed.key, keyed.allowance)
            waiting.append((keyed, self._begun[name], first.get(name) is keyed))
        return len(missing) if self.model.local else 0

    def _ask_here(
        self, requests: Sequence[KeyedRequest], progress: Callable[[int], None]
    ) -> list[Reply]:
        """Once each, since a model that runs here would say the same again."""
        replies: dict[int, Reply] = {}
        booked: list[float] = []

        def done(place: int, said: Reply) -> None:
            place += start
            reply = checked(requests[place].request, said)
            replies[place] = self._replies.save(requests[place], reply)
            self._caps.settle(booked[place], reply)
            progress(len(replies))

        while (start := len(booked)) < len(requests):
            for keyed in requests[start:]:
                if (cost := self._caps.book(keyed, wait=False)) is None:
                    break
                booked.append(cost)
            part = requests[start : len(booked)]
            self._local.answer([replace(k.request, max_tokens=k.allowance) for k in part], done)
        return [replies[place] for place in range(len(requests))]

    def _open_replies(self, *, create: bool) -> StoredReplies:
        store, run = self.invocation.store, self.invocation.endpoints.run
        if redactor := self.invocation.redactor:
            return RedactedReplies(
                store, run, redactor, create=create, retry_failed=self.retry_failed
            )
        return StoredReplies(store, run, create=create, retry_failed=self.retry_failed)

    @cached_property
    def _replies(self) -> StoredReplies:
        return self._opened.enter_context(closing(self._open_replies(create=True)))

    @cached_property
    def _caps(self) -> Caps:
        return Caps(self.model, self._replies, self._tally)

    @cached_property
    def _local(self) -> Backend:
        from xtrain_dagster.stages.asking.local import open_local

        return self._opened.enter_context(open_local(self.model, self.invocation, self.reporter))

    @cached_property
    def _pool(self) -> "EndpointPool":
        from xtrain_dagster.stages.asking.endpoint import Endpoint
        from xtrain_dagster.stages.asking.endpoint_pool import EndpointPool

        timeout, say_once = self.invocation.endpoints.timeout_seconds, cache(self._notices.append)
        endpoint = Endpoint(self.model, timeout, self._caps, say_once)
        pool = EndpointPool(endpoint, self._replies)
        self._opened.push(pool.close)
        return pool


def _finished(reply: Reply) -> Future[Reply]:
    future: Future[Reply] = Future()
    future.set_result(reply)
    return future
