"""The folder on the shared volume through which a run and the pods of one Job talk."""

import fcntl
import os
from pathlib import Path

from xtrain_dagster.base.files import whole_lines
from xtrain_dagster.base.record import Stored


class Request(Stored):
    log: Path
    cards: int
    nodes: int
    environment: dict[str, str]
    """Here and not in the Job, which more people can read and where `$(NAME)` is expanded."""

    def log_of(self, node: int) -> Path:
        return self.log.with_suffix(f".node{node}.log") if node else self.log


class Exchange:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.job = folder / "job.pickle"
        self.request = folder / "request.json"
        self.out = folder / "out"
        self.run_lock = folder / "lifeline.lock"
        """The run holds its lock for as long as it wants the work."""

    def messages(self, node: int) -> Path:
        return self.folder / f"messages-{node}.jsonl"

    def arrive(self, node: int) -> int:
        """Note that this node has started. Gives the number of nodes that have."""
        (self.folder / f"arrived-{node}").touch()
        return sum(name.startswith("arrived-") for name in os.listdir(self.folder))

    def is_wanted(self) -> bool:
        """A shared lock, so that one node's asking does not look like the run to another."""
        try:
            with self.run_lock.open("rb") as file:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except FileNotFoundError:
            return False
        except OSError:  # It is held, or else the volume is away and nothing is known.
            return True
        return False


class Tail:
    """The whole lines that a file has gained.

    It is opened anew each time, since NFS shows another node's writes at once only then.
    """

    def __init__(self, path: Path) -> None:
        path.touch()  # NFS also remembers for a while that a file was not there.
        self.path, self.offset = path, os.path.getsize(path)

    def read(self) -> bytes:
        whole = whole_lines(self.path, self.offset)
        self.offset += len(whole)
        return whole
