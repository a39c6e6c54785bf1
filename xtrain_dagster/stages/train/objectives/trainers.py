"""TRL's trainers, used for their losses and their sampling. The loop around them is xtrain's."""

from collections.abc import Sequence
from functools import cached_property
from types import SimpleNamespace
from typing import Any

import torch
from accelerate.state import AcceleratorState, PartialState
from datasets import Dataset
from torch import Tensor

from xtrain_dagster.stages.train.forward import IGNORED, ModelPath, Targets
from xtrain_dagster.stages.train.objectives.objective import Setup


def make_trainer(
    trainer: type, config: type, setup: Setup, settings: dict[str, Any], **parts: Any
) -> Any:
    """A trainer with no data of its own: rows come to it already tokenized, a step at a time."""
    learner = setup.path.learner

    class Offline(trainer):
        def _send_telemetry(self) -> None:
            """TRL would report its use to the Hub."""

        def _prepare_dataset(self, dataset: Dataset, *_: object) -> Dataset:
            return dataset

        def _precompute_ref_logps(self, dataset: Dataset, *_: object) -> Dataset:
            return dataset

        def _move_model_to_device(self, *_: object) -> None:
            """It is in its place, which for offloaded shards is not the device."""

    class OnThisRank(config):
        @cached_property
        def _setup_devices(self) -> torch.device:
            """As a lone process. Transformers would turn every rank to the first card."""
            AcceleratorState._reset_state(reset_partial_state=True)
            self.distributed_state, self._n_gpu = PartialState(cpu=self.use_cpu), 1
            return learner.device

    arguments = (OnThisRank if learner.group.size > 1 else config)(
        output_dir=str(setup.state),
        use_cpu=learner.device.type == "cpu",
        report_to="none",
        bf16=False,
        activation_checkpointing=False,
        disable_dropout=False,
        use_cache=getattr(learner.base.config, "use_cache", True),
        remove_unused_columns=False,
        **settings,
    )
    placeholder = Dataset.from_list([{"prompt": "a", "chosen": " b", "rejected": " c"}])
    # Given a PEFT model, DPO and KTO would add a second adapter as their reference.
    parts = {"model": learner.base, **parts}
    # They would also hash every weight, for a cache that is not used, and cannot hash a shard. So
    # the model shows none while the trainer is made.
    with learner.base.register_state_dict_post_hook(lambda _, weights, *__: weights.clear()):
        made = Offline(
            args=arguments, train_dataset=placeholder, processing_class=setup.tokenizer, **parts
        )
    made.aux_loss_enabled = False  # The path works it out, and only for a router that is trained.
    return made


def padded_log_probabilities(path: ModelPath, ids: Tensor, real: Tensor, trained: Tensor) -> Tensor:
    """For one of TRL's padded batches: each next token's log-probability, 0 where not trained."""
    kept, wanted = real.bool().cpu(), (trained.bool() & real.bool()).cpu()
    rows = [
        Targets.of(row[keep].numpy(), want[keep].numpy())
        for row, keep, want in zip(ids.cpu(), kept, wanted, strict=True)
    ]
    scores = path.log_probabilities(rows)
    places = wanted[:, 1:].to(scores.device)
    return scores.new_zeros(places.shape).masked_scatter(places, scores)


def model_on(path: ModelPath) -> Any:
    """What TRL's DPO and KTO losses call in place of the model."""

    def forward(input_ids: Tensor, attention_mask: Tensor, labels: Tensor, **_: object) -> object:
        scores = padded_log_probabilities(path, input_ids, attention_mask, labels != IGNORED)
        # TRL only logs the rest, and `take_figures` drops that part of its log.
        unread = torch.zeros_like(scores)
        return SimpleNamespace(
            log_probs=scores, entropy=unread, mean_logits=unread, is_top1=unread.bool()
        )

    return forward


def take_figures(trainer: Any, names: dict[str, str]) -> dict[str, float]:
    """Empty the trainer's log, and give the last value of each of `names` under xtrain's name."""
    logged: dict[str, Sequence[float]] = {}
    for log in trainer._metrics.values():
        logged |= log
        log.clear()
    return {ours: logged[theirs][-1] for ours, theirs in names.items() if logged.get(theirs)}
