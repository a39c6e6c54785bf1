"""torchtune's own recipes, fed xtrain's steps and saving between them.

By themselves they save only after an epoch, and the LoRA ones resume with the schedule begun anew.
"""

import runpy
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pyarrow as pa
import torch
import torchtune
from torchtune import config
from torchtune.data import padded_collate_dpo, padded_collate_sft

from xtrain_dagster.stages.train.backends.inside.orders import STATES, Orders, pair_columns
from xtrain_dagster.stages.train.backends.inside.pace import Pace

FIGURES = {
    "loss": "loss",
    "lr": "learning_rate",
    "grad_norm": "grad_norm",
    "rewards/margins": "margin",
    "rewards/accuracies": "accuracy",
}


class Rows:
    """The data set, its sampler and its loader in one."""

    def __init__(self, tokenizer: Any, path: str) -> None:
        self.table = pa.ipc.open_stream(pa.memory_map(path)).read_all()
        self.pad_id, self.orders, self.sampler = tokenizer.pad_id, Orders.read(), self

    def set_epoch(self, epoch: int) -> None:
        """There is one, which holds all of the recipe's."""

    def __len__(self) -> int:
        """Of the whole run, from which the recipe works out its schedule."""
        return len(self.orders.own_batches())

    def __iter__(self) -> Iterator[Any]:
        for step in self.orders.batches[self.orders.start :]:
            for batch in step:
                yield self._collate([self.table.slice(row, 1).to_pylist()[0] for row in batch])

    def _collate(self, rows: list[dict[str, list[int]]]) -> Any:
        if self.orders.method == "dpo":
            return padded_collate_dpo([pair_columns(row) for row in rows], self.pad_id)
        samples = [{"tokens": row["input_ids"], "labels": row["labels"]} for row in rows]
        return padded_collate_sft(samples, self.pad_id)


class Steering:
    """The metric logger, which a recipe calls after each step."""

    def log_config(self, _: object) -> None:
        """The checkpoint's folder keeps it."""

    def close(self) -> None:
        """Nothing is buffered."""

    def begin(self, recipe: Any, orders: Orders) -> None:
        self.recipe = recipe
        self.trained = {n: p for n, p in recipe._model.named_parameters() if p.requires_grad}
        if orders.start:
            self._restore(orders.start)
        self.pace = Pace(orders)

    def log_dict(self, logs: dict[str, Any], step: int) -> None:
        action = self.pace.after(step)
        if action.snapshot:
            self.recipe.save_checkpoint(epoch=step)
        figures = {ours: float(logs[theirs]) for theirs, ours in FIGURES.items() if theirs in logs}
        self.pace.stepped(step, figures)
        if action.save:
            self.pace.saving(step)
            self._save(step)
            self.pace.saved(step)
        if action.finish:
            sys.exit(0)

    def _save(self, step: int) -> None:
        state = {
            "weights": [weight.detach() for weight in self.trained.values()],
            "optimizer": self.recipe._optimizer.state_dict(),
            "schedule": self.recipe._lr_scheduler.state_dict(),
            "random": torch.get_rng_state(),
            "random_on_card": torch.cuda.get_rng_state_all() if torch.cuda.is_available() else [],
        }
        _state_file(step).parent.mkdir(parents=True, exist_ok=True)
        torch.save(state, _state_file(step))

    def _restore(self, step: int) -> None:
        state = torch.load(_state_file(step), map_location="cpu")
        for weight, saved in zip(self.trained.values(), state["weights"], strict=True):
            weight.data.copy_(saved)
        self.recipe._optimizer.load_state_dict(state["optimizer"])
        self.recipe._lr_scheduler.load_state_dict(state["schedule"])
        self.recipe.global_step = step
        torch.set_rng_state(state["random"])
        torch.cuda.set_rng_state_all(state["random_on_card"])


def _state_file(step: int) -> Path:
    return Path(STATES, f"checkpoint-{step}", "state.pt")


def recipe_file(cfg: Any, method: str) -> Path:
    tuned = "lora_finetune" if "lora_rank" in cfg.model else "full_finetune"
    name = f"{'lora_dpo' if method == 'dpo' else tuned}_single_device.py"
    return Path(torchtune.__file__).parents[1] / "recipes" / name


@config.parse
def main(cfg: Any) -> None:
    orders = Orders.read()
    # Their package refuses to be imported.
    names = runpy.run_path(str(recipe_file(cfg, orders.method)))
    recipe = next(kind for name, kind in names.items() if name.endswith("SingleDevice"))(cfg=cfg)

    def set_up_data(cfg_dataset: Any, **_: object) -> object:
        rows = config.instantiate(cfg_dataset, recipe._tokenizer)
        return (rows, rows) if orders.method == "dpo" else rows

    recipe._setup_data = set_up_data
    recipe.setup(cfg=cfg)
    recipe._metric_logger.begin(recipe, orders)
    recipe.train()


if __name__ == "__main__":
    main()
