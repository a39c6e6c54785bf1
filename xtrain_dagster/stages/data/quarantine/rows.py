"""Moved."""

from xtrain_dagster.stages.data.quarantine_rows import set_aside

__all__ = ["set_aside"]
