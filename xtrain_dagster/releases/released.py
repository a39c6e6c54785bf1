"""A release's folder, as those who serve it see it."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from xtrain_dagster.base.errors import StageError, cause_of
from xtrain_dagster.inference.answering import Answering
from xtrain_dagster.inference.calibration import CALIBRATION, Calibration
from xtrain_dagster.inference.command import BUNDLE, Bundle
from xtrain_dagster.inference.probes import Probes
from xtrain_dagster.models.weights import Weights, weights_in
from xtrain_dagster.releases.receipt import read_receipt
from xtrain_dagster.releases.release import LISTING, Release


@dataclass(frozen=True)
class Released:
    listing: Release
    weights: Weights
    bundle: Bundle
    probes: Probes
    """A few evaluation prompts, and what exactly these weights answered."""
    calibration: Calibration = field(default_factory=Calibration)
    recipe_prompt: str | None = None
    """Its recipe's `data.system_prompt`, where the bundle is of format 1."""

    @property
    def answering(self) -> Answering:
        return self.bundle.answering or Answering(system_prompt=self._probed_system_prompt())

    def _probed_system_prompt(self) -> str | None:
        """The one that the release was tested with, if there was just one, or else its recipe's."""
        openings = [probe.messages[0] for probe in self.probes.items]
        prompts = {each["content"] if each["role"] == "system" else None for each in openings}
        return prompts.pop() if len(prompts) == 1 else self.recipe_prompt


def read_bundle(folder: Path) -> Bundle:
    with _reading(folder):
        return Bundle.read(folder / "bundle" / BUNDLE)


def served_answering(folder: Path) -> Answering:
    """Only for a bundle of format 1 does it read more than that."""
    return read_bundle(folder).answering or open_release(folder).answering


def gpu_dtype(folder: Path) -> str:
    """The model's own type, unless that is a quantized one."""
    dtype: str = read_receipt(folder).recipe["model"]["torch_dtype"]
    return dtype if "float" in dtype else "bfloat16"


def open_release(folder: Path) -> Released:
    with _reading(folder):
        listing, bundle = Release.read(folder / LISTING), read_bundle(folder)
        reports = folder / "reports" / listing.last_gate
        probes = Probes.read(reports / "probes.json")
        has_labels = bundle.answering and bundle.answering.labels
        calibration = Calibration.read(reports / CALIBRATION) if has_labels else Calibration()
    weights = weights_in(folder, f"release {listing.number}", listing.weights, listing.base_model)
    prompt = None if bundle.answering else read_receipt(folder).recipe["data"]["system_prompt"]
    return Released(listing, weights, bundle, probes, calibration, prompt or None)


@contextmanager
def _reading(folder: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError) as error:
        raise StageError(f"The release in {folder} is damaged: {cause_of(error)}") from None
