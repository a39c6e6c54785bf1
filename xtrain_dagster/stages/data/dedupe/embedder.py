"""Sentence embeddings that do not depend on their batch, on threads or on the cache."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any

from xtrain_dagster.base.device import Device
from xtrain_dagster.base.errors import UsageError, cause_of
from xtrain_dagster.models.hub import local_folder
from xtrain_dagster.models.weights import Weights
from xtrain_dagster.stages.data.dedupe.vectors import Vectors, rounded

CHARACTERS_PER_TOKEN = 16
"""More than any tokenizer averages, so the model still sees all that fits its window."""


class Embedder:
    """Loads its model only when a text is new."""

    def __init__(self, weights: Weights, device: Device) -> None:
        self.weights, self.device = weights, device

    @cached_property
    def model(self) -> Any:
        try:
            with _keeping_cores():
                from sentence_transformers import SentenceTransformer

                return SentenceTransformer(
                    str(local_folder(self.weights)),
                    device=self.device.torch_name,
                    trust_remote_code=self.weights.trust_remote_code,
                )
        except (OSError, ValueError) as error:
            raise UsageError(
                f"data.dedupe.semdedup.model: cannot load {self.weights.name}: {cause_of(error)}"
            ) from None

    def embed(self, texts: list[str]) -> Vectors:
        import torch

        # Padding and threads move the last bits, and some of those would survive rounding.
        # On a CPU, one text at a time on each core is no slower than padded batches.
        size = 1 if self.device.kind == "cpu" else 128
        window = CHARACTERS_PER_TOKEN * (self.model.max_seq_length or 8192)
        threads = torch.get_num_threads()
        torch.set_num_threads(1)
        try:
            cut = [text[:window] for text in texts]
            return rounded(self.model.encode(cut, batch_size=size, show_progress_bar=False))
        finally:
            torch.set_num_threads(threads)


@contextmanager
def _keeping_cores() -> Iterator[None]:
    """Under OMP_PROC_BIND, scikit-learn's OpenMP ties the thread that imports it to one core."""
    cores = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else None
    try:
        yield
    finally:
        if cores:
            os.sched_setaffinity(0, cores)
