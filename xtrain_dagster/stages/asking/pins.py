"""A teacher or a judge as it stood when the run began."""

from xtrain_dagster.base.hashing import hash_value
from xtrain_dagster.base.record import Record
from xtrain_dagster.core.invocation import Invocation
from xtrain_dagster.core.stage import Placement
from xtrain_dagster.recipe.teacher import AskedModel
from xtrain_dagster.stages.asking.local_pins import LocalModel, pin_local


class PinnedModel(Record):
    field: str
    """`teacher` or `eval.judge`."""
    spec: AskedModel
    local: LocalModel | None
    """None for an endpoint."""

    @property
    def name(self) -> str:
        """As rows, reports and receipts give it."""
        return self.local.name if self.local else self.spec.model

    @property
    def identity(self) -> str:
        """Of all about it that decides a reply, but for the longest one."""
        if self.local:
            return self.local.identity
        return hash_value([self.spec.url, self.spec.model, self.spec.extra_body])


def pin_asked(invocation: Invocation, spec: AskedModel, field: str) -> PinnedModel:
    local = None if spec.url else pin_local(invocation, spec.model, f"{field}.model")
    return PinnedModel(field=field, spec=spec, local=local)


def placement_of(spec: AskedModel | None) -> Placement:
    return "device" if spec and not spec.url else "worker"
