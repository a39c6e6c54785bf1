"""What a stage's device drew and held while the stage ran."""

from xtrain_dagster.base.record import Record

JOULES_IN_A_KWH = 3.6e6


class Usage(Record):
    """Of whole devices, over all nodes, and over all attempts of a run that was resumed."""

    energy_joules: float | None = None
    energy_source: str | None = None
    no_energy_because: str | None = None
    peak_watts: float | None = None
    """Of one device."""
    peak_memory_bytes: int | None = None
    """Of one device, as its driver counts it."""

    @property
    def energy_kwh(self) -> float | None:
        return None if self.energy_joules is None else self.energy_joules / JOULES_IN_A_KWH
