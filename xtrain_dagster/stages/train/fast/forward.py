"""Putting a model on the fast path, once it has shown that it computes the same there."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial

import numpy as np
import torch
from torch import Tensor

from xtrain_dagster.base.errors import cause_of
from xtrain_dagster.stages.train.fast.attention import (
    BY_ROWS,
    NotServedError,
    Varlen,
    recur_by_rows,
    varlen_kernel,
)
from xtrain_dagster.stages.train.fast.fused import Forward, fused_forward, takes_kernels
from xtrain_dagster.stages.train.fast.head import log_probabilities, total_log_probability
from xtrain_dagster.stages.train.fast.kernels import Kernels, make_kernels
from xtrain_dagster.stages.train.fast.layout import lay_out
from xtrain_dagster.stages.train.forward import ModelPath, Targets, random_rows
from xtrain_dagster.stages.train.learner import Learner
from xtrain_dagster.stages.train.memory import HEAD_CHUNK_TOKENS
from xtrain_dagster.stages.train.plan import Tuning
from xtrain_dagster.stages.train.prefixes import micro_batches
from xtrain_dagster.stages.train.tuning import NEVER

TUNED_SHAPES = 8
"""With tuned GEMMs, a micro-batch is rounded up to one of this many sizes."""
TOLERANCE = {"float32": 1e-3, "bfloat16": 0.15, "float16": 0.05}
"""Of the mean difference in log-probability. Rows that see each other differ by far more."""
ATTENTION_SHARE = 0.15
"""Of a token's activations, about what attention keeps for each further row that shares it."""
WARM_UP_TOKENS, WARM_UP_ROW = 200, 50
"""Compiled code depends on the sizes that it first sees, so they are the same in every run."""


class FastPath(ModelPath):
    def __init__(self, learner: Learner) -> None:
        """It cannot be used until `tune` has checked it."""
        super().__init__(learner)
        self.uses_kernels = any(map(takes_kernels, learner.base.modules()))
        self._chunk = HEAD_CHUNK_TOKENS["gpu" if learner.device.type == "cuda" else "cpu"]
        self._plain_attention = learner.base.config._attn_implementation
        self._forwards: dict[torch.nn.Module, Forward] = {}
        self._varlen: Varlen | None = None
        self._checked: tuple[str, str | None] | None = None

    def tune(self, tuning: Tuning) -> None:
        """Take these settings, if rows get with them what they get alone. Raises NotServedError."""
        learner, asked = self.learner, (tuning.kernels, tuning.attention_backend)
        if asked != self._checked:
            self._checked, before = None, learner.tuning
            self.leave()
            learner.tuning = tuning.model_copy(update={"recompute_above": NEVER})
            try:
                self._check(tuning)
            except Exception as error:  # Kernels and compilers fail in types of their own.
                self.leave()
                if isinstance(error, NotServedError | torch.OutOfMemoryError):
                    raise
                raise NotServedError(f"it does not run there ({cause_of(error)})") from error
            finally:
                learner.model.train()
                learner.tuning, self.computed_tokens = before, 0
        learner.tuning, self._checked = tuning, asked

    def micro_batches(self, rows: Sequence[Targets]) -> list[list[int]]:
        return micro_batches([row.inputs for row in rows], self.learner.tuning.micro_batch_tokens)

    def log_probabilities(self, rows: Sequence[Targets]) -> Tensor:
        return self._scored(log_probabilities, rows)

    def total_log_probability(self, rows: Sequence[Targets]) -> Tensor:
        return self._scored(total_log_probability, rows)

    def enter(self) -> None:
        self.learner.base.config._attn_implementation = BY_ROWS
        for module, forward in self._forwards.items():
            module.forward = forward

    def leave(self) -> None:
        self.learner.base.config._attn_implementation = self._plain_attention
        for module in self._forwards:
            vars(module).pop("forward", None)

    @contextmanager
    def suspended(self) -> Iterator[None]:
        self.leave()
        try:
            yield
        finally:
            self.enter()

    def _scored(self, score: Callable[..., Tensor], rows: Sequence[Targets]) -> Tensor:
        learner, head = self.learner, self.learner.base.get_output_embeddings()
        with learner.autocast():
            return learner.spread.run(lambda: score(head, *self._hidden(rows), self._chunk))

    def _check(self, tuning: Tuning) -> None:
        model, learner, warming_up = self.learner.base, self.learner, True
        self._varlen = varlen_kernel(tuning.attention_backend) if tuning.attention_backend else None
        self._fuse(make_kernels(tuning.kernels, may_compile=lambda: warming_up))
        # Another package's kernel may fail on the way back only. Ranks cannot give up one by one.
        is_external = (tuning.kernels == "liger" or self._varlen) and learner.group.size == 1
        if tuning.kernels == "compiled" or is_external:
            self.enter()
            total = self.total_log_probability(random_rows(learner, WARM_UP_TOKENS, WARM_UP_ROW))
            if total.requires_grad:
                total.backward()
            model.zero_grad()
            self.leave()
        warming_up = False
        size = model.get_input_embeddings().weight.shape[0]
        first, second = np.random.default_rng(0).integers(size // 8, size // 2, (2, 8))
        ids = np.stack([first, second, np.concatenate([first[:3], second[3:]])])
        model.eval()
        with torch.no_grad():
            batch = learner.to_device(ids)
            with learner.autocast():
                output = learner.spread.run(lambda: model(input_ids=batch, use_cache=False))
            logits = output.logits[:, :-1].float()
            plain = logits.log_softmax(-1).gather(-1, batch[:, 1:, None]).flatten()
            self.enter()
            model.train().eval()  # As validation will, which must undo nothing.
            fast = self.log_probabilities([Targets.of(row, [True] * 8) for row in ids])
        # LLM.int8 picks its outlier columns batch by batch, so no two batches agree closely.
        tolerance = 0.5 if getattr(model, "is_loaded_in_8bit", False) else TOLERANCE[learner.dtype]
        if learner.group.any(not (fast - plain).abs().mean() <= tolerance):
            raise NotServedError("its rows get other logits there than they get alone")

    def _fuse(self, kernels: Kernels) -> None:
        for module in self.learner.base.modules():
            if type(module).__name__.endswith("GatedDeltaNet"):
                self._forwards[module] = partial(recur_by_rows, module)
            elif forward := fused_forward(module, kernels):
                self._forwards[module] = forward

    def _hidden(self, rows: Sequence[Targets]) -> tuple[Tensor, Tensor]:
        """The last hidden state before each trained token, and that token."""
        learner, tuning = self.learner, self.learner.tuning
        multiple = max(1, tuning.micro_batch_tokens // TUNED_SHAPES) if tuning.tuned_gemms else 1
        layout = lay_out([row.inputs for row in rows], learner.device, multiple)
        self.computed_tokens += len(layout.input_ids)
        if torch.is_grad_enabled():
            shared = max(0, sum(len(row.inputs) for row in rows) - len(layout.input_ids))
            learner.make_room(len(layout.input_ids) + int(ATTENTION_SHARE * shared))
        hidden = learner.base.base_model(
            input_ids=layout.input_ids[None],
            position_ids=layout.positions[None],
            use_cache=False,
            layout=layout,
            varlen=self._varlen,
        ).last_hidden_state.squeeze(0)
        places = [where[row.places] for where, row in zip(layout.places, rows, strict=True)]
        tokens = learner.to_device(np.concatenate([row.tokens for row in rows]))
        return hidden.index_select(0, learner.to_device(np.concatenate(places))), tokens
