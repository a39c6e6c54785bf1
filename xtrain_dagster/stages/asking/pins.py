"""A teacher or a judge as it stood when the run began."""

import os
import re

from xtrain_dagster.base.errors import UsageError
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

    def read_key(self) -> str | None:
        """Refuses one that is missing. Call it only where something is to be asked."""
        if (variable := self.spec.api_key_env) is None:
            return None
        key, place = os.environ.get(variable, "").strip(), f"{self.field}.api_key_env"
        if not key:
            raise UsageError(f"{place}: {variable} is not set. Set it to the endpoint's key.")
        if not re.fullmatch(r"[!-~]+", key):
            raise UsageError(
                f"{place}: {variable} holds a space, or a character that no key has. Set it to "
                "the key alone."
            )
        return key


def pin_asked(invocation: Invocation, spec: AskedModel, field: str) -> PinnedModel:
    local = None if spec.url else pin_local(invocation, spec.model, f"{field}.model")
    return PinnedModel(field=field, spec=spec, local=local)


def placement_of(spec: AskedModel | None) -> Placement:
    return "device" if spec and not spec.url else "worker"
