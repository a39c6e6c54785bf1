"""Erasing the runs whose pages and logs quote an excluded row."""

import sqlite3
from collections.abc import Callable
from contextlib import closing
from pathlib import Path

import dagster as dg


def erase_runs(
    instance: dg.DagsterInstance, is_quoted: Callable[[str], bool], folder: Path, *, dry_run: bool
) -> int:
    """Dagster's log cannot be edited, so such a run goes whole. `folder` has its SQLite files."""
    latest = instance.get_latest_materialization_events(instance.get_asset_keys())
    quoting, assets = set[str](), set[dg.AssetKey]()
    for run_id in instance.get_run_ids():
        for entry in instance.all_logs(run_id):
            if not is_quoted(dg.serialize_value(entry)):
                continue
            quoting.add(run_id)
            # Dagster keeps a copy of each check's result, and of each asset's latest page.
            found = getattr(entry.dagster_event, "event_specific_data", None)
            if isinstance(found, dg.AssetCheckEvaluation):
                assets.add(found.asset_key)
            elif page := entry.asset_materialization:
                shown = latest.get(page.asset_key)
                if shown and shown.run_id == run_id:
                    assets.add(page.asset_key)
    if dry_run:
        return len(quoting)
    instance.wipe_assets([*assets])
    for run_id in quoting:
        instance.delete_run(run_id)
    # SQLite leaves what was deleted in its free pages and its log.
    for path in folder.rglob("*.db"):
        if path.stem in quoting or "-" not in path.stem:  # A run's own file is named by its id.
            with closing(sqlite3.connect(path, timeout=60)) as database:
                database.execute("VACUUM")
                database.execute("PRAGMA wal_checkpoint(TRUNCATE)")
    return len(quoting)
