"""Schedules and sensors, ticked by hand on a clock that the test moves."""

import time
from types import SimpleNamespace

import dagster as dg

from xtrain_dagster.assets import automation
from xtrain_dagster.assets.assembly import build_definitions
from xtrain_dagster.base.home import Home, recipes_folder
from xtrain_dagster.launching.instance import open_instance
from xtrain_dagster.launching.run import run_config
from xtrain_dagster.recipe.catalog import read_catalog
from xtrain_dagster.resources.launcher import InProcessLauncher


class Daemon:
    def __init__(self, monkeypatch, launcher=None):
        self.instance, self.cursors = open_instance(Home.from_environment()), {}
        self.now, self.launcher = time.time(), launcher or InProcessLauncher()
        monkeypatch.setattr(automation, "time", SimpleNamespace(time=lambda: self.now))

    def definitions(self):
        catalog, home = read_catalog(recipes_folder()), Home.from_environment()
        return build_definitions(catalog, home, adhoc=False, resources={"launcher": self.launcher})

    def sense(self, name="tiny_on_new_data", after=31):
        """Gives "run", or the reason to skip."""
        self.now += after
        defs = self.definitions()
        with dg.build_sensor_context(
            self.instance, self.cursors.get(name), definitions=defs, resources=_needed(defs)
        ) as context:
            tick = defs.resolve_sensor_def(name).evaluate_tick(context)
        self.cursors[name] = tick.cursor
        return "run" if tick.run_requests else tick.skip_message

    def settled(self, name="tiny_on_new_data"):
        self.sense(name)
        return self.sense(name)

    def night(self):
        defs = self.definitions()
        with dg.build_schedule_context(self.instance, resources=_needed(defs)) as context:
            tick = defs.resolve_schedule_def("tiny_nightly").evaluate_tick(context)
        return "run" if tick.run_requests else tick.skip_message

    def run(self, launchpad=None):
        job = self.definitions().resolve_job_def("tiny_pipeline")
        return job.execute_in_process(
            run_config(launchpad or {}),
            instance=self.instance,
            tags={"dagster/sensor_name": "any"},
            raise_on_error=False,
        ).success


def _needed(defs):
    return {name: defs.resources[name] for name in ("store", "gpu")}
