"""`xtrain up`, used in Chromium."""

import json

import dagster as dg
import pytest
from playwright.sync_api import expect

from tests.browser import ui
from tests.daemon import live, runs, workers_under
from tests.product import MORE, STAGES, gated_recipe, run_here
from tests.tiny import write_jsonl
from tests.waiting import has_ended, wait_for
from xtrain_dagster.base.home import Home
from xtrain_dagster.pipeline.automation.attempt import Attempts
from xtrain_dagster.resources.run_options import COMMAND_TAG

pytestmark = pytest.mark.browser


def test_a_recipe_is_launched_by_button_by_sensor_and_by_schedule(bench):
    gated_recipe(bench, {"automation.settle_seconds": 1})
    bench.recipe({"hardware.gpus": 4}, name="broken")
    from_command_line = run_here("tiny", to="dataset_shards")
    with ui(bench.folder) as (page, _):
        page.goto("/locations/xtrain/asset-groups/tiny")
        for stage in STAGES:
            expect(page.get_by_text(stage, exact=True).first).to_be_visible()
        page.get_by_role("button", name="Materialize all").click()
        wait_for(lambda: live() == 1, seconds=240)

        page.goto("/assets/tiny/checkpoint")
        page.get_by_text("Show Markdown").first.click()
        curve = page.locator("img[src^='data:image/png']").first
        expect(curve).to_be_visible()
        assert curve.evaluate("image => image.naturalWidth") > 300
        page.screenshot(path=bench.folder / "checkpoint.png")

        page.goto("/runs")
        expect(page.get_by_text(from_command_line.run_id[:8]).first).to_be_visible()
        page.goto("/assets/broken/broken_recipe")
        expect(page.get_by_text("4 GPUs are refused").first).to_be_visible()

        page.goto("/locations/xtrain/sensors/tiny_on_new_data")
        page.locator("label:has(input[type=checkbox])").first.click()
        write_jsonl(bench.data / "more.jsonl", MORE)
        wait_for(lambda: live() == 2, seconds=240)
        assert runs(tags={"dagster/sensor_name": "tiny_on_new_data"})

        automation = {"settle_seconds": 1, "nightly": True, "cron": "* * * * *"}
        gated_recipe(bench, {"automation": automation, "serve.port": 9001})
        wait_for(lambda: live() == 3, seconds=240)
        assert runs(tags={"dagster/schedule_name": "tiny_nightly"})


def test_the_launchpad_takes_an_override_and_terminate_stops_the_worker(bench):
    gated_recipe(bench, {"train.schedule.epochs": 100, "train.batch.per_device": 1})
    config = "{resources: {launchpad: {config: {overrides: {train.schedule.max_steps: 3}}}}}"
    assert run_here("tiny", only=STAGES[:4]).ok
    with ui(bench.folder) as (page, up):
        page.goto("/assets/tiny/checkpoint")
        expect(page.get_by_role("button", name="Materialize").first).to_be_enabled()
        page.get_by_role("button", name="arrow_drop_down").first.click()
        page.get_by_text("Open launchpad").click()
        editor = page.locator(".CodeMirror").first
        expect(editor).to_contain_text("launchpad")
        editor.evaluate("(node, text) => node.CodeMirror.setValue(text)", config)
        expect(page.get_by_text("No errors")).to_be_visible()
        page.screenshot(path=bench.folder / "launchpad.png")
        page.get_by_role("button", name="Materialize").last.click()
        (run,) = wait_for(
            lambda: [r for r in runs() if r.is_finished and COMMAND_TAG not in r.tags], 240
        )
        assert (run.is_success, run.asset_selection) == (
            True,
            {dg.AssetKey(["tiny", "checkpoint"])},
        )
        (manifest,) = (bench.folder / "home" / "store").glob("checkpoint/*/manifest.json")
        assert json.loads(manifest.read_text())["output"]["metrics"]["steps"] == 3

        page.goto("/assets/tiny/checkpoint")
        page.get_by_role("button", name="Materialize").first.click()
        (worker,) = wait_for(lambda: workers_under(up.process.pid), 240)
        page.goto(f"/runs/{runs()[0].run_id}")
        expect(page.get_by_text("tokens/s").first).to_be_visible()
        page.get_by_role("button", name="Terminate").first.click()
        page.get_by_role("button", name="Terminate 1 run").click()
        wait_for(lambda: has_ended(worker.pid), seconds=10)
        wait_for(lambda: runs()[0].status.value == "CANCELED")
        attempts = Attempts(Home.from_environment(), "tiny")
        assert attempts.last(whole=False).ending == "cancelled"
        assert list((bench.folder / "home" / "store" / "state").iterdir()), "it can be resumed"
