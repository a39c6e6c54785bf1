"""`make snapshot` adds what is new to public.txt. It never removes a line."""

import os
from pathlib import Path

from tests.apps.api.rig import Api
from tests.compatibility import surface

SNAPSHOT = Path(__file__).with_name("public.txt")


def test_nothing_public_has_gone_or_changed_and_nothing_is_new_unnoticed(released, capsys):
    now = {
        *surface.python_names(),
        *surface.flags(),
        *surface.recipe_fields(),
        *surface.dagster_names(),
        *surface.json_keys(capsys),
        *surface.routes(Api(released.folder).settings),
    }
    promised = set(SNAPSHOT.read_text().splitlines())
    assert sorted(promised - now) == [], "Users rely on these. Keep them working."
    if os.environ.get("XTRAIN_SNAPSHOT") == "1":
        SNAPSHOT.write_text("".join(f"{line}\n" for line in sorted(now)))
    else:
        assert sorted(now - promised) == [], "If these are meant to be public, run: make snapshot"
