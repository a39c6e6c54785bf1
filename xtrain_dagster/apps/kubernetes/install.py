"""One installation's choices, as a kustomization on top of a shipped overlay."""

import re
from collections.abc import Iterator, Sequence
from typing import Literal, Self
from urllib.parse import urlsplit

import yaml
from pydantic import model_validator

from xtrain_dagster.base.errors import UsageError
from xtrain_dagster.base.ports import is_this_machine
from xtrain_dagster.base.record import Record
from xtrain_dagster.programs.table import PROGRAMS
from xtrain_dagster.recipe.inputs import asked_models
from xtrain_dagster.recipe.load import RecipeFile
from xtrain_dagster.runtime.k8s.job import Manifest
from xtrain_dagster.stages.train.devices import BUILT_IN

Overlay = Literal["cpu", "mi300x", "mi300x-8"]

CARDS: dict[Overlay, int] = {"cpu": 0, "mi300x": 1, "mi300x-8": 8}
LABEL = r"[a-z0-9]([-a-z0-9]{0,61}[a-z0-9])?"
NAME = rf"{LABEL}(\.{LABEL})*"
PATH = r"[a-z0-9]+([._-]+[a-z0-9]+)*"
IMAGE = rf"([\w.-]+(:\d+)?/)?{PATH}(/{PATH})*(:\w[\w.-]{{0,127}})?(@sha256:[0-9a-f]{{64}})?"
WORDS = "lower-case letters, digits and hyphens"
FORMS = {
    "image": (IMAGE, "a reference such as example.com/team/xtrain:1.0"),
    "namespace": (LABEL, f"up to 63 {WORDS}"),
    "storage_class": (NAME, WORDS),
    "pull_secret": (NAME, WORDS),
    "queue": (LABEL, f"up to 63 {WORDS}"),
    "url": (r"https?://[^\s'\"]+", "an http or https address"),
}


class Install(Record):
    image: str
    namespace: str = "xtrain"
    overlay: Overlay = "cpu"
    existing_namespace: bool = False
    storage_class: str | None = None
    pull_secret: str | None = None
    gpu_groups: tuple[int, ...] = ()
    queue: str | None = None
    url: str | None = None

    @model_validator(mode="after")
    def _names_are_legal(self) -> Self:
        for field, (pattern, remedy) in FORMS.items():
            value = getattr(self, field)
            if value is not None and not re.fullmatch(pattern, value, re.ASCII):
                raise UsageError(
                    f"--{field.replace('_', '-')}: {value!r} will not do. Use {remedy}."
                )
        if self.gpu_groups and self.overlay == "cpu":
            raise UsageError(
                "--gpu-group: the overlay cpu has no cards. Choose one with --overlay."
            )
        return self


def kustomization(install: Install, files: Sequence[RecipeFile]) -> Manifest:
    settings = {"XTRAIN_K8S_QUEUE": install.queue, "XTRAIN_URL": install.url}
    literals = [f"{name}={value}" for name, value in settings.items() if value]
    recipes = [f"recipes/{file.name}.yaml" for file in files]
    return {
        "apiVersion": "kustomize.config.k8s.io/v1beta1",
        "kind": "Kustomization",
        "namespace": install.namespace,
        "resources": [f"overlays/{install.overlay}"],
        "images": [{"name": "xtrain", "newName": install.image}],
        "configMapGenerator": [
            {"name": "xtrain-recipes", "behavior": "merge", "files": recipes},
            {"name": "xtrain-settings", "behavior": "merge", "literals": literals},
        ],
        "patches": _patches(install),
    }


def misfits(install: Install, files: Sequence[RecipeFile]) -> list[str]:
    """A notice for each card, trainer, endpoint and key that a recipe will not find there."""
    notices: list[str] = []
    for file in files:
        notices += _endpoint_misfits(file)
        hardware = file.recipe.hardware
        wanted = 1 if hardware.gpus == "auto" else hardware.gpus
        takes_any = hardware.name in ("local", "consumer_gpu") and wanted == 1
        if file.recipe.wants_cards and wanted > CARDS[install.overlay] and not takes_any:
            fitting = next(name for name, cards in CARDS.items() if cards >= wanted)
            notices.append(
                f"{file.name} is written for {wanted} × {hardware.name}, which the overlay "
                f"{install.overlay} does not have. Use --overlay {fitting}."
            )
    inside = f"kubectl -n {install.namespace} exec deployment/xtrain-code --"
    for backend in sorted({file.recipe.train.backend for file in files} - {*BUILT_IN}):
        if PROGRAMS[backend].image:
            notices.append(f"train.backend: {backend} runs through Docker, which a pod lacks.")
        else:
            notices.append(
                f"train.backend: {backend} is in neither of xtrain's images. Install it on the "
                f"shared volume, once: {inside} xtrain backend install {backend}"
            )
    return notices


def _endpoint_misfits(file: RecipeFile) -> Iterator[str]:
    for field, spec in asked_models(file.recipe).items():
        if spec.url and is_this_machine(urlsplit(spec.url).hostname or ""):
            yield (
                f"{file.name}: {field}.url is on this machine, and in a pod it would name the pod. "
                "Give an address that the cluster reaches."
            )
        if spec.api_key_env:
            yield (
                f"{file.name}: {field} needs {spec.api_key_env}, which is not copied from here. "
                "Set it in secrets/credentials.env."
            )


def _patches(install: Install) -> list[Manifest]:
    additions: list[tuple[Manifest, str, object]] = []
    if install.storage_class:
        claim = {"kind": "PersistentVolumeClaim"}
        additions.append((claim, "/spec/storageClassName", install.storage_class))
    if install.pull_secret:
        secrets = [{"name": install.pull_secret}]
        additions.append(({"kind": "ServiceAccount"}, "/imagePullSecrets", secrets))
    for group in install.gpu_groups:
        worker = {"kind": "PodTemplate", "name": "xtrain-worker"}
        additions.append((worker, "/template/spec/securityContext/supplementalGroups/-", group))
    patches = [
        {"target": target, "patch": yaml.safe_dump([{"op": "add", "path": path, "value": value}])}
        for target, path, value in additions
    ]
    # Otherwise applying would relabel a namespace that others use, and deleting would empty it.
    if install.existing_namespace or re.match("default$|kube-", install.namespace):
        removal = "{$patch: delete, apiVersion: v1, kind: Namespace, metadata: {name: xtrain}}"
        patches.append({"target": {"kind": "Namespace"}, "patch": removal})
    return patches
