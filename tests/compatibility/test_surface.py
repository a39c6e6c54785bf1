"""public.txt holds the names that the docs show, and no others. `make snapshot` rewrites it."""

import os
from pathlib import Path

from tests.apps.api.rig import Api
from tests.compatibility import surface
from tests.compatibility.shown import upgrade_steps, user_docs, words, words_in_code

SNAPSHOT = Path(__file__).with_name("public.txt")
HEADER = "# Each line is a thing that users rely on, a tab, and its name in the docs.\n"


def gone_without_a_step(promised, now, steps):
    named = words_in_code(steps)
    return sorted(
        line for line, name in promised.items() if line not in now and words(name) - named
    )


def test_the_snapshot_is_what_the_docs_show_and_nothing_has_left_it_unannounced(released, capsys):
    shown = words_in_code(user_docs())
    reachable = [
        *surface.python_names(),
        *surface.flags(),
        *surface.recipe_fields(),
        *surface.dagster_names(),
        *surface.json_keys(capsys),
        *surface.routes(Api(released.folder).settings),
    ]
    now = {line: name for line, name in reachable if words(name) <= shown}
    promised = dict(line.split("\t") for line in SNAPSHOT.read_text().splitlines()[1:])
    gone = gone_without_a_step(promised, now, upgrade_steps())
    assert gone == [], "Users rely on these. Keep them, or give the upgrade step in CHANGELOG.md."
    if os.environ.get("XTRAIN_SNAPSHOT") == "1":
        SNAPSHOT.write_text(HEADER + "".join(f"{line}\t{now[line]}\n" for line in sorted(now)))
    else:
        assert promised == now, "If the docs are meant to show just these, run: make snapshot"


def test_a_name_leaves_the_snapshot_only_with_an_upgrade_step_that_names_it():
    promised = {"command xtrain run --to": "--to", "command xtrain run --only": "--only"}
    now = {"command xtrain run --to": "--to"}
    assert gone_without_a_step(promised, now, "| Pass only one stage | Use `--to`. |") == [
        "command xtrain run --only"
    ]
    assert gone_without_a_step(promised, now, "| Pass `--only` | Use `--to`. |") == []
