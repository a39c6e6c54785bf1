"""When a reply that was chosen from one set of labels holds for another."""

import re
from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property

from xtrain_dagster.base.hashing import hash_text

SEPARATORS = re.compile(r"(?<=[^\W\d])[\s_.-]+(?=\w)|\.$")
"""After a letter only, since -1 is not 1, and 1.5 is not 15."""


def bare_label(label: str) -> str:
    """The same for two spellings of one label."""
    return SEPARATORS.sub("", label.casefold())


def label_hash(label: str) -> str:
    return hash_text(bare_label(label))[:16]


@dataclass(frozen=True)
class LabelSet:
    labels: tuple[str, ...]
    rare: frozenset[str] = frozenset()
    """Those that so few rows have that they may be slips."""

    @cached_property
    def hashes(self) -> dict[str, str]:
        return {label: label_hash(label) for label in self.labels}

    def lacking(self, offered: Collection[str]) -> tuple[str, ...]:
        """`offered` has the hashes of another set."""
        return tuple(label for label, name in self.hashes.items() if name not in offered)

    def is_covered_by(self, offered: Collection[str]) -> bool:
        lacking = self.lacking(offered)
        return self.rare.issuperset(lacking) and 2 * len(lacking) <= len(offered)

    def spelling(self, label: str) -> str | None:
        """None for one that is not in the set."""
        if label in self.hashes:
            return label
        return self._by_hash.get(label_hash(label))

    @cached_property
    def _by_hash(self) -> dict[str, str]:
        return {name: label for label, name in self.hashes.items()}
