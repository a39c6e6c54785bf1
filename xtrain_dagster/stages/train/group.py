"""The ranks of one run: dividing work among them, and exchanging values other than tensors."""

import heapq
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
import torch.distributed as dist

T = TypeVar("T")


@dataclass(frozen=True)
class Group:
    """Every rank must make the same calls in the same order. Alone, they cost nothing."""

    rank: int = 0
    size: int = 1
    local_rank: int = 0

    @property
    def leads(self) -> bool:
        return self.rank == 0

    def sum(self, value: float) -> float:
        return self._reduced(value, "SUM")

    def max(self, value: int) -> int:
        return int(self._reduced(value, "MAX"))

    def any(self, holds: bool) -> bool:
        return bool(self.max(holds))

    def wait(self) -> None:
        self.max(0)

    def gather(self, value: T) -> list[T]:
        values: list[Any] = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value)
        return values

    def share(self, costs: Sequence[int]) -> list[int]:
        """This rank's items, if the costliest left always goes to the rank with the least."""
        loads, mine = [(0, rank) for rank in range(self.size)], []
        for index in sorted(range(len(costs)), key=lambda index: -costs[index]):
            load, rank = loads[0]
            heapq.heapreplace(loads, (load + costs[index], rank))
            if rank == self.rank:
                mine.append(index)
        return sorted(mine)

    def rows_of(self, total: int) -> range:
        """This rank's part of a tensor, as FSDP cuts it. The last ranks may get none."""
        each = math.ceil(total / self.size)
        return range(total)[self.rank * each : (self.rank + 1) * each]

    @contextmanager
    def in_waves(self, waves: int) -> Iterator[None]:
        """The ranks of a node take turns at the block, in this many turns."""
        turn = self.local_rank % waves
        for _ in range(turn):
            self.wait()
        yield
        for _ in range(waves - turn):
            self.wait()

    def _reduced(self, value: float, operation: str) -> float:
        if self.size == 1:
            return value
        # On the host, so it goes through gloo and waits for no card.
        tensor = torch.tensor([value], dtype=torch.float64)
        dist.all_reduce(tensor, getattr(dist.ReduceOp, operation))
        return tensor.item()


ALONE = Group()
