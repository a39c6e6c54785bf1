"""The folder that `kubectl apply -k` takes."""

import os
import secrets
import shlex
import shutil
import tempfile
from collections.abc import Sequence
from pathlib import Path

import yaml

from xtrain_dagster.apps.kubernetes.inputs import DATA, Upload
from xtrain_dagster.apps.kubernetes.install import Install, kustomization
from xtrain_dagster.base.errors import UsageError, is_disk_full
from xtrain_dagster.base.files import write_atomically
from xtrain_dagster.guard.variables import SECRETS
from xtrain_dagster.recipe.load import RecipeFile

MANIFESTS = Path(__file__).with_name("manifests")
HEADER = "# Written by xtrain k8s (format 1), which replaces this folder each time.\n"
MOST_RECIPE_BYTES = 180_000
"""`kubectl apply` keeps a second copy of a ConfigMap in an annotation of at most 256 KiB."""

OWN_KUSTOMIZATION = """\
# Yours to edit: xtrain k8s leaves this file and the values in secrets/ as they are.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - generated
secretGenerator:
  - name: xtrain-postgres
    behavior: merge
    envs: [secrets/postgres.env]
    # PostgreSQL reads its password once, so a new one would lock Dagster out.
    options: {immutable: true, disableNameSuffixHash: true}
  - name: xtrain-api
    behavior: merge
    envs: [secrets/api.env]
    options: {disableNameSuffixHash: true}
  - name: xtrain-credentials
    behavior: merge
    envs: [secrets/credentials.env]
    options: {disableNameSuffixHash: true}
"""
CREDENTIALS = """\
# NAME=value, without quotes. Each becomes a variable of xtrain's pods.
# HF_TOKEN=
# XTRAIN_SEND=1
"""


def render(
    install: Install, files: Sequence[RecipeFile], uploads: Sequence[Upload], out: Path
) -> None:
    try:
        _require_ours(out)
        _write_generated(install, files, uploads, out)
        if not (own := out / "kustomization.yaml").exists():
            write_atomically(own, OWN_KUSTOMIZATION)
        _write_secrets(out / "secrets")
    except OSError as error:
        if is_disk_full(error):
            raise
        raise UsageError(f"--out: cannot write {out}: {error.strerror}.") from None


def _require_ours(out: Path) -> None:
    marker = out / "generated" / "kustomization.yaml"
    if marker.exists() and marker.read_bytes().startswith(HEADER.strip().encode()):
        return
    # A checkout that ignores generated/ has only the other two.
    restored = not marker.parent.exists() and (out / "secrets" / ".gitignore").exists()
    if out.exists() and not restored and any(not p.name.startswith(".") for p in out.iterdir()):
        raise UsageError(
            f"--out: {out} holds files that this xtrain did not write. Give a new or empty folder."
        )


def _write_generated(
    install: Install, files: Sequence[RecipeFile], uploads: Sequence[Upload], out: Path
) -> None:
    recipes = {f"recipes/{file.name}.yaml": file.path.read_bytes() for file in files}
    if (size := sum(map(len, recipes.values()))) > MOST_RECIPE_BYTES:
        raise UsageError(
            f"The recipes hold {size:,} bytes, and their ConfigMap takes {MOST_RECIPE_BYTES:,}. "
            "Name fewer of them."
        )
    shipped = {
        str(path.relative_to(MANIFESTS)): path.read_bytes() for path in MANIFESTS.glob("**/*.yaml")
    }
    own = HEADER + yaml.safe_dump(kustomization(install, files), sort_keys=False)
    written = {"kustomization.yaml": own.encode(), "upload.sh": _upload_script(install, uploads)}
    out.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".", dir=out) as scratch:
        new, target = Path(scratch, "new"), out / "generated"
        for name, content in (shipped | recipes | written).items():
            write_atomically(new / name, content)
        if target.exists():
            shutil.move(target, Path(scratch, "old"))
        new.rename(target)


def _write_secrets(folder: Path) -> None:
    folder.mkdir(mode=0o700, exist_ok=True)
    contents = {
        ".gitignore": "*.env\n",
        "postgres.env": f"DAGSTER_PG_PASSWORD={secrets.token_hex(24)}\n",
        "credentials.env": CREDENTIALS,
    }
    for name, content in contents.items():
        if not (folder / name).exists():
            write_atomically(folder / name, content)
            os.chmod(folder / name, 0o600)
    api = folder / "api.env"
    lines = api.read_bytes().splitlines() if api.exists() else []
    present = {line.partition(b"=")[0].strip() for line in lines}
    if missing := [name for name in SECRETS if name.encode() not in present]:
        lines += [f"{name}={secrets.token_hex(24)}".encode() for name in missing]
        write_atomically(api, b"\n".join(lines) + b"\n")
        os.chmod(api, 0o600)


def _upload_script(install: Install, uploads: Sequence[Upload]) -> bytes:
    kubectl = f'kubectl "$@" --namespace {install.namespace}'
    lines = [
        "#!/usr/bin/env bash",
        f"# Copies the files that the recipes name to {DATA}. Its arguments go to kubectl.",
        "set -euo pipefail",
        "export COPYFILE_DISABLE=1  # macOS would add a ._ file for each.",
        f"{kubectl} rollout status deployment/xtrain-code",
    ]
    for upload in uploads:
        pack = ["tar", "-c", "-h", "-f", "-", "-C", str(upload.folder), f"./{upload.name}"]
        unpack = f"{kubectl} exec -i deployment/xtrain-code -- tar -x -f - -C {DATA}"
        lines.append(f"{shlex.join(pack)} |\n  {unpack}")
    return os.fsencode("\n".join(lines) + "\n")
