"""The `receipt` stage."""

from pydantic import JsonValue

from xtrain_dagster.base.hashing import hash_value
from xtrain_dagster.core.invocation import Invocation
from xtrain_dagster.core.stage import Job, Pins, Stage
from xtrain_dagster.stages.asking.pins import PinnedModel, pin_asked
from xtrain_dagster.stages.data.stages import DataInputs
from xtrain_dagster.stages.quantize.stages import ServedInputs
from xtrain_dagster.stages.receipt.key_files import require_key
from xtrain_dagster.store.entry import Entry, Metrics


class ReceiptPins(Pins):
    recipe: str
    """A hash of the file's bytes and of the recipe after overrides: the receipt holds both."""
    teacher: PinnedModel | None
    judge: PinnedModel | None

    def content(self) -> dict[str, JsonValue]:
        asked = {each.field: each.identity for each in (self.teacher, self.judge) if each}
        return {"the recipe": self.recipe, **asked}


class ReleasedInputs(ServedInputs):
    """The stages whose files a release holds, besides the receipt."""

    checkpoint: Entry
    eval_report: Entry
    serving_bundle: Entry

    @property
    def gates(self) -> dict[str, Entry]:
        gates = (self.eval_report, self.quantized_weights)
        return {gate.manifest.kind: gate for gate in gates if gate}


class ReceiptInputs(DataInputs, ReleasedInputs):
    pass


class ReceiptMetrics(Metrics):
    files_signed: int
    key_id: str


ReceiptJob = Job[ReceiptPins, ReceiptInputs]


def _pin(invocation: Invocation) -> ReceiptPins:
    require_key(invocation.home)
    file = invocation.file
    teacher, judge = file.recipe.teacher, file.recipe.eval.judge
    return ReceiptPins(
        recipe=hash_value([file.name, file.sha256, file.recipe.model_dump_json()]),
        teacher=pin_asked(invocation, teacher, "teacher") if teacher else None,
        judge=pin_asked(invocation, judge, "eval.judge") if judge else None,
    )


RECEIPT = Stage(
    name="receipt",
    description="The signed record of what the release was made from, and its model card.",
    version=5,
    build="xtrain_dagster.stages.receipt.build:build",
    pin=_pin,
    inputs=ReceiptInputs,
    metrics=ReceiptMetrics,
    records_run=True,
    copy=("receipt.json", "receipt.output"),
    reads=("receipt.include", "meta"),
)
