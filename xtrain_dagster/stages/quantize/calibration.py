"""The training rows that a quantizer is calibrated on."""

from pathlib import Path

import pyarrow.parquet as pq

MAX_TOKENS = 2048
# A row's tokens are those of whichever of these columns its training method has.
PARTS = ("input_ids", "prompt_ids", "chosen_ids", "completion_ids")


def calibration_rows(token_shards: Path, count: int) -> list[list[int]]:
    """Spread evenly over the training order, which may be the order of a sorted file."""
    files = [pq.ParquetFile(path) for path in sorted(token_shards.glob("train-*.parquet"))]
    total = sum(file.metadata.num_rows for file in files)
    count = min(count, total)
    positions = [n * total // count for n in range(count)]
    rows, start = [], 0
    for file in files:
        columns = [name for name in PARTS if name in file.schema_arrow.names]
        for group in range(file.num_row_groups):
            end = start + file.metadata.row_group(group).num_rows
            if wanted := [position - start for position in positions if start <= position < end]:
                for row in file.read_row_group(group, columns).take(wanted).to_pylist():
                    rows.append([token for name in columns for token in row[name]][:MAX_TOKENS])
            start = end
    return rows


def equal_blocks(rows: list[list[int]]) -> list[list[int]]:
    """The rows end to end, cut to the longest one's length. The last block wraps around."""
    tokens, length = [token for row in rows for token in row], max(map(len, rows))
    wrapped = tokens + tokens[:length]
    return [wrapped[start : start + length] for start in range(0, len(tokens), length)]
