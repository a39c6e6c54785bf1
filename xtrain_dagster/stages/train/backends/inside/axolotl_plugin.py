"""The plugin, the trainers and the rewards that the Axolotl configuration names."""

from collections.abc import Callable
from functools import cache
from pkgutil import resolve_name
from typing import Any

import torch
from axolotl.common.datasets import TrainDatasetMeta
from axolotl.integrations.base import BasePlugin
from datasets import Dataset

from xtrain_dagster.stages.train.backends.inside.orders import Orders
from xtrain_dagster.stages.train.backends.inside.rewards import reward
from xtrain_dagster.stages.train.backends.inside.steering import Tokenized, continue_adapter, steer

TRAINERS = {
    "dpo": "dpo.trainer:AxolotlDPOTrainer",
    "orpo": "trl:AxolotlORPOTrainer",
    "kto": "trl:AxolotlKTOTrainer",
    "grpo": "grpo.trainer:AxolotlGRPOTrainer",
}


class Plugin(BasePlugin):
    def load_datasets(self, cfg: Any, preprocess: bool = False) -> TrainDatasetMeta:
        """Axolotl's own loader would shuffle the rows, and tokenize a pair's again."""
        if cfg.device == "cpu":  # It takes each rank for a card, and reads this before other hooks.
            cfg.device_map = {"": "cpu"}
        rows = Dataset.from_file(cfg.datasets[0]["path"])
        return TrainDatasetMeta(rows, total_num_steps=cfg.max_steps)

    def pre_lora_load(self, cfg: Any, model: Any) -> None:
        torch.manual_seed(cfg.seed)  # Axolotl seeds only once the adapter has been drawn.

    def post_lora_load(self, cfg: Any, model: Any) -> None:
        if cfg.adapter:
            continue_adapter(model, Orders.read())

    def get_training_args(self, cfg: Any) -> dict[str, bool]:
        return {"use_cpu": cfg.device == "cpu", "average_tokens_across_devices": not cfg.rl}

    def post_trainer_create(self, cfg: Any, trainer: Any) -> None:
        if not cfg.rl:
            # Axolotl averages the micro-batches' means, so that a short reply's tokens count more.
            model = trainer.model.get_base_model() if cfg.adapter else trainer.model
            trainer.model_accepts_loss_kwargs = getattr(model, "accepts_loss_kwargs", True)
        steer(trainer, Orders.read())


@cache
def __getattr__(name: str) -> type | Callable[..., Any]:
    """`dpo` and the like, and `reward_0` and on. Importing every trainer would take seconds."""
    if name in TRAINERS:
        trainer = resolve_name(f"axolotl.core.trainers.{TRAINERS[name]}")
        return type(trainer.__name__, (Tokenized, trainer), {})
    if name.startswith("reward_"):
        return reward(int(name.removeprefix("reward_")))
    raise AttributeError(name)
