"""`init-0.1.0/` is what that version's `xtrain init` wrote for these rows."""

import shutil
from pathlib import Path

from tests.apps.init.test_init import table
from tests.product import built, run_here
from tests.tiny import topic_rows


def test_a_recipe_from_the_first_init_still_makes_a_gated_release(tiny_model):
    shutil.copytree(Path(__file__).with_name("init-0.1.0"), "recipes", dirs_exist_ok=True)
    table(["text", "category"], [(row["prompt"], row["completion"]) for row in topic_rows(200)])
    # A model with random weights needs more training than init gives a real one.
    longer = {"autotune.enabled": False, "train.optimizer.lr": 0.005, "train.schedule.epochs": 8}
    outcome = run_here("tickets", overrides={"model.name": str(tiny_model), **longer})
    assert "published_listing" in built(outcome)
    assert outcome.stages["eval_report"].metrics["tasks"]["held_out"]["items"] == 20
