"""A Deployment and Service that serve a recipe's live release from the shared volume."""

import re
from pathlib import Path
from typing import Any

import yaml

from xtrain_dagster.guard.variables import API_KEY
from xtrain_dagster.inference.command import (
    KEY_VARIABLE,
    MIDDLEWARE,
    SERVERS,
    Bundle,
    keyed,
    server_command,
)
from xtrain_dagster.inference.llama_command import LLAMA_KEY_VARIABLE, gpu_flags, serving_command
from xtrain_dagster.inference.programs import NO_USAGE_REPORTS
from xtrain_dagster.models.weights import GGUF

Manifest = dict[str, Any]

MOUNT = "/releases"
MIDDLEWARE_MOUNT = "/opt/xtrain-key"
KEY_SOURCE = {"secretKeyRef": {"name": "xtrain-api", "key": API_KEY}}
HOME_VOLUME: Manifest = {"name": "home", "persistentVolumeClaim": {"claimName": "xtrain-home"}}
LLAMA_IMAGE = "ghcr.io/ggml-org/llama.cpp"
CARD_RESOURCES = {"rocm": "amd.com/gpu", "cuda": "nvidia.com/gpu"}


def manifest(
    bundle: Bundle,
    recipe_name: str,
    gfx_arch: str,
    *,
    float32: bool = False,
    text_only: bool = False,
) -> str:
    """For vLLM or SGLang."""
    name, port = _name(recipe_name), bundle.serve.port
    command = server_command(
        bundle, f"{MOUNT}/live/model", "0.0.0.0", port, float32=float32, text_only=text_only
    )
    command = keyed(_unexpanded(command), f"$({KEY_VARIABLE})")
    container: Manifest = {
        "name": "server",
        "image": bundle.serve.image or SERVERS[bundle.serve.backend].image_for(gfx_arch),
        "command": command,
        "env": [
            *({"name": key, "value": value} for key, value in NO_USAGE_REPORTS.items()),
            {"name": KEY_VARIABLE, "valueFrom": KEY_SOURCE},
        ],
        "ports": [{"containerPort": port}],
        "resources": {"limits": {"amd.com/gpu": bundle.serve.tensor_parallel}},
        **_probes(port),
        "volumeMounts": [_releases(recipe_name), {"name": "shm", "mountPath": "/dev/shm"}],
    }
    volumes = [HOME_VOLUME, {"name": "shm", "emptyDir": {"medium": "Memory"}}]
    others = []
    if bundle.serve.backend == "sglang":
        command += ["--log-level", "warning"]  # At `info` it logs its arguments, and so the key.
    else:
        others.append(_middleware(name))
        volumes.append({"name": "key", "configMap": {"name": name}})
        container["volumeMounts"].append({"name": "key", "mountPath": MIDDLEWARE_MOUNT})
        container["env"].append({"name": "PYTHONPATH", "value": MIDDLEWARE_MOUNT})
    return _documents(name, port, container, volumes, others)


def llama_manifest(bundle: Bundle, folder: Path, recipe_name: str, device_kind: str) -> str:
    """For the kind of device that scored the GGUF file in `folder`."""
    serve = bundle.serve
    command = serving_command(bundle, folder, f"{MOUNT}/live/model/{GGUF}", "0.0.0.0", serve.port)
    tag, resources = "server", {}
    if device_kind in CARD_RESOURCES:
        tag += f"-{device_kind}"
        command += gpu_flags(serve.tensor_parallel)
        resources = {"limits": {CARD_RESOURCES[device_kind]: serve.tensor_parallel}}
    container = {
        "name": "server",
        "image": serve.image or f"{LLAMA_IMAGE}:{tag}",
        "args": _unexpanded(command[1:]),  # The image's entry point is llama-server.
        "env": [{"name": LLAMA_KEY_VARIABLE, "valueFrom": KEY_SOURCE}],
        "ports": [{"containerPort": serve.port}],
        "resources": resources,
        **_probes(serve.port),
        "volumeMounts": [_releases(recipe_name)],
    }
    return _documents(_name(recipe_name), serve.port, container, [HOME_VOLUME], [])


def _name(recipe_name: str) -> str:
    return re.sub("[^a-z0-9]+", "-", f"xtrain-{recipe_name}".lower())[:63].rstrip("-")


def _unexpanded(command: list[str]) -> list[str]:
    """Kubernetes would expand $(NAME) in a user's text."""
    return [word.replace("$", "$$") for word in command]


def _probes(port: int) -> Manifest:
    health = {"path": "/health", "port": port}
    return {
        "startupProbe": {"httpGet": dict(health), "periodSeconds": 10, "failureThreshold": 180},
        "readinessProbe": {"httpGet": dict(health)},
    }


def _releases(recipe_name: str) -> Manifest:
    folder = f"releases/{recipe_name}"
    return {"name": "home", "mountPath": MOUNT, "subPath": folder, "readOnly": True}


def _documents(
    name: str, port: int, container: Manifest, volumes: list[Manifest], others: list[Manifest]
) -> str:
    labels = {"app.kubernetes.io/name": name}
    deployment = {
        "apiVersion": "apps/v1",
        "kind": "Deployment",
        "metadata": {"name": name},
        "spec": {
            "replicas": 1,
            "selector": {"matchLabels": dict(labels)},
            "template": {
                "metadata": {"labels": dict(labels)},
                "spec": {"containers": [container], "volumes": volumes},
            },
        },
    }
    service = {
        "apiVersion": "v1",
        "kind": "Service",
        "metadata": {"name": name},
        "spec": {"selector": labels, "ports": [{"port": port}]},
    }
    return yaml.safe_dump_all([deployment, service, *others], sort_keys=False)


def _middleware(name: str) -> Manifest:
    """The source of what checks the key, since vLLM's image has no xtrain."""
    data = {MIDDLEWARE.name: MIDDLEWARE.read_text("utf-8")}
    return {"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": name}, "data": data}
