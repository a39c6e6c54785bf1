"""How many devices share a training run, and what cannot work on several."""

from importlib.metadata import version

from pydantic import JsonValue

from xtrain_dagster.base.device import Device
from xtrain_dagster.base.errors import UsageError
from xtrain_dagster.recipe.methods import Kto, QLora, Reinforcement
from xtrain_dagster.recipe.schema import Recipe
from xtrain_dagster.recipe.train import Train

BUILT_IN = ("trl_local", "trl_cpu")
UNSHARDABLE_OPTIMIZERS = ("adafactor", "adamw_8bit")
"""Their state for one weight depends on its neighbours, so it cannot be cut into rows."""
SHARDS_BYTES_SINCE = (2, 13)
"""The oldest torch whose FSDP2 is known to take weights that are not floats."""


def world_size(recipe: Recipe, device: Device) -> int:
    return device.count * recipe.hardware.nodes


def is_sharded(recipe: Recipe, device: Device) -> bool:
    return recipe.train.fsdp.enabled and world_size(recipe, device) > 1


def why_left_whole(train: Train) -> str | None:
    """Why FSDP cannot shard a QLoRA run's quantized weights, if it cannot."""
    if not isinstance(train.method, QLora):
        return None
    if train.method.quant_bits == 8:
        return "bitsandbytes keeps its own hold on 8-bit weights"
    if tuple(map(int, version("torch").split(".")[:2])) < SHARDS_BYTES_SINCE:
        return "sharding 4-bit weights needs torch {}.{}".format(*SHARDS_BYTES_SINCE)
    return None


def batch_pins(recipe: Recipe, device: Device) -> dict[str, JsonValue]:
    """What a checkpoint's key holds of `train.batch`, `train.fsdp` and the number of devices.

    The built-in trainer learns the same from a step however it is divided, so an unfinished run
    can go on with other devices.
    """
    train, devices = recipe.train, world_size(recipe, device)
    if train.backend not in BUILT_IN:
        return {
            "the number of devices": devices,
            "train.batch": train.batch.model_dump(mode="json"),
            "train.fsdp": train.fsdp.model_dump(mode="json"),
        }
    pins: dict[str, JsonValue] = {"the batch over all devices": train.batch.size(devices)}
    if isinstance(train.method, Kto):
        pins["train.batch.per_device"] = train.batch.per_device
    return pins


def check_devices(recipe: Recipe, device: Device) -> None:
    """For the built-in trainer."""
    train, devices = recipe.train, world_size(recipe, device)
    if is_sharded(recipe, device) and train.optimizer.name in UNSHARDABLE_OPTIMIZERS:
        raise UsageError(
            f"train.optimizer.name: {train.optimizer.name}'s state cannot be sharded. Use "
            f"adamw_torch_fused, whose state train.fsdp divides by {devices}, or turn train.fsdp "
            "off."
        )
    if isinstance(train.method, Reinforcement):
        _check_groups(recipe, devices, train.method.num_generations)


def _check_groups(recipe: Recipe, devices: int, group: int) -> None:
    batch = recipe.train.batch
    replies = batch.size(devices)
    if replies % group == 0:
        return
    if batch.global_size:
        step, change = f"{replies}", f"global_size to {replies + -replies % group}"
    else:
        factors = [batch.per_device, batch.grad_accum] + ([devices] if devices > 1 else [])
        sizes = range(batch.per_device, batch.per_device + group)
        enough = next(n for n in sizes if n * batch.grad_accum * devices % group == 0)
        step, change = " × ".join(map(str, factors)), f"per_device to {enough}"
    divisors = [str(n) for n in range(2, min(replies, 64) + 1) if replies % n == 0]
    other = f", or num_generations to {' or '.join(divisors)}" if divisors else ""
    raise UsageError(
        f"train.batch: a step of {step} replies does not divide into groups of num_generations "
        f"({group}). Set {change}{other}."
    )
