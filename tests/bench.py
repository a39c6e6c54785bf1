"""Stages of a small recipe, built in this process and without Dagster."""

from dataclasses import dataclass, field
from pathlib import Path

import yaml

from tests.tiny import topic_rows, write_jsonl
from xtrain_dagster.base.device import Device
from xtrain_dagster.base.home import Home
from xtrain_dagster.core.invocation import Invocation
from xtrain_dagster.core.stage import run_build
from xtrain_dagster.pipeline.graph import STAGES
from xtrain_dagster.pipeline.run import Run
from xtrain_dagster.recipe.load import load_recipe
from xtrain_dagster.recipe.overrides import apply_overrides
from xtrain_dagster.store.store import Store

CPU = Device(kind="cpu", name="test CPU")


@dataclass
class Transcript:
    lines: list = field(default_factory=list)
    steps: list = field(default_factory=list)

    def log(self, message):
        self.lines.append(message)

    def progress(self, done, total, note=""):
        self.steps.append((done, total, note))


@dataclass
class Bench:
    """`changes` are dotted recipe fields, as in `{"train.optimizer.lr": 0.01}`."""

    folder: Path
    model: Path
    transcript: Transcript = field(default_factory=Transcript)

    @property
    def data(self):
        """The folder that the recipe reads. It gets 60 rows unless a test has put files in it."""
        return self.folder / "recipes" / "data"

    def recipe(self, changes=None, name="tiny"):
        if not self.data.exists():
            write_jsonl(self.data / "rows.jsonl", topic_rows(60))
        content = {
            "meta": {"project": "tests", "run_name": name},
            "hardware": {"name": "local", "gpus": 0},
            "autotune": {"enabled": False},
            "model": {"name": str(self.model)},
            "data": {"source": "local", "path": "data", "seq_len": 64, "packing": False},
            "train": {
                "backend": "trl_cpu",
                "precision": "float32",
                "optimizer": {"lr": 0.01},
                "schedule": {"epochs": 3},
                "batch": {"per_device": 8, "grad_accum": 1},
            },
            "eval": {"harness": {"tasks": []}},
            "quantize": {"enabled": False},
        }
        # Overrides read text as YAML, so dump it to keep it text.
        quoted = {k: yaml.safe_dump(v) for k, v in (changes or {}).items()}
        path = self.folder / "recipes" / f"{name}.yaml"
        path.write_text(yaml.safe_dump(apply_overrides(content, quoted)))
        return path

    def invocation(self, changes=None, name="tiny", **options):
        home = Home(self.folder / "home")
        file = load_recipe(self.recipe(changes, name))
        return Invocation(file, home, Store(home.store), **{"device": CPU, **options})

    def build(self, to, changes=None, name="tiny", force=(), **options):
        """Each stage's Result, by name, for `to` and all that it needs."""
        run = Run(self.invocation(changes, name, **options), [to], force=force)

        def execute(stage, job):
            return run_build(stage.build, job, self.transcript)

        recipe = run.invocation.recipe
        stages = [s for s in STAGES.lineage([to]) if not s.internal and s.is_part_of(recipe)]
        return {stage.name: run.materialize(stage.name, execute) for stage in stages}
