"""What the manifests tell each pod about the cluster."""

import os
from typing import Literal

from pydantic import Field, ValidationError

from xtrain_dagster.base.errors import UsageError
from xtrain_dagster.base.record import Record

CardName = Literal["none", "mi300x", "mi325x", "mi350x", "mi355x"]


class Cluster(Record):
    card: CardName = Field(alias="XTRAIN_K8S_CARD")
    cards: int = Field(alias="XTRAIN_K8S_CARDS", ge=0)
    """On each node."""
    cores: int = Field(alias="XTRAIN_CORES", ge=1)
    """Of a worker's pod, for each of its cards. So is the memory."""
    memory_gib: int = Field(alias="XTRAIN_K8S_MEMORY_GIB", ge=1)
    queue: str | None = Field(alias="XTRAIN_K8S_QUEUE", default=None)
    """Kueue's."""
    namespace: str = Field(alias="XTRAIN_K8S_NAMESPACE")
    pod: str = Field(alias="XTRAIN_K8S_POD")
    """The one that this process is in."""


def on_cluster() -> bool:
    return bool(os.environ.get("XTRAIN_K8S_CARD"))


def read_cluster() -> Cluster:
    names = [field.alias or "" for field in Cluster.model_fields.values()]
    try:
        return Cluster.model_validate({name: os.environ[name] for name in names if os.getenv(name)})
    except ValidationError as error:
        problems = [f"{each['loc'][0]}: {each['msg']}." for each in error.errors()]
        raise UsageError(
            f"{' '.join(problems)} The manifests set these: see the ConfigMap xtrain-settings."
        ) from None
