"""What the operator allows the API's jobs."""

from pathlib import Path

from xtrain_dagster.base.home import Home
from xtrain_dagster.base.record import Record


class ApiSettings(Record):
    home: Home
    roots: tuple[Path, ...] = ()
    """Real paths."""
    hosts: tuple[tuple[str, int | None], ...] = ()
    """Each with its port, or None for any."""
    defaults: dict[str, str] = {}
    """Recipe fields for every job, as `--set` gives them."""
    max_body_bytes: int
    max_download_bytes: int
    max_queue: int
    cancel_seconds: float = 30
    """How long a request to cancel waits for the job to stop. The clients wait for 60."""
