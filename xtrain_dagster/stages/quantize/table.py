"""The quantizers. Each is a check that needs no torch, and an export that does."""

from collections.abc import Callable
from typing import Any

from pydantic import JsonValue

from xtrain_dagster.base.table import Table
from xtrain_dagster.core.invocation import Invocation
from xtrain_dagster.core.stage import Reporter
from xtrain_dagster.recipe.evaluation import Quantize
from xtrain_dagster.store.entry import Entry

CHECKS: Table[Callable[[Invocation], dict[str, JsonValue]]] = Table(
    __package__, {"quark": "checks:check_quark", "gguf": "gguf.checks:check"}
)
"""Each refuses what cannot work, and gives what its exports depend on outside the recipe."""
EXPORTS: Table[Callable[[Any, Reporter], tuple[Entry, list[str]]]] = Table(
    __package__, {"quark": "quark_export:exported", "gguf": "gguf.export:exported"}
)
"""Each gives notices, and an entry of its own: a new threshold does not quantize again."""
LIBRARIES = {
    "quark": (f"{__package__}.quark_export", "xtrain_dagster.models.quark_ahead"),
    "gguf": (f"{__package__}.gguf.export",),
}
"""What each loads while earlier stages run."""


def quantizer_of(settings: Quantize) -> str:
    return "gguf" if settings.is_gguf else "quark"
