"""What is worth an alert, and its words."""

from contextlib import suppress
from datetime import UTC, datetime, timedelta
from pathlib import Path

from xtrain_dagster.base.files import write_atomically
from xtrain_dagster.base.hashing import hash_value
from xtrain_dagster.base.home import Home
from xtrain_dagster.pipeline.automation.alerts import Log, alert
from xtrain_dagster.pipeline.automation.attempt import Attempt, Attempts
from xtrain_dagster.pipeline.automation.due import follow_up_at, wants_full_retrain
from xtrain_dagster.recipe.automation import Automation
from xtrain_dagster.recipe.catalog import BrokenRecipe
from xtrain_dagster.releases.registry import Registry
from xtrain_dagster.releases.release import Release
from xtrain_dagster.releases.verdict import REPORT, Verdict
from xtrain_dagster.stages.data.quarantine.record import told_note
from xtrain_dagster.stages.data.quarantine.wording import still_out
from xtrain_dagster.stages.evaluate.figures import release_scores, shadow_lines

FILES_TOLD = 5


def tell_ending(home: Home, recipe: str, attempt: Attempt, log: Log) -> None:
    tell_set_aside(home, recipe, attempt, log)
    again = follow_up_at(attempt, attempt.automation)
    if attempt.ending == "released":
        registry = Registry.of(home, recipe)
        snapshot = registry.snapshot()
        # Not always the newest: after a rollback, a run may only have sent an earlier one.
        release = snapshot.numbered(attempt.live) or snapshot.releases[-1]
        first = next(each for each in snapshot.releases if each.weights == release.weights)
        text = _released(release, first, registry.folder(release.number))
    elif attempt.not_live and attempt.live and attempt.not_live < attempt.live:
        text = (
            f"the recipe and data are again those of release {attempt.not_live}, and release "
            f"{attempt.live} is still live. If rows were taken back, it has seen them. "
            f"To go back: xtrain rollback {recipe} --to {attempt.not_live}"
        )
    elif attempt.ending == "refused":
        text = str(attempt.error)
        if wants_full_retrain(attempt):
            text += "\nA full retrain follows this warm start."
    elif attempt.ending in ("failed", "interrupted") and not (again and attempt.retries):
        text = f"the run failed. {attempt.error}"
        if again:
            text += f"\nIt will be tried again at {again:%H:%M} UTC."
        elif attempt.retries:
            text += f"\nThat was try {attempt.retries + 1}. No retry is left."
    else:
        return
    text = "\n".join([text, *still_out(attempt.quarantined)])
    alert(home, attempt.automation, f"{recipe}: {text}", f"/runs/{attempt.run_id}", log)


def tell_set_aside(home: Home, recipe: str, attempt: Attempt, log: Log) -> None:
    """Once for each content, whatever it is called later."""
    untold = [e for e in attempt.quarantined if not told_note(home, recipe, e.id).exists()]
    if not untold:
        return
    lines = [f"{each.headline}: {each.reason:.300}" for each in untold[:FILES_TOLD]]
    if more := len(untold[FILES_TOLD:]):
        lines.append(f"There are {more:,} more: xtrain status {recipe}")
    lines += dict.fromkeys(each.way_out for each in untold)
    text = "\n".join([f"{recipe}: data was set aside.", *lines])
    alert(home, attempt.automation, text, f"/runs/{attempt.run_id}", log)
    with suppress(OSError):  # On a full disk it is told again.
        for each in untold:
            write_atomically(told_note(home, recipe, each.id), "")


def tell_if_killed(attempts: Attempts, log: Log) -> None:
    """A killed run cannot write its own ending."""
    try:
        with attempts.lock().acquire(blocking=False):
            attempt, whole = attempts.read(whole=False), attempts.read(whole=True)
            if attempt is None or attempt.ending != "running":
                return
            attempt = attempt.as_killed().model_copy(update={"ended_at": datetime.now(UTC)})
            attempts.write(attempt, whole=bool(whole and whole.run_id == attempt.run_id))
    except TimeoutError:
        return
    tell_ending(attempts.home, attempts.recipe, attempt, log)


def tell_if_stale(home: Home, recipe: str, automation: Automation, now: datetime, log: Log) -> None:
    """Once for each `stale_after_hours` that passes."""
    if automation.stale_after_hours is None:
        return
    releases = Registry.of(home, recipe).snapshot().releases
    watched = home.recipes / recipe / "watched_since"
    if releases:
        since = releases[-1].created_at
    else:
        if not watched.exists():
            write_atomically(watched, now.isoformat())
        since = datetime.fromisoformat(watched.read_text(encoding="utf-8"))
    periods = (now - since) // timedelta(hours=automation.stale_after_hours)
    if periods >= 1 and _note_told(home, recipe, "stale", [since.isoformat(), periods]):
        last = Attempts(home, recipe).last(whole=False)
        text = f"{recipe}: no release for {(now - since) / timedelta(hours=1):.1f} hours. "
        text += f"Its last run: {last.ending}. {last.error or ''}" if last else "It has never run."
        alert(home, automation, text.strip(), f"/asset-groups/{recipe}", log)


def tell_broken(home: Home, recipe: BrokenRecipe, automation: Automation, log: Log) -> None:
    if _note_told(home, recipe.name, "broken", recipe.error):
        text = f"{recipe.name}: the recipe cannot be read, so nothing runs.\n{recipe.error}"
        alert(home, automation, text, f"/assets/{recipe.name}/broken_recipe", log)


def forget_broken(home: Home, recipe: str) -> None:
    (home.recipes / recipe / "told_broken").unlink(missing_ok=True)


def _note_told(home: Home, recipe: str, topic: str, facts: object) -> bool:
    """False if these are the facts that were told last."""
    note, digest = home.recipes / recipe / f"told_{topic}", hash_value(facts)
    if note.exists() and note.read_text(encoding="utf-8") == digest:
        return False
    write_atomically(note, digest)
    return True


def _released(release: Release, first: Release, folder: Path) -> str:
    """`first` is the first release with its weights."""
    scores = [f"{task}: {score}" for task, score in release_scores(release, folder).items()]
    with suppress(OSError, ValueError):
        verdict = Verdict.read(folder / "reports" / release.last_gate / REPORT)
        if first == release:
            scores = [*(verdict.against_live or scores), *verdict.new_data]
    lines = [f"release {release.number} is live.", *scores]
    if first != release:
        lines.append(f"It has the weights of release {first.number}.")
    if release.verdict == "ungated":
        lines.append("It is ungated: no task or validation set judged it.")
    if release.override_reason:
        lines.append(f"The gate refused it, and was overridden: {release.override_reason}")
    return "\n".join([*lines, *shadow_lines(release, folder)])
