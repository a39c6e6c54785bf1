"""Captures expire by `serve.capture_days`, with all that quotes them. Feedback never does."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from datetime import UTC, datetime, timedelta
from functools import partial
from pathlib import Path

from xtrain_dagster.base.errors import XtrainError, cause_of
from xtrain_dagster.base.home import Home
from xtrain_dagster.base.record import Record, Stored
from xtrain_dagster.recipe.load import RecipeFile, load_recipe
from xtrain_dagster.recipe.recipe_path import recipe_path
from xtrain_dagster.recipe.release import ServeSection
from xtrain_dagster.traffic.captures import Captures
from xtrain_dagster.traffic.recent import count_captures
from xtrain_dagster.traffic.shadow_files import ShadowFiles

RETENTION = "retention.json"


class Retention(Stored):
    """For when the recipe is gone, is broken or no longer says."""

    days: float


class Expired(Record):
    captures: dict[str, int] = {}
    """By recipe."""
    files: tuple[Path, ...] = ()
    """Those that were removed, or that lost some of their prompts."""
    problems: tuple[str, ...] = ()


def note_days(home: Home, recipe: str, days: float) -> None:
    """Where the recipe has traffic. A full disk must not keep anything from expiring."""
    folder = home.traffic / recipe
    with suppress(OSError):
        if folder.is_dir() and days != _noted_days(home, recipe):
            Retention(days=days).write(folder / RETENTION)


def kept_days(home: Home, recipe: str, serve: ServeSection | None) -> float:
    """A recipe that no longer speaks of capture leaves what it captured to the days that it had."""
    if serve and (serve.capture or "capture_days" in serve.model_fields_set):
        return serve.capture_days
    return _noted_days(home, recipe) or ServeSection().capture_days


def kept_since(home: Home, recipe: str, serve: ServeSection | None) -> datetime:
    return datetime.now(UTC) - timedelta(days=kept_days(home, recipe, serve))


def days_text(days: float) -> str:
    return "1 day" if days == 1 else f"{days:g} days"


def expire_traffic(home: Home, files: Iterable[RecipeFile], *, dry_run: bool = False) -> Expired:
    """Of every recipe that has traffic. `files` only say where some of them lie."""
    paths = {file.name: str(file.path) for file in files}
    names = sorted(path.name for path in home.traffic.glob("*/"))
    sections = {name: _as_it_is_now(home, paths.get(name, name)) for name in names}
    found = [expire_recipe(home, *each, dry_run=dry_run) for each in sections.items()]
    return Expired(
        captures={name: count for each in found for name, count in each.captures.items()},
        files=tuple(path for each in found for path in each.files),
        problems=tuple(problem for each in found for problem in each.problems),
    )


def expire_recipe(
    home: Home, name: str, serve: ServeSection | None, *, dry_run: bool = False
) -> Expired:
    if serve and not dry_run:
        note_days(home, name, kept_days(home, name, serve))
    before, held = kept_since(home, name, serve), Captures(home, name)
    count, changed, problems = 0, list[Path](), list[str]()

    @contextmanager
    def reporting() -> Iterator[None]:
        try:
            yield
        except (XtrainError, OSError) as error:
            problems.append(f"The captures of {name} could not be expired: {cause_of(error)}.")

    with reporting():
        if dry_run:
            count = count_captures(held, before=before)
        else:
            count = held.despite_damage(partial(held.expire, before), problems.append)
    with reporting():
        changed = ShadowFiles(home, name).expire(before, dry_run=dry_run)
    captures = {name: count} if count else {}
    return Expired(captures=captures, files=tuple(changed), problems=tuple(problems))


def expire_unattended(home: Home, files: Iterable[RecipeFile], warn: Callable[[str], None]) -> None:
    for problem in expire_traffic(home, files).problems:
        warn(problem)


def _as_it_is_now(home: Home, recipe: str) -> ServeSection | None:
    """Deleting is for good, so neither a run's overrides nor an earlier reading may decide it."""
    with suppress(XtrainError, OSError):
        if path := recipe_path(recipe, home):
            return load_recipe(path).recipe.serve
    return None


def _noted_days(home: Home, recipe: str) -> float | None:
    try:
        return Retention.read(home.traffic / recipe / RETENTION).days
    except (OSError, ValueError, XtrainError):
        return None
