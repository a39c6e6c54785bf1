"""A stage takes one file and one line."""

import json
import shutil
from pathlib import Path

import pytest
from playwright.sync_api import expect

from tests.browser import ui
from tests.paths import ROOT
from tests.product import TRAIN, gated_recipe, xtrain

pytestmark = pytest.mark.browser
BEFORE = '            "token_shards": '
LINE = '            "turn_count": "turn_count:TURN_COUNT",\n'


@pytest.fixture
def with_the_stage(tmp_path, monkeypatch):
    """Commands now run a copy of the package that has it."""
    package = tmp_path / "source" / "xtrain_dagster"
    shutil.copytree(ROOT / "xtrain_dagster", package)
    shutil.copy(Path(__file__).with_name("turn_count.py"), package / "stages")
    table = package / "pipeline" / "graph.py"
    table.write_text(table.read_text().replace(BEFORE, LINE + BEFORE))
    monkeypatch.setenv("PYTHONPATH", str(package.parent))


def printed(*arguments):
    done = xtrain(*arguments, "--json")
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def test_a_new_stage_is_planned_cached_in_the_receipt_and_in_the_ui(released, with_the_stage):
    gated_recipe(released, {"serve.port": 9001})  # for a new release of the same weights
    planned = printed("plan", "tiny")["stages"]
    assert planned["turn_count"] == {"action": "build", "reason": "not built yet"}
    assert planned["checkpoint"]["action"] == "reuse"

    first = printed("run", "tiny")["stages"]["turn_count"]
    turns = {"turns": 2 * len(TRAIN)}
    assert (first["status"], first["metrics"]) == ("built", turns)
    assert printed("plan", "tiny")["stages"]["turn_count"]["action"] == "reuse"
    assert printed("run", "tiny")["stages"]["turn_count"]["status"] == "reused"

    listed = printed("verify", "tiny")["receipt"]["stages"]["turn_count"]
    assert (listed["metrics"], [*listed["files"]]) == (turns, ["turns.txt"])

    with ui(released.folder) as (page, _):
        page.goto("/locations/xtrain/asset-groups/tiny")
        expect(page.get_by_text("turn_count", exact=True).first).to_be_visible()
        page.goto("/assets/tiny/turn_count")
        expect(page.get_by_text("How many turns the training rows have.").first).to_be_visible()
        expect(page.get_by_role("row").filter(has_text="turns").first).to_contain_text("200")
