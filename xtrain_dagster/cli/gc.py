"""`xtrain gc`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from xtrain_dagster.base.errors import UsageError, XtrainError
from xtrain_dagster.base.home import Home
from xtrain_dagster.base.numbers import file_size_text
from xtrain_dagster.cli.options import Json, open_catalog
from xtrain_dagster.cli.output import print_json, print_lines, say

if TYPE_CHECKING:
    from xtrain_dagster.pipeline.erasure.purge import Purge
    from xtrain_dagster.recipe.load import RecipeFile

Keep = Annotated[
    int | None,
    typer.Option(min=1, help="Keep the weights of only this many newest releases of each recipe."),
]
OlderThan = Annotated[
    float | None,
    typer.Option(min=0, metavar="DAYS", help="Remove only what has been unused for this long."),
]
PurgeExcluded = Annotated[
    bool, typer.Option("--purge-excluded", help="Erase the rows in data.exclude everywhere.")
]
PurgeUnredacted = Annotated[
    bool,
    typer.Option("--purge-unredacted", help="Erase the personal data stored before data.redact."),
]
DryRun = Annotated[bool, typer.Option("--dry-run", help="List what would go, and remove nothing.")]


def gc(
    keep: Keep = None,
    older_than: OlderThan = None,
    purge_excluded: PurgeExcluded = False,
    purge_unredacted: PurgeUnredacted = False,
    dry_run: DryRun = False,
    as_json: Json = False,
) -> None:
    """Free disk space. Whatever a kept release or a running job needs stays, as does feedback.

    Example: xtrain gc --keep 3 --dry-run
    """
    from xtrain_dagster.launching.instance import open_instance
    from xtrain_dagster.pipeline.upkeep.gc import collect_garbage
    from xtrain_dagster.recipe.catalog import BrokenRecipe
    from xtrain_dagster.recipe.load import RecipeFile
    from xtrain_dagster.resources.run_history import forget_runs
    from xtrain_dagster.traffic.expiry import expire_traffic

    home = Home.from_environment()
    catalog = open_catalog(None)
    files = [each for each in catalog if isinstance(each, RecipeFile)]
    if purge_excluded and (broken := [each for each in catalog if isinstance(each, BrokenRecipe)]):
        raise UsageError(f"--purge-excluded needs every recipe's data.exclude. {broken[0].error}")
    counts = {f.name: r.releases for f in files if (r := f.recipe.automation.retention)}
    if keep:
        counts |= {path.name: keep for path in home.releases.glob("*")}
    # The purge comes first, because old entries tell it what an id once stood for.
    purge, runs = _purge(home, files, dry_run) if purge_excluded else (None, 0)
    redacted: list[Path] = []
    if purge_unredacted:
        from xtrain_dagster.cli.purge_unredacted import purge_home

        redacted, more = purge_home(home, files, dry_run=dry_run)
        runs += more
    swept = collect_garbage(home, counts, older_than, dry_run=dry_run)
    expired = expire_traffic(home, files, dry_run=dry_run)
    for notice in (*swept.notices, *expired.problems):
        say(notice)
    if older_than is not None:
        with open_instance(home) as instance:
            runs += forget_runs(instance, older_than, dry_run=dry_run)
    if as_json:
        purged = {"purged": purge and {"rows": purge.rows, "paths": [*map(str, purge.paths)]}}
        facts = swept.model_dump(mode="json") | {"expired": expired.model_dump(mode="json")}
        facts["unredacted"] = [*map(str, redacted)]
        print_json({"ok": True, "dry_run": dry_run, **facts, "dagster_runs": runs, **purged})
        return
    verb = "Would remove" if dry_run else "Removed"
    lines = [*map(str, (*swept.paths, *expired.files))] if dry_run else []
    for name, numbers in swept.releases.items():
        lines.append(f"{verb} the weights of {name}'s releases {', '.join(map(str, numbers))}.")
    for name, count in expired.captures.items():
        lines.append(f"{verb} {count:,} expired captures of {name}.")
    if expired.files:
        lines.append(
            f"{verb} what has expired in {len(expired.files):,} files under {home.traffic}."
        )
    if runs:
        lines.append(f"{verb} {runs:,} runs from Dagster's history.")
    if redacted:
        lines.append(f"{verb} personal data from {len(redacted):,} places.")
    if purge:
        lines.append(f"{verb} {purge.rows:,} excluded rows from {len(purge.paths)} places.")
    lines.append(f"{verb} {len(swept.paths):,} folders and files: {file_size_text(swept.bytes)}.")
    print_lines(*lines)


def _purge(home: Home, files: list["RecipeFile"], dry_run: bool) -> tuple["Purge", int]:
    """With the number of Dagster runs that quoted a row."""
    from xtrain_dagster.launching.erase_runs import erase_runs
    from xtrain_dagster.launching.instance import open_instance
    from xtrain_dagster.pipeline.erasure.purge import purge_excluded
    from xtrain_dagster.pipeline.upkeep.holds import active_holds
    from xtrain_dagster.recipe.load import load_recipe
    from xtrain_dagster.stages.data.ingest import read_now
    from xtrain_dagster.stages.scaling.catalog import remembered, study_names
    from xtrain_dagster.stages.scaling.stages import recipe_for
    from xtrain_dagster.store.store import Store

    for note in home.path_notes():
        if (path := Path(note.read_text(encoding="utf-8"))).is_file():
            files = [*files, load_recipe(path)]
    for study in (remembered(home, name) for name in study_names(home)):
        if study.file and study.file.is_file():
            files = [*files, recipe_for(study.load())]
    for file in files:
        if dry_run or not file.recipe.data.exclude:
            continue
        try:
            read_now(file, home)  # The store may no longer have a row that is still quoted.
        except XtrainError as error:
            say(f"note: {file.name} is purged of the rows that the home knows. {error}")
    with Store(home.store).sweep_lock():
        if not dry_run and (holds := active_holds(home)):
            raise UsageError(
                f"--purge-excluded: {holds[0].recipes[0]} is running. Try again after."
            )
        purge = purge_excluded(home, files, dry_run=dry_run)
    if not purge.quotes.hashes:
        return purge, 0
    with open_instance(home) as instance:
        return purge, erase_runs(instance, purge.quotes.are_in, home.dagster, dry_run=dry_run)
