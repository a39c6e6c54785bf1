"""The software and device that built something, noted at the time it was built."""

import json
import os
import platform
from functools import cache
from importlib import metadata
from pathlib import Path

from xtrain_dagster.base.device import Device
from xtrain_dagster.base.processes import output_of
from xtrain_dagster.base.record import Record
from xtrain_dagster.base.version import VERSION

LIBRARIES = (
    "torch",
    "transformers",
    "tokenizers",
    "trl",
    "peft",
    "bitsandbytes",
    "datasets",
    "sentence-transformers",
    "lm-eval",
    "amd-quark",
    "dagster",
)


class Commit(Record):
    sha: str
    dirty: bool = False


class Origin(Record):
    device: Device
    versions: dict[str, str]
    commits: dict[str, Commit]
    """Of xtrain, and of each library that was installed from git."""
    container_digest: str | None


def current_origin(device: Device) -> Origin:
    versions, commits = _software()
    digest = os.environ.get("XTRAIN_CONTAINER_DIGEST") or None
    return Origin(device=device, versions=versions, commits=commits, container_digest=digest)


def commit_of(file: Path) -> Commit | None:
    """The commit of the repository that tracks this file, if one does."""

    def git(*arguments: str) -> str | None:
        command = ["git", "--literal-pathspecs", "--no-optional-locks", *arguments]
        return output_of(command, 30, file.parent)

    if git("ls-files", "--error-unmatch", "--", file.name) is None:
        return None
    changes, sha = git("status", "--porcelain", "--untracked-files=no"), git("rev-parse", "HEAD")
    if changes is None or sha is None:
        return None
    return Commit(sha=sha.strip(), dirty=bool(changes))


@cache
def _software() -> tuple[dict[str, str], dict[str, Commit]]:
    versions = {"python": platform.python_version(), "xtrain-dagster": VERSION}
    commits = {}
    if checkout := commit_of(Path(__file__)):
        commits["xtrain-dagster"] = checkout
    for name in ("xtrain-dagster", *LIBRARIES):
        try:
            package = metadata.distribution(name)
        except metadata.PackageNotFoundError:
            continue
        versions.setdefault(name, package.version)
        if vcs := json.loads(package.read_text("direct_url.json") or "{}").get("vcs_info"):
            commits[name] = Commit(sha=vcs["commit_id"])
    return versions, commits
