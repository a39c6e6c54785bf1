"""`xtrain gc --purge-unredacted`."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from xtrain_dagster.base.device import Device
from xtrain_dagster.base.errors import UsageError
from xtrain_dagster.base.home import Home
from xtrain_dagster.cli.output import say
from xtrain_dagster.core.invocation import Invocation
from xtrain_dagster.launching.erase_runs import erase_runs
from xtrain_dagster.launching.instance import open_instance
from xtrain_dagster.pipeline.unredacted.note import is_clean
from xtrain_dagster.pipeline.unredacted.purge import purge_unredacted
from xtrain_dagster.pipeline.upkeep.holds import active_holds
from xtrain_dagster.recipe.load import RecipeFile, load_recipe
from xtrain_dagster.releases.manner import manner_of
from xtrain_dagster.resources.run_history import job_name
from xtrain_dagster.stages.data.redacting.clean_kinds import note_clean
from xtrain_dagster.stages.data.redacting.counts import kinds_of
from xtrain_dagster.store.store import Store

FLAG = "--purge-unredacted"


class Purged(NamedTuple):
    paths: list[Path]
    runs: int
    """Of Dagster's."""


def purge_home(home: Home, files: Sequence[RecipeFile], *, dry_run: bool) -> Purged:
    """Collect garbage afterwards, which empties the trash."""
    noted = (Path(note.read_text(encoding="utf-8")) for note in home.path_notes())
    known = {each.name: each for each in (*map(load_recipe, filter(Path.is_file, noted)), *files)}
    store, device = Store(home.store), Device(kind="cpu", name="any")
    runs = [Invocation(f, home, store, device) for f in known.values() if f.recipe.data.redact]
    if not runs:
        raise UsageError(f"{FLAG}: no recipe has data.redact. Set it, and run the recipe first.")
    for run in runs:
        _require_live_redacts(run)
        _say_what_stays(run)
    with store.sweep_lock():
        if not dry_run and (holds := active_holds(home)):
            raise UsageError(f"{FLAG}: {holds[0].recipes[0]} is running. Try again after.")
        paths = purge_unredacted(home, runs, dry_run=dry_run)
    # A page may quote half a value, which cannot be told for one. So all of the recipe's runs go.
    due = [run for run in runs if not is_clean(run)]
    names = [text for run in due for text in _names_in_history(run.file.name)]
    with open_instance(home) as instance:
        count = erase_runs(
            instance, lambda event: any(n in event for n in names), home.dagster, dry_run=dry_run
        )
    for run in () if dry_run else due:
        note_clean(home, run.file.name, kinds_of(run.redaction))
    return Purged(paths, count)


def _names_in_history(recipe: str) -> tuple[str, str]:
    """Of its job, and of its assets' keys."""
    return f'"{job_name(recipe)}"', f'"path": ["{recipe}", '


def _redacts(run: Invocation, number: int) -> bool:
    manner = manner_of(run.registry.folder(number))
    return {*kinds_of(manner.answering.redaction if manner else None)} >= {*kinds_of(run.redaction)}


def _require_live_redacts(run: Invocation) -> None:
    live, name = run.registry.snapshot().live, run.file.name
    if live and not _redacts(run, live.number):
        raise UsageError(
            f"{FLAG}: {name}'s live release {live.number} is served with the values, and the gate "
            "needs them to score it fairly. Nothing was removed. First make a redacted release "
            f"live: xtrain run {name}, and xtrain promote if you want one that the gate refuses."
        )


def _say_what_stays(run: Invocation) -> None:
    snapshot = run.registry.snapshot()
    whole = (each.number for each in snapshot.releases if snapshot.has_weights(each))
    if older := [str(number) for number in whole if not _redacts(run, number)]:
        say(
            f"note: {run.file.name}'s releases {', '.join(older)} were trained on the values, and "
            "their weights may give them back. xtrain gc --keep removes weights that no gate needs."
        )
