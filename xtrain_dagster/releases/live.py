"""The live release, for users' own programs."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from xtrain_dagster.base.home import Home
from xtrain_dagster.recipe.catalog import name_of
from xtrain_dagster.releases.registry import Registry


@dataclass(frozen=True)
class LiveRelease:
    number: int
    folder: Path
    """What `xtrain verify` takes. `folder / "model"` loads in transformers, or has `model.gguf`."""
    scores: Mapping[str, float]


def live_release(recipe: str) -> LiveRelease:
    """The release that is live now. An asset that depends on `published_listing` reads this."""
    registry = Registry.of(Home.from_environment(), name_of(Path(recipe)))
    release = registry.usable()
    return LiveRelease(release.number, registry.folder(release.number), release.scores)
