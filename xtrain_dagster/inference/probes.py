"""A few prompts with the answers that the judged weights gave, to check a server against."""

from typing import Any

from xtrain_dagster.base.record import Record, Stored

PROBES = "probes.json"


class Probe(Record):
    messages: tuple[dict[str, Any], ...]
    tools: tuple[dict[str, Any], ...] = ()
    max_new_tokens: int
    answer: str
    """Greedy, as decoded without special tokens: reasoning and tool calls are still in it.

    For a release that is held to labels, the label that `choose_labels` gave.
    """


class Probes(Stored):
    weights: str
    items: tuple[Probe, ...] = ()
    """Empty when the recipe has nothing to score."""
