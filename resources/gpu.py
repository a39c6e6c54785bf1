"""The GPU resource: the one place where ROCm, CUDA, MPS and the CPU differ."""

import os
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import ClassVar, Literal

import dagster as dg

from xtrain_dagster.base.device import Device, usable_cores
from xtrain_dagster.base.errors import UsageError
from xtrain_dagster.core.invocation import Invocation
from xtrain_dagster.core.stage import Reporter
from xtrain_dagster.recipe.schema import Recipe
from xtrain_dagster.runtime import detection
from xtrain_dagster.runtime.cards.card import Card
from xtrain_dagster.runtime.leases import Wish, leased
from xtrain_dagster.runtime.pool import POOL, training_pool
from xtrain_dagster.stages.train.devices import BUILT_IN

MEMORY_TOLERANCE = 0.9
ELSEWHERE = "To use whatever device is here, set hardware.name: local and train.backend: trl_local."


class RocmGpu(dg.ConfigurableResource["RocmGpu"]):
    """Finds ROCm or CUDA cards, then Apple's GPU, then the CPU, and leases cards to workers."""

    spans_nodes: ClassVar[bool] = False

    def cards(self) -> list[Card]:
        return detection.cards()

    def pool(self) -> list[Card]:
        """The cards that runs may take."""
        return training_pool(self.cards())

    def describe(self) -> tuple[Literal["ok", "warning"], str]:
        """For `xtrain doctor`: what there is to train on, and a card that torch cannot use."""
        if cards := self.cards():
            models = Counter(_described(card.device) for card in cards)
            text = ", ".join(f"{count} × {model}" for model, count in models.items())
            try:
                pool = self.pool()
            except UsageError as error:
                return "warning", f"{text}. {error}"
            return "ok", text if pool == cards else f"{text}; {POOL} gives training {len(pool)}"
        cpu = f"no GPU; {usable_cores()} cores of {detection.cpu().name}"
        for driver in ("dev/kfd", "dev/nvidiactl"):
            if (detection.ROOT / driver).exists():
                return "warning", (
                    f"{cpu}. /{driver} exists: check that torch is a {detection.DRIVERS[driver]} "
                    "build, that this user may open the card, and that no visibility variable "
                    "hides it."
                )
        return "ok", cpu

    def device_for(self, recipe: Recipe) -> Device:
        hardware = recipe.hardware
        if not (cards := self._fitting(recipe)):
            return detection.cpu().model_copy(update={"count": hardware.cpu_processes})
        count = len(cards) if hardware.gpus == "auto" else hardware.gpus
        return cards[0].device.model_copy(update={"count": count})

    def check(self, recipe: Recipe, device: Device) -> None:
        """Stop a run that expects what this machine does not have."""
        hardware = recipe.hardware
        if hardware.nodes > 1 and not self.spans_nodes:
            raise UsageError(
                f"hardware.nodes: {hardware.nodes} machines need a Kubernetes cluster (see "
                "xtrain k8s), and this run is on one machine. Set hardware.nodes: 1."
            )
        if _names_a_card(recipe):
            _check_card(recipe, device)
        found = len(self._fitting(recipe))
        if recipe.wants_cards and hardware.gpus != "auto" and hardware.gpus > max(1, found):
            place = f"the pool in {POOL}" if os.environ.get(POOL) else "this machine"
            raise UsageError(
                f"hardware.gpus: the recipe trains on {hardware.gpus} cards, and {place} has "
                f"{found or 'none'}. Set hardware.gpus: auto to take what there is, and "
                "train.batch.global_size to keep the size of a step."
            )

    @contextmanager
    def lease(
        self, invocation: Invocation, count: int, purpose: str, reporter: Reporter
    ) -> Iterator[dict[str, str]]:
        """Hold whole cards, and give the variables that show a worker those alone."""
        device = invocation.device
        if device.kind == "cpu":
            yield self.hidden()
            return
        if len(cards := detection.alike(self.pool(), device)) < count:
            raise UsageError(f"The run began with {count} × {device.name}, and has {len(cards)}.")
        wish = Wish(cards, count, f"{invocation.file.name}/{purpose}")
        with leased(wish, invocation.recipe.hardware.wait_minutes, reporter.log) as variables:
            yield variables

    def hidden(self) -> dict[str, str]:
        """The variables that keep a worker with no lease off every card."""
        # HIP takes an empty list for no list at all.
        return {"CUDA_VISIBLE_DEVICES": "-1", "HIP_VISIBLE_DEVICES": "-1"}

    def _fitting(self, recipe: Recipe) -> list[Card]:
        """Cards of one model: the recipe's if it is here, or else the best."""
        pool = self.pool() if recipe.wants_cards else []
        named = [card for card in pool if card.device.arch == recipe.hardware.gfx_arch]
        return detection.best_of(named if named and _names_a_card(recipe) else pool)


def _names_a_card(recipe: Recipe) -> bool:
    return (
        recipe.wants_cards
        and recipe.hardware.name not in ("local", "consumer_gpu")
        and recipe.train.backend not in BUILT_IN
    )


def _check_card(recipe: Recipe, device: Device) -> None:
    hardware = recipe.hardware
    expected = f"hardware: the recipe expects {hardware.name} ({hardware.gfx_arch})"
    if device.arch != hardware.gfx_arch:
        has = device.name if device.kind == "cpu" else _described(device)
        raise UsageError(f"{expected}, and this machine has {has}. {ELSEWHERE}")
    gibibytes = (device.memory_bytes or 0) / 2**30
    if device.memory_bytes and gibibytes < hardware.expected_hbm_gb * MEMORY_TOLERANCE:
        raise UsageError(
            f"hardware.expected_hbm_gb: the recipe expects {hardware.expected_hbm_gb} GB, "
            f"and {device.name} has {gibibytes:.0f}. {ELSEWHERE}"
        )
    model = re.search(r"MI\d{3}[A-Z]", device.name)
    if model and "name" in hardware.model_fields_set and model[0].lower() != hardware.name:
        raise UsageError(f"{expected}, and this machine has {device.name}. {ELSEWHERE}")


def _described(device: Device) -> str:
    memory = device.memory_bytes and f"{device.memory_bytes / 2**30:.0f} GiB"
    rocm = device.rocm_version and f"ROCm {device.rocm_version}"
    facts = ", ".join(fact for fact in (device.arch, memory, rocm) if fact)
    return f"{device.name} ({facts})" if facts else device.name
