"""Choices that wait for the model are put to it together, so that they share their beginnings."""

import asyncio
from collections.abc import Sequence
from concurrent.futures import Executor, Future
from queue import SimpleQueue

from xtrain_dagster.inference.engine import Choice, Chooser

Chances = list[list[float]]
Waiting = tuple[Sequence[Choice], Future[Chances]]


class ChoiceQueue:
    def __init__(self, engine: Chooser, thread: Executor) -> None:
        """`thread` is the only one that uses the engine."""
        self._engine, self._thread = engine, thread
        self._waiting = SimpleQueue[Waiting]()

    async def choose(self, choices: Sequence[Choice]) -> Chances:
        result = Future[Chances]()
        self._waiting.put((choices, result))
        self._thread.submit(self._answer_all)
        return await asyncio.wrap_future(result)

    def _answer_all(self) -> None:
        taken = [self._waiting.get() for _ in range(self._waiting.qsize())]
        if wanted := [each for each in taken if each[1].set_running_or_notify_cancel()]:
            self._answer(wanted)

    def _answer(self, batch: list[Waiting]) -> None:
        try:
            found = iter(self._engine.choose([one for choices, _ in batch for one in choices]))
        except Exception as error:
            if len(batch) == 1:
                batch[0][1].set_exception(error)
            else:  # One request's fault must not fail the others.
                for each in batch:
                    self._answer([each])
            return
        for choices, result in batch:
            result.set_result([next(found) for _ in choices])
