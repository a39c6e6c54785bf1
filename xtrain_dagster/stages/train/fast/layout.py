"""Rows as one sequence with no padding, in which a shared prefix appears once.

Most of a decoder treats each token alone, and runs on that sequence. Only the layers that mix
tokens need rows: their inputs are spread out into rows, and their outputs collected again.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch

from xtrain_dagster.stages.train.prefixes import Ids, in_prefix_order

MAX_PADDING = 0.15
"""Rows of nearly one length go through a mixing layer together, padded by at most this share."""


@dataclass(frozen=True)
class Layout:
    input_ids: torch.Tensor
    positions: torch.Tensor
    places: list[Ids]
    """For each row, where each of its tokens is in the sequence."""
    groups: list[tuple[int, int]]
    """The number of rows and their padded length, for each group of rows."""
    spread: torch.Tensor
    """For each slot of each group, its token's place in the sequence."""
    collect: torch.Tensor
    """For each place in the sequence, one slot that holds its token."""
    bounds: torch.Tensor
    """The slot where each row starts, and the last one's end."""

    def by_rows(self, mix: Callable[..., torch.Tensor], *inputs: torch.Tensor) -> torch.Tensor:
        """Apply a causal `mix` of (rows, length, ...) tensors to (tokens, ...) tensors."""
        sizes = [rows * length for rows, length in self.groups]
        spread = [each.index_select(0, self.spread).split(sizes) for each in inputs]
        mixed = [
            mix(*(part.unflatten(0, group) for part in parts)).flatten(0, 1)
            for group, *parts in zip(self.groups, *spread, strict=True)
        ]
        return (torch.cat(mixed) if len(mixed) > 1 else mixed[0]).index_select(0, self.collect)


def lay_out(rows: Sequence[Ids], device: torch.device, multiple: int = 1) -> Layout:
    """`multiple` rounds the sequence up with unused tokens, for kernels tuned by shape."""
    places: list[Ids] = [rows[0][:0]] * len(rows)
    tokens, positions, size, previous = [], [], 0, 0
    for index, shared in in_prefix_order(rows):
        new = len(rows[index]) - shared
        places[index] = np.concatenate([places[previous][:shared], np.arange(size, size + new)])
        tokens.append(rows[index][shared:])
        positions.append(np.arange(shared, shared + new))
        size, previous = size + new, index
    unused = np.zeros(-size % multiple, dtype=np.int64)
    groups, slots = [], []
    for group in _group_by_length(places):
        groups.append((len(group), len(group[0])))
        # Padding follows a row's last token, so a causal layer never lets it matter.
        slots += [np.pad(row, (0, len(group[0]) - len(row)), mode="edge") for row in group]
    spread = np.concatenate(slots)
    first_slots = np.unique(spread, return_index=True)[1]

    def tensor(*parts: Ids) -> torch.Tensor:
        return torch.from_numpy(np.concatenate(parts)).to(device)

    return Layout(
        input_ids=tensor(*tokens, unused),
        positions=tensor(*positions, unused),
        places=places,
        groups=groups,
        spread=tensor(spread),
        collect=tensor(first_slots, unused),
        bounds=tensor(np.cumsum([0, *map(len, slots)])).int(),
    )


def _group_by_length(rows: list[Ids]) -> list[list[Ids]]:
    groups: list[list[Ids]] = []
    for row in sorted(rows, key=len, reverse=True):
        if not groups or len(row) < (1 - MAX_PADDING) * len(groups[-1][0]):
            groups.append([])
        groups[-1].append(row)
    return groups
