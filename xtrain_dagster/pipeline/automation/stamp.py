"""Two hashes that tell whether a run could come out differently, without reading the data."""

from collections.abc import Callable, Mapping

from pydantic import Field

from xtrain_dagster.base.errors import XtrainError
from xtrain_dagster.base.hashing import hash_value
from xtrain_dagster.base.record import Record
from xtrain_dagster.core.invocation import Invocation
from xtrain_dagster.core.stage import Pins, Stage
from xtrain_dagster.pipeline.graph import STAGES
from xtrain_dagster.recipe.functions import pin_function
from xtrain_dagster.recipe.inputs import asked_models
from xtrain_dagster.stages.asking.local_pins import find_local
from xtrain_dagster.stages.data.sources.feedback_counts import feedback_stamp
from xtrain_dagster.stages.data.sources.table import sources_of
from xtrain_dagster.stages.data.stages import SOURCE_ROWS
from xtrain_dagster.stages.data.watch import source_stamp
from xtrain_dagster.stages.generate.stages import WRITTEN_ROWS
from xtrain_dagster.stages.generate.teacher_stage import TEACHER_ANSWERS

PIN_THE_DATA = (WRITTEN_ROWS, SOURCE_ROWS, TEACHER_ANSWERS)


class Watched(Record):
    """What the sensor watches."""

    data: str
    model: str
    """A Hub commit, a folder's content or a parent recipe's live release. It covers a teacher and
    a judge that xtrain runs."""
    feedback: str | None = Field(default=None, exclude_if=lambda stamp: stamp is None)

    @property
    def settling(self) -> "Watched":
        """What must be still before a run. Feedback is written whole, and may never be still."""
        return self.model_copy(update={"feedback": None})


def watched(invocation: Invocation) -> Watched:
    """A source or model that cannot be reached is a state too, which ends when it is back."""

    def identity(field: str, name: str) -> object:
        return _or_its_error(lambda: find_local(invocation, name, f"{field}.model").identity)

    base = _or_its_error(lambda: invocation.base_model().identity)
    specs = asked_models(invocation.recipe)
    asked = [identity(field, spec.model) for field, spec in specs.items() if not spec.url]
    feedback = _or_its_error(lambda: feedback_stamp(invocation.file, invocation.home))
    return Watched(
        data=hash_value(_or_its_error(lambda: source_stamp(invocation.file)))[:16],
        model=hash_value([base, *asked] if asked else base)[:16],
        feedback=hash_value(feedback)[:16] if feedback else None,
    )


def settings_stamp(invocation: Invocation, frozen: Mapping[str, Pins] | None = None) -> str:
    """The recipe, and all else that it names. `frozen` saves a run from looking twice."""
    recipe, frozen = invocation.recipe, frozen or {}

    def pinned(stage: Stage[Pins]) -> object:
        # The data has its own stamp, and the receipt would change with a comment in the recipe.
        if stage in PIN_THE_DATA or stage.records_run or stage.skip(recipe):
            return stage.version
        return stage.version, _or_its_error(
            lambda: (frozen.get(stage.name) or stage.pin(invocation)).content()
        )

    def transform(field: str, reference: str) -> object:
        return _or_its_error(lambda: pin_function(reference, field, invocation.file).digest)

    transforms = [
        transform(field, spec.transform)
        for field, _, spec in sources_of(recipe.data)
        if spec.transform
    ]
    fields = recipe.model_dump(mode="json", exclude={"automation", "predict"})
    return hash_value([fields, transforms, invocation.send, *map(pinned, STAGES)])


def _or_its_error(look: Callable[[], object]) -> object:
    try:
        return look()
    except XtrainError as error:
        return "out of reach" if error.transient else str(error)
