"""The one Dagster instance that the command line and the UI share."""

import os
from pathlib import Path

import dagster as dg
from filelock import FileLock

from xtrain_dagster.base.errors import UsageError, is_disk_full
from xtrain_dagster.base.files import write_atomically
from xtrain_dagster.base.home import Home
from xtrain_dagster.runtime.k8s.settings import on_cluster

SETTINGS = Path(__file__).with_name("dagster.yaml")


def dagster_home(home: Home) -> Path:
    """On a cluster the manifests give the settings. Elsewhere DAGSTER_HOME is another project's."""
    return Path(os.environ["DAGSTER_HOME"]) if on_cluster() else home.dagster


def open_instance(home: Home) -> dg.DagsterInstance:
    home.make_private()
    if on_cluster():
        return dg.DagsterInstance.from_config(str(dagster_home(home)))
    try:
        # Two first runs would otherwise both create the databases' tables.
        with FileLock(home.locks / "instance.lock"):
            if not (config := home.dagster / "dagster.yaml").exists():
                write_atomically(config, SETTINGS.read_bytes())
            return dg.DagsterInstance.from_config(str(home.dagster))
    except OSError as error:
        if is_disk_full(error):
            raise
        raise UsageError(
            f"Cannot keep state in {home.root}: {error.strerror}. Set XTRAIN_HOME to a folder "
            "that you can write."
        ) from None
