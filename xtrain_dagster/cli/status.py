"""`xtrain status`."""

from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING

from xtrain_dagster.base.errors import UsageError, as_expected, cause_of
from xtrain_dagster.base.home import Home
from xtrain_dagster.cli.options import Json, SomeRecipes, open_catalog
from xtrain_dagster.cli.output import print_json, print_lines, print_table

if TYPE_CHECKING:
    from xtrain_dagster.apps.status import Status, UnsentAlert

SWITCHES = ("schedule_on", "sensor_on")


def status(recipes: SomeRecipes = None, as_json: Json = False) -> None:
    """Give each recipe's live release, last run, rows waiting, next tick and traffic.

    Example: xtrain status
    """
    from xtrain_dagster.apps.status import status_of, unsent_alerts
    from xtrain_dagster.base.device import usable_cores
    from xtrain_dagster.launching.daemon import daemon_is_up
    from xtrain_dagster.launching.instance import open_instance
    from xtrain_dagster.launching.switches import switches

    home, catalog = Home.from_environment(), open_catalog(recipes)
    on = {each.name: dict.fromkeys(SWITCHES, False) for each in catalog}
    is_up = problem = None
    try:
        with open_instance(home) as instance:
            on, is_up = switches(instance, catalog), daemon_is_up(instance, home)
    except UsageError:
        raise
    except Exception as error:  # Dagster writes even to read, and a full disk is worth reporting.
        cause = cause_of(as_expected(error)).partition(". ")[0]
        problem = f"Schedules and sensors are unknown, as Dagster's records did not open. {cause}."
    with ThreadPoolExecutor(usable_cores()) as pool:
        found = list(pool.map(lambda each: status_of(each, home, **on[each.name]), catalog))
    alerts = unsent_alerts(home)
    if as_json:
        unknown = dict.fromkeys(SWITCHES if problem else ())
        listed = [each.model_dump(mode="json") | unknown for each in found]
        unsent = [each.model_dump(mode="json") for each in alerts]
        dagster = {"daemon_running": is_up, "dagster_problem": problem}
        print_json({"ok": True, **dagster, "recipes": listed, "unsent_alerts": unsent})
        return
    header = ["recipe", "live release", "last run (UTC)", "rows waiting", "next tick", "sensor"]
    print_table(header, (_row(each, is_known=not problem) for each in found))
    notes = [f"{each.recipe}: {note}" for each in found for note in _notes(each)]
    notes += _alert_notes(alerts)
    if problem:
        notes.append(problem)
    elif not is_up and any(each.schedule_on or each.sensor_on for each in found):
        notes.append("No schedule or sensor will tick until you start: xtrain up")
    if notes:
        print_lines("", *notes)


def _row(each: "Status", *, is_known: bool) -> list[str]:
    off = "off" if is_known else "unknown"
    last = each.last_run
    ungated = " (ungated)" if each.verdict == "ungated" else ""
    return [
        each.recipe,
        f"{each.live_release or 'none'}{ungated}",
        f"{last.started_at:%Y-%m-%d %H:%M} {last.ending}" if last else "never",
        "not counted" if each.rows_waiting is None else f"{each.rows_waiting:,}",
        f"{each.next_tick:%Y-%m-%d %H:%M %Z}" if each.next_tick else off,
        "on" if each.sensor_on else off,
    ]


def _alert_notes(alerts: "list[UnsentAlert]") -> list[str]:
    notes = []
    for refused, label in ((True, "Alerts refused"), (False, "Alerts waiting")):
        if found := [each for each in alerts if each.refused == refused]:
            problem = next((each.problem for each in reversed(found) if each.problem), None)
            why = f", because {problem}" if problem else ""
            notes.append(f"{label}: {len(found)}{why}. The last: {found[-1].headline}")
    return notes


def _notes(each: "Status") -> list[str]:
    notes = [each.error, each.last_run.error if each.last_run else None]
    if each.follow_up_at:
        notes.append(f"It runs again at {each.follow_up_at:%H:%M} UTC.")
    notes += [out.sentence() for out in each.quarantined]
    notes += each.traffic.lines(each.recipe) if each.traffic else ()
    return [note for note in notes if note]
