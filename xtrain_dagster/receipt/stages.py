"""The `receipt` stage."""

from pydantic import JsonValue

from xtrain_dagster.hashing import hash_value
from xtrain_dagster.pipeline.launch import Launch
from xtrain_dagster.pipeline.stage import Pins, Stage
from xtrain_dagster.receipt.key_files import require_key


class ReceiptPins(Pins):
    recipe: str
    """A hash of the file's bytes and of the recipe after overrides: the receipt holds both."""

    def content(self) -> dict[str, JsonValue]:
        return {"the recipe": self.recipe}


def _pin(launch: Launch) -> ReceiptPins:
    require_key(launch.home)
    file = launch.file
    return ReceiptPins(recipe=hash_value([file.name, file.sha256, file.recipe.model_dump_json()]))


RECEIPT = Stage(
    name="receipt",
    description="The signed record of what the release was made from, and its model card.",
    version=4,
    build="xtrain_dagster.receipt.build:build",
    pin=_pin,
    inputs=(
        "source_rows",
        "dataset_shards",
        "token_shards",
        "data_check",
        "autotune_plan",
        "checkpoint",
        "baseline_report",
        "eval_report",
        "quantized_weights",
        "merged_weights",
        "serving_bundle",
    ),
    reads=("receipt.include", "meta"),
)
