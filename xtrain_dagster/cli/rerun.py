"""`xtrain verify --rerun`: the same assets again, in an empty home that reuses nothing."""

import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import yaml

from xtrain_dagster.base.errors import error_for
from xtrain_dagster.base.files import write_atomically
from xtrain_dagster.base.home import Home, recipes_folder
from xtrain_dagster.base.processes import setting_variables
from xtrain_dagster.cli.output import print_lines, print_table
from xtrain_dagster.cli.progress import run_with_progress
from xtrain_dagster.releases.receipt import Receipt
from xtrain_dagster.resources.replaying import replaying_launchpad
from xtrain_dagster.stages.bundle.stages import SERVING_BUNDLE
from xtrain_dagster.stages.receipt.comparison import RerunComparison, compare
from xtrain_dagster.stages.receipt.restore import restored_recipe
from xtrain_dagster.store.entry import MANIFEST, Manifest
from xtrain_dagster.store.store import Store


def rerun_receipt(
    receipt: Receipt, inputs: Path | None, allow_code_execution: bool
) -> RerunComparison:
    home = Home.from_environment()
    if inputs is None:
        noted = home.noted_path(receipt.recipe_name)
        inputs = noted.parent if noted else recipes_folder()
    inputs = inputs.expanduser().resolve()
    with _empty_home(home) as scratch:
        recipe = recipes_folder() / f"rerun_{receipt.recipe_name}.yaml"
        content = restored_recipe(receipt, home, inputs, scratch.root)
        write_atomically(recipe, yaml.safe_dump(content, sort_keys=False))
        outcome = run_with_progress(
            str(recipe),
            None,
            to=SERVING_BUNDLE.name,
            allow_code_execution=allow_code_execution,
            copy_of=inputs / recipe.name,
            resources={"launchpad": replaying_launchpad(receipt, home)},
        )
        if outcome.error:
            raise error_for(outcome.exit_code, f"The rerun stopped. {outcome.error}")
        rebuilt = map(Manifest.read, scratch.store.glob(f"*/*/{MANIFEST}"))
        return compare(receipt, {manifest.kind: manifest for manifest in rebuilt})


def print_comparison(comparison: RerunComparison) -> None:
    print()
    print_table(["stage", "rerun"], comparison.stages.items())
    same = "exactly the same" if comparison.reproduced else "other"
    print_lines("", *comparison.conditions, f"The rerun made {same} weights.")


@contextmanager
def _empty_home(home: Home) -> Iterator[Home]:
    """After a failure it stays for its logs, until `xtrain gc` removes it."""
    name = f"rerun-{uuid.uuid4().hex[:12]}"
    scratch = Home(home.store / "scratch" / name)
    variables = {"XTRAIN_HOME": str(scratch.root), "XTRAIN_RECIPES": str(scratch.root / "recipe")}
    home.make_private()
    with Store(home.store).lock(name):
        scratch.root.mkdir(parents=True)
        home.locks.mkdir(exist_ok=True)
        scratch.locks.symlink_to(home.locks)  # It must wait for a card like any other run.
        with setting_variables(variables):
            yield scratch
        shutil.rmtree(scratch.root)
