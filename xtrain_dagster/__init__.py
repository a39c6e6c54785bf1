"""One YAML recipe in, a gated and quantized language model out, on Dagster."""

from typing import TYPE_CHECKING

from xtrain_dagster.base.hub_kernels import refuse_hub_kernels
from xtrain_dagster.base.table import Table
from xtrain_dagster.base.version import VERSION as __version__  # noqa: N811

if TYPE_CHECKING:
    from xtrain_dagster.component import RecipeComponent, load_definitions
    from xtrain_dagster.launching.in_memory import run_lora_training
    from xtrain_dagster.launching.run import run
    from xtrain_dagster.releases.live import live_release
    from xtrain_dagster.runtime.prediction import predict

__all__ = [
    "RecipeComponent",
    "__version__",
    "live_release",
    "load_definitions",
    "predict",
    "run",
    "run_lora_training",
]

refuse_hub_kernels()  # Here, since every process of xtrain passes here before it imports PEFT.

_PUBLIC: Table[object] = Table(
    __package__,
    {
        "RecipeComponent": "component:RecipeComponent",
        "live_release": "releases.live:live_release",
        "load_definitions": "component:load_definitions",
        "predict": "runtime.prediction:predict",
        "run": "launching.run:run",
        "run_lora_training": "launching.in_memory:run_lora_training",
    },
)


def __getattr__(name: str) -> object:
    """Import Dagster only for those who use it: workers and `xtrain --help` do not."""
    if name not in _PUBLIC:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return _PUBLIC[name]


def __dir__() -> list[str]:
    """`dg list components` finds the Component by this."""
    return sorted({*globals(), *_PUBLIC})
