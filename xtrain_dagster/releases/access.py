"""Lets a server that runs as another user read a release that is mounted for it."""

import stat
from pathlib import Path


def make_readable(*paths: Path) -> None:
    """safetensors writes for the owner alone. It is the home that keeps other users out."""
    for path in paths:
        mode = stat.S_IMODE(path.stat().st_mode)
        wanted = mode | (0o555 if mode & stat.S_IXUSR else 0o444)
        if wanted != mode:
            path.chmod(wanted)
