"""The folder of `written_rows`, and putting its rows in the places of those that they came from."""

from pathlib import Path

import pyarrow as pa

UNANSWERED = "unanswered"
"""The `reason` of a prompt or a passage that waits for the teacher. It keeps its `row`."""
UNWRITTEN = "unwritten"
"""The `reason` where the teacher gave nothing that could be used."""
WRITTEN = "written.arrow"
"""In `parts.SCHEMA`. Each row has `made_from`; the others of that id follow it."""


def with_written(table: pa.Table, folder: Path) -> pa.Table:
    raise NotImplementedError
