"""What a rerun made, against what the receipt records."""

import os
from collections.abc import Iterator, Mapping

from xtrain_dagster.base.record import Record
from xtrain_dagster.base.redaction import HIDDEN
from xtrain_dagster.releases.receipt import Receipt
from xtrain_dagster.releases.release import TENSORS
from xtrain_dagster.stages.data.stages import DATASET_SHARDS, SOURCE_ROWS, TOKEN_SHARDS
from xtrain_dagster.stages.receipt.contents import files_in
from xtrain_dagster.stages.receipt.unasked import not_repeated
from xtrain_dagster.stages.train.stages import CHECKPOINT
from xtrain_dagster.store.entry import Manifest

DATA = (SOURCE_ROWS.name, DATASET_SHARDS.name, TOKEN_SHARDS.name)


class RerunComparison(Record):
    reproduced: bool
    """Whether the trained and the served tensors came out the same, byte for byte."""
    stages: dict[str, str]
    """`same`, or what differs."""
    conditions: tuple[str, ...]
    """What was not as it had been."""


def compare(receipt: Receipt, rebuilt: Mapping[str, Manifest]) -> RerunComparison:
    """`rebuilt` lacks the stages whose stored results were used."""
    stages = {}
    for name in DATA:
        if name in rebuilt:
            is_same = rebuilt[name].output.identity == receipt.stages[name].identity
            stages[name] = "same" if is_same else "differs"
    # The subjects are what the folder was checked against, whatever else the receipt says.
    trained = files_in("checkpoint/", receipt.files)
    served = {name: sha for name, sha in receipt.files.items() if name.startswith("model/")}
    weights = {
        CHECKPOINT.name: _tensors(trained, rebuilt[CHECKPOINT.name]),
        receipt.served_stage: _tensors(served, rebuilt[receipt.served_stage]),
    }
    return RerunComparison(
        reproduced=set(weights.values()) == {"same"},
        stages=stages | weights,
        conditions=tuple(_conditions(receipt, rebuilt)),
    )


def _tensors(then: Mapping[str, str], now: Manifest) -> str:
    hashes = {name: info.sha256 for name, info in now.files.items()}
    names = sorted(name for name in {*then, *hashes} if name.endswith(TENSORS))
    different = [name for name in names if then.get(name) != hashes.get(name)]
    if not names:
        return "has no tensors to compare"
    return f"differs in {', '.join(different)}" if different else "same"


def _conditions(receipt: Receipt, rebuilt: Mapping[str, Manifest]) -> Iterator[str]:
    yield from not_repeated(receipt, has_shards=DATASET_SHARDS.name not in rebuilt)
    if SOURCE_ROWS.name not in rebuilt and not receipt.recipe["data"].get("generate"):
        yield "The data has changed or gone, so the rerun began from the stored source_rows."
    for name in (name for name in DATA if name in rebuilt):
        if rebuilt[name].ingredients.version != receipt.stages[name].ingredients.version:
            yield f"This xtrain builds {name} differently from the one that made the release."
    for name, value in receipt.recipe["train"]["env"].items():
        if HIDDEN in value and name not in os.environ:
            yield f"The recipe set {name}, whose value no receipt holds. The rerun went without it."
    then, now = receipt.stages[CHECKPOINT.name].origin, rebuilt[CHECKPOINT.name].output.origin
    if not then or not now:
        return
    if then.device.name != now.device.name:
        yield f"It was trained on {then.device.name}, and now on {now.device.name}."
    for name, version in then.versions.items():
        if now.versions.get(name, version) != version:
            yield f"It was trained with {name} {version}, and now with {now.versions[name]}."
