"""Up-front refusals that stages share."""

import os
import shlex
import shutil
import sys
from importlib.util import find_spec

from xtrain_dagster.base.errors import UsageError


def require_extra(module: str, extra: str, needed_by: str) -> None:
    if find_spec(module) is None:
        # pip takes the name to mean the copy that is installed, wherever that came from.
        command = shlex.join([sys.executable, "-m", "pip", "install", f"xtrain-dagster[{extra}]"])
        raise UsageError(
            f"{needed_by} needs the {extra} extra, which is not installed. Run: {command}"
        )


def has_compiler() -> bool:
    """The C++ compiler that torch would build an extension with."""
    return shutil.which(os.environ.get("CXX") or "c++") is not None
