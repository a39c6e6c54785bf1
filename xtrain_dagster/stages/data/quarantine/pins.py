"""Moved."""

from xtrain_dagster.stages.data.quarantine_pins import as_read, as_recorded, with_quarantine

__all__ = ["as_read", "as_recorded", "with_quarantine"]
