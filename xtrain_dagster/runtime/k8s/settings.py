"""What the manifests tell each pod about the cluster."""

import os
from typing import Literal

from pydantic import Field, ValidationError

from xtrain_dagster.base.errors import UsageError
from xtrain_dagster.base.record import Record

CardName = Literal["none", "mi300x", "mi325x", "mi350x", "mi355x"]

VARIABLES = {
    "card": "XTRAIN_K8S_CARD",
    "cards": "XTRAIN_K8S_CARDS",
    "cores": "XTRAIN_CORES",
    "memory_gib": "XTRAIN_K8S_MEMORY_GIB",
    "queue": "XTRAIN_K8S_QUEUE",
    "namespace": "XTRAIN_K8S_NAMESPACE",
    "pod": "XTRAIN_K8S_POD",
}


class Cluster(Record):
    card: CardName
    cards: int = Field(ge=0)
    """On each node."""
    cores: int = Field(ge=1)
    """Of a worker's pod, for each of its cards. So is the memory."""
    memory_gib: int = Field(ge=1)
    queue: str | None = None
    """Kueue's."""
    namespace: str
    pod: str
    """The one that this process is in."""


def on_cluster() -> bool:
    return bool(os.environ.get(VARIABLES["card"]))


def read_cluster() -> Cluster:
    given = {field: value for field, name in VARIABLES.items() if (value := os.environ.get(name))}
    try:
        return Cluster.model_validate(given)
    except ValidationError as error:
        problems = [f"{VARIABLES[str(each['loc'][0])]}: {each['msg']}." for each in error.errors()]
        raise UsageError(
            f"{' '.join(problems)} The manifests set these: see the ConfigMap xtrain-settings."
        ) from None
