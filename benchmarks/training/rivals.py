"""Finding TRL's faster dtype, and its fastest settings for the same steps."""

import math
from dataclasses import replace
from functools import partial
from typing import Any

from benchmarks.training.records import ROWS_PER_STEP, Peer
from benchmarks.training.results import Results
from benchmarks.training.workload import Workload
from xtrain_dagster.stages.train.batches import TokenRow
from xtrain_dagster.stages.train.tuning import has_liger

SAMPLE_TOKENS = 500
FEWEST_TOKENS = 100
"""Fewer at a time than this cannot keep a matrix product busy."""
DTYPES = ("float32", "bfloat16")


def candidates(work: Workload) -> list[Peer]:
    lengths = [len(row["input_ids"]) for row in work.rows]
    step_tokens = sum(lengths) * ROWS_PER_STEP / len(lengths)
    ways: dict[str, dict[str, Any]] = {}
    for rows in (1, 2, 8):
        ways[f"{rows} padded at a time"] = _batch(rows, ROWS_PER_STEP // rows)
    for rows in (2, 4, 8):
        flat = {"padding_free": True, "max_length": None}
        ways[f"{rows} padding-free at a time"] = _batch(rows, ROWS_PER_STEP // rows) | flat
    for packs in (2, 4):
        if (length := math.ceil(step_tokens / packs)) >= max(lengths):
            packed = {"packing": True, "max_length": length}
            ways[f"packs of {length} tokens"] = _batch(1, packs) | packed
    return [
        Peer(name, settings=settings)
        for name, settings in ways.items()
        if step_tokens / settings["gradient_accumulation_steps"] >= FEWEST_TOKENS
    ]


def search(work: Workload, results: Results) -> dict[str, dict[str, float]]:
    """Tokens a second on the first rows: by dtype with the defaults, then by settings."""
    # The slower dtype can be ten times slower, so a CPU gets only the end of one row.
    on_cpu = work.invocation.device.kind == "cpu"
    ending = {name: work.rows[0][name][-32:] for name in ("input_ids", "loss_mask")}
    few = [ending] if on_cpu else work.rows[: 4 * ROWS_PER_STEP]
    by_dtype = [Peer(dtype, dtype) for dtype in DTYPES]
    dtypes = results.obtain("TRL's dtype", partial(_rates, work, by_dtype, few))
    peers = [replace(peer, dtype=fastest(dtypes)) for peer in candidates(work)]
    rows = work.first_steps(SAMPLE_TOKENS * work.scale)
    settings = results.obtain(f"{work.name}: TRL's settings", partial(_rates, work, peers, rows))
    return {"dtype": dtypes, "settings": settings}


def _rates(work: Workload, peers: list[Peer], rows: list[TokenRow]) -> dict[str, float]:
    timed = work.run_peers(peers, rows, warm_up=True)
    return {peer.name: each.rate for peer, each in zip(peers, timed, strict=True)}


def rivals(work: Workload, found: dict[str, dict[str, float]], with_unsloth: bool) -> list[Peer]:
    dtype = fastest(found["dtype"])
    best = next(peer for peer in candidates(work) if peer.name == fastest(found["settings"]))
    peers = [Peer("TRL, defaults", dtype), Peer("TRL, tuned", dtype, best.settings)]
    if has_liger(work.invocation.device):
        peers.append(Peer("TRL with Liger", dtype, best.settings | {"use_liger_kernel": True}))
    if with_unsloth:
        peers.append(Peer("Unsloth", dtype, {"per_device_train_batch_size": ROWS_PER_STEP}, True))
    return peers


def fastest(rates: dict[str, float]) -> str:
    return max(rates, key=rates.__getitem__)


def _batch(size: int, accumulated: int) -> dict[str, Any]:
    return {
        "per_device_train_batch_size": size,
        "gradient_accumulation_steps": accumulated,
        "activation_checkpointing": False,
    }
