"""A pure function over a stream of batches, on every core."""

import multiprocessing
import os
import signal
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from itertools import chain, islice
from typing import Any, TypeVar

from xtrain_dagster.base.device import usable_cores
from xtrain_dagster.base.errors import StageError

T = TypeVar("T")
R = TypeVar("R")

MAX_PROCESSES = 32
WORTH_FORKING = 3

_work: Callable[[Any], Any] | None = None


def ordered_map(work: Callable[[T], R], items: Iterable[T]) -> Iterator[R]:
    """Like `map`, holding only a few items at a time.

    The processes are forked, so `work` may close over anything. Only items and results are pickled.
    """
    items = iter(items)
    first = list(islice(items, WORTH_FORKING))
    processes = min(usable_cores(), MAX_PROCESSES)
    cannot_fork = _work is not None or multiprocessing.current_process().daemon
    if len(first) < WORTH_FORKING or processes == 1 or cannot_fork:
        yield from map(work, chain(first, items))
        return
    pool = ProcessPoolExecutor(processes, multiprocessing.get_context("fork"), _start, (work,))
    pending: deque[Future[R]] = deque()
    try:
        for item in chain(first, items):
            pending.append(pool.submit(_call, item))
            if len(pending) > 2 * processes:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    except BrokenProcessPool:
        raise StageError("A data process was killed, most likely for lack of memory.") from None
    finally:
        pool.shutdown(cancel_futures=True)


def _start(work: Callable[[Any], Any]) -> None:
    global _work
    _work = work
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    if torch := sys.modules.get("torch"):
        torch.set_num_threads(1)  # OpenMP's threads do not survive a fork.
    threading.Thread(target=_end_with_parent, daemon=True).start()


def _end_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent is not None, "this runs in a child"
    parent.join()
    os._exit(1)


def _call(item: Any) -> Any:
    assert _work is not None, "the process has been started"
    return _work(item)
