"""The search for a plan: one setting at a time, each changed for as long as that gains."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from xtrain_dagster.base.device import Device
from xtrain_dagster.recipe.schema import Recipe
from xtrain_dagster.stages.train.autotune.timing import StepTimer
from xtrain_dagster.stages.train.fast.forward import TUNED_SHAPES, FastPath
from xtrain_dagster.stages.train.forward import ModelPath
from xtrain_dagster.stages.train.gemms import tune_gemms
from xtrain_dagster.stages.train.memory import (
    DEFAULT_MICRO_BATCH_TOKENS,
    Estimate,
    device_class,
    step_tokens,
)
from xtrain_dagster.stages.train.plan import Tuning
from xtrain_dagster.stages.train.tuning import NEVER, attention_backends, has_liger

FEWEST_TOKENS = 64
WORTHWHILE = 1.03
"""A setting must be this much faster to replace the one before it."""
WORTH_PADDING = WORTHWHILE + 1 / (2 * TUNED_SHAPES)
"""Tuned GEMMs round each micro-batch up, which the probe's full ones do not show."""
COMPILE_SECONDS = 30
"""Compiling cannot be interrupted, so it is begun only with this much of the budget left."""


@dataclass(frozen=True)
class Best:
    tuning: Tuning
    rate: float


@dataclass
class PlanSearch:
    recipe: Recipe
    device: Device
    probe: StepTimer
    path: ModelPath
    sizes: Estimate | None
    best: Best | None = None
    short_of_memory: bool = False
    short_of_time: bool = False
    """The usual micro-batch could not be timed."""

    @property
    def has_compared_sizes(self) -> bool:
        """If not, the best is only the largest that the budget allowed, and a poor choice."""
        return self.short_of_memory or not self.short_of_time

    def micro_batch(self) -> None:
        """Start at the usual size: real rows share prefixes, so of equals the larger is better."""
        train = self.recipe.train
        most = step_tokens(self.recipe, self.device)
        first = min(DEFAULT_MICRO_BATCH_TOKENS[device_class(self.device)], most)
        while first > FEWEST_TOKENS and not self.probe.can_afford(first):
            first, self.short_of_time = first // 2, True
        chosen = "gradient_checkpointing" in train.model_fields_set
        for recompute in [train.gradient_checkpointing] if chosen else [False, True]:
            tokens = min(2 * self.best.tuning.micro_batch_tokens, most) if self.best else first
            won = self._try_size(tokens, recompute)
            while self.best is None and tokens >= 2 * FEWEST_TOKENS:
                tokens //= 2
                won = self._try_size(tokens, recompute)
            larger = tokens
            while won and larger < most:
                larger = min(2 * larger, most)
                won = self._try_size(larger, recompute)
            # Smaller sizes are tried only while the usual one is still the best.
            won = bool(self.best and self.best.tuning.micro_batch_tokens == tokens == first)
            while won and tokens >= 2 * FEWEST_TOKENS:
                tokens //= 2
                won = self._try_size(tokens, recompute)
            if not self.short_of_memory:  # Recomputing can only pay by making room.
                return

    def attention(self) -> None:
        if "backend" in self.recipe.train.flash_attention.model_fields_set:
            return
        assert self.best is not None
        tried = self.best.tuning.attention_backend
        installed = attention_backends(self.recipe, self.device, self.path.learner.dtype)
        for backend in (*installed, None):
            if backend != tried and isinstance(self.path, FastPath):
                self._try(attention_backend=backend)

    def kernels(self) -> None:
        if not isinstance(self.path, FastPath) or not self.path.uses_kernels:
            return
        if has_liger(self.device):
            self._try(kernels="liger")
        if self.probe.seconds_left >= COMPILE_SECONDS:
            self._try(kernels="compiled")
        else:
            self.probe.notes.append(
                f"Compiled kernels were not tried: that needs {COMPILE_SECONDS} s left of "
                "autotune.budget_seconds."
            )

    def gemms(self, results: Path) -> bool:
        """Whether tuned GEMMs were timed."""
        assert self.best is not None
        tokens, probe = self.best.tuning.micro_batch_tokens, self.probe
        if self.device.kind != "rocm" or not isinstance(self.path, FastPath):
            return False
        if not probe.can_afford(TUNED_SHAPES * tokens):
            probe.notes.append("GEMMs were not tuned: the budget had run out.")
            return False
        self.path.tune(self.best.tuning)

        def exercise() -> None:
            for share in range(TUNED_SHAPES, 0, -1):
                probe.one_pass(self.path, tokens // TUNED_SHAPES * share)

        try:
            count = tune_gemms(exercise, lambda: probe.can_afford(2 * tokens), results)
        except torch.OutOfMemoryError:
            probe.notes.append("Tuning GEMMs: out of memory.")
            return False
        probe.notes.append(f"{count} GEMM shapes were tuned.")
        timed = len(probe.timings)
        self._try(WORTH_PADDING, tuned_gemms=True)
        return len(probe.timings) > timed

    def _try_size(self, tokens: int, recompute: bool) -> bool:
        # The probe holds no optimizer state, and a CPU that runs out is killed and not told.
        room = self.sizes.tokens_that_fit(recompute) if self.sizes else None
        if room is not None and tokens > max(room, FEWEST_TOKENS if recompute else 0):
            self.probe.notes.append(f"{tokens} tokens were not tried: by estimate they do not fit.")
            self.short_of_memory = True
            return False
        return self._try(micro_batch_tokens=tokens, recompute_above=0 if recompute else NEVER)

    def _try(self, gain: float = WORTHWHILE, **changes: Any) -> bool:
        """Time the best setting with these changes, and keep them if they win."""
        tuning = (self.best or self.path.learner).tuning.model_copy(update=changes)
        if self.best and not self.probe.can_afford(tuning.micro_batch_tokens):
            self.probe.note_not_timed(self.path, tuning, "the budget had run out")
            return False
        to_beat = self.best.rate * gain if self.best else 0
        if (rate := self.probe.rate(self.path, tuning, hopeless_below=to_beat / 2)) is None:
            self.short_of_memory |= "micro_batch_tokens" in changes
        elif rate > to_beat:
            self.best = Best(tuning, rate)
            return True
        return False
