"""Ways in which a worse model could reach `live`, each through the whole pipeline."""

import shutil
import tarfile
from pathlib import Path

import pytest

from tests.paths import HOMES
from tests.pipeline.automation.ticks import Daemon
from tests.product import (
    DEFAULT_GATE,
    MORE,
    ROWS,
    TEST,
    TRAIN,
    built,
    gated_recipe,
    run_here,
    xtrain_json,
)
from tests.stages.evaluate.test_harness import own_tasks
from tests.tiny import write_jsonl
from xtrain_dagster.base.home import Home
from xtrain_dagster.cli.main import main
from xtrain_dagster.releases.receipt import read_receipt
from xtrain_dagster.releases.registry import Registry
from xtrain_dagster.stages.evaluate.report import Report

NEXT = {"fruit": "tool", "tool": "animal", "animal": "fruit"}
UNTRAINED = {"train.schedule.max_steps": 1}


def rotated(rows):
    return [row | {"completion": NEXT[row["completion"]]} for row in rows]


def live(recipe="tiny"):
    return Registry(Home.from_environment().releases / recipe).live_number()


def refused(recipe, **options):
    before = live()
    outcome = run_here(recipe, accept_data=True, **options)
    assert (outcome.exit_code, live()) == (3, before), outcome.error
    return outcome.error


def write_test(bench, rows):
    write_jsonl(bench.data.parent / "test.jsonl", rows)


def test_a_test_cut_to_what_the_worse_model_gets_right(released):
    write_jsonl(released.data / "rows.jsonl", [r for r in TRAIN if r["completion"] != "tool"])
    write_test(released, [row for row in TEST if row["completion"] != "tool"][:12])
    error = refused(gated_recipe(released, DEFAULT_GATE))
    assert "topics of release 1: label 'tool' collapsed" in error
    assert "--accept-test" in error


def test_the_cut_test_stays_whole_through_a_release_between(released):
    write_test(released, TEST[:12])
    assert "published_listing" in built(run_here("tiny", overrides={"serve.port": 9001}))
    write_jsonl(released.data / "rows.jsonl", rotated(TRAIN))
    write_test(released, rotated(TEST[:12]))
    assert "for the live release (release 2) on 60 items" in refused("tiny")


def test_rotated_labels_in_the_data_and_the_test_need_one_recorded_step(released, capsys):
    write_jsonl(released.data / "rows.jsonl", rotated(TRAIN))
    write_test(released, rotated(TEST))
    assert "topics of release 1" in refused("tiny")
    code, printed = xtrain_json(capsys, "run", "tiny", "--accept-test", "the teams swapped")
    assert (code, live()) == (0, 2)
    receipt = read_receipt(Path(printed["stages"]["published_listing"]["path"]))
    assert (
        "the teams swapped" in receipt.stages["eval_report"].ingredients.pinned["the live release"]
    )
    assert built(run_here("tiny")) == []
    write_jsonl(released.data / "rows.jsonl", [*TRAIN, *MORE])
    write_test(released, TEST)
    assert "topics of release 2" in refused("tiny"), "the new test holds as the old one did"


def test_accepting_a_test_excuses_no_model_that_fails_it(released):
    write_test(released, TEST[:40])
    assert "on 40 items" in refused("tiny", overrides=UNTRAINED, accept_test="it was too long")


def test_after_a_new_test_one_fixed_answer_must_be_beaten_again(released):
    write_test(released, [row | {"completion": NEXT[row["completion"]]} for row in TEST])
    write_jsonl(released.data / "rows.jsonl", [row | {"completion": "tool"} for row in TRAIN])
    assert "one fixed answer" in refused("tiny", accept_test="the teams swapped")


def test_a_new_test_does_not_ask_the_live_release_under_a_prompt_it_never_saw(released):
    changes = UNTRAINED | {"data.system_prompt": "You are a careful classifier. One word!"}
    outcome = run_here(gated_recipe(released, changes), accept_test="a new prompt")
    report = Report.read(outcome.stages["eval_report"].path / "report.json")
    assert report.earlier[0].against("live").score > 80


def test_rotated_labels_where_validation_is_the_only_task(bench):
    write_jsonl(bench.data / "rows.jsonl", ROWS)
    changes = {"data.eval_split": 0.3, "train.schedule.epochs": 6, "train.optimizer.lr": 0.005}
    built(run_here(recipe := bench.recipe(changes)))
    write_jsonl(bench.data / "rows.jsonl", rotated(ROWS))
    assert "validation_loss of release 1" in refused(recipe)


@pytest.mark.parametrize("changes", [UNTRAINED, {"train.optimizer.lr": 0.0051}])
def test_with_the_suites_commented_out_nothing_replaces_a_gated_release(released, changes):
    error = refused(gated_recipe(released, changes | {"eval.suites": []}))
    assert ("topics of release 1" if changes is UNTRAINED else "no task judged") in error


def test_report_only_holds_and_the_report_says_so_and_the_test_is_kept(released):
    lenient = {"eval.regression.per_task": {"topics": "report_only"}}
    outcome = run_here(gated_recipe(released, lenient | UNTRAINED))
    assert live() == 2
    assert any("is report_only" in each for each in outcome.stages["eval_report"].notices)
    error = refused(gated_recipe(released, UNTRAINED))
    assert "Release 2 stays live" in error
    assert "(release 2) fails today's test itself, and is still live" in error


def test_a_cap_that_fails_both_models_alike(released):
    changes = UNTRAINED | {"eval.max_new_tokens": 1, "eval.suites.0.metric": "contains"}
    write_test(released, [row | {"completion": "no such words"} for row in TEST])
    assert "topics of release 1" in refused(gated_recipe(released, changes))


def longer(rows):
    return [row | {"completion": row["completion"] + " red old"} for row in rows]


@pytest.mark.slow
def test_each_model_is_scored_under_the_cap_that_it_is_served_with(bench):
    write_jsonl(bench.data / "rows.jsonl", longer(TRAIN))
    write_test(bench, longer(TEST))
    first = run_here(gated_recipe(bench, {"eval.max_new_tokens": None}))
    score = first.stages["eval_report"].metrics["tasks"]["topics"]["score"]
    cut = f"topics: 0.0 against {score:.1f} for the live release"
    assert cut in refused(gated_recipe(bench, {"eval.max_new_tokens": 1}))
    built(run_here(gated_recipe(bench, {"eval.max_new_tokens": 12})))
    assert cut in refused(gated_recipe(bench, {"eval.max_new_tokens": 1}), accept_test="shorter")


@pytest.mark.slow
@pytest.mark.parametrize("task", ["loss", "lm-eval"])
def test_a_cap_or_labels_that_no_score_would_show(bench, task):
    write_jsonl(bench.data / "rows.jsonl", longer(TRAIN))
    write_test(bench, longer(TEST))
    changes = {"eval.suites": [{"name": "topics", "path": "test.jsonl", "metric": "loss"}]}
    if task == "lm-eval":
        lenient = {"eval.regression.threshold_pct": -100}
        changes = own_tasks(bench, "choose") | lenient
    changes |= {"train.schedule.epochs": 2, "train.optimizer.lr": 0.005}
    built(run_here(bench.recipe(changes)))
    built(run_here("tiny", accept_test="it excuses today's answering, and no later one"))
    capped = bench.recipe(changes | {"eval.max_new_tokens": 1})
    assert "because of eval.max_new_tokens" in refused(capped)
    fewer = bench.recipe(changes | {"data.labels": ["fruit red old", "animal red old"]})
    assert "because of data.labels: 'tool red old'" in refused(fewer)


def test_a_metric_that_is_edited_to_pass_anything(bench):
    recipe = gated_recipe(bench, {"eval.suites.0.metric": "marks:same"})
    module = bench.data.parent / "marks.py"
    module.write_text("def same(answer, reference):\n    return answer == reference\n")
    built(run_here(recipe))
    module.write_text("def same(answer, reference):\n    return 1\n")
    write_jsonl(bench.data / "rows.jsonl", rotated(TRAIN))
    assert "topics of release 1" in refused(recipe)


def test_an_lm_eval_task_that_is_dropped_is_still_asked(bench):
    write_jsonl(bench.data / "rows.jsonl", TRAIN)
    tasks = own_tasks(bench, "choose")["eval.harness"] | {"fewshot": 0}
    changes = {"train.schedule.epochs": 16, "train.optimizer.lr": 0.005}
    built(run_here(bench.recipe(changes | {"eval.harness": tasks})))
    write_jsonl(bench.data / "rows.jsonl", rotated(TRAIN))
    recipe = bench.recipe(changes | {"data.eval_split": 0.2})
    assert "choose of release 1: " in refused(recipe)
    shutil.rmtree(bench.folder / "tasks")
    assert "choose of release 1 cannot be scored" in refused(recipe, force=["eval_report"])


def test_a_test_that_is_moved_into_the_data_is_still_not_trained_on(released):
    write_jsonl(released.data / "old-test.jsonl", TEST)
    write_test(released, MORE)
    shards = run_here("tiny", to="dataset_shards").stages["dataset_shards"]
    assert shards.metrics["dropped"]["contaminated"] >= 60
    assert shards.metrics["train_rows"] <= 100


def test_a_new_system_prompt_is_no_reason_to_refuse(released):
    recipe = gated_recipe(released, {"data.system_prompt": "warm", "train.schedule.epochs": 24})
    report = Report.read(run_here(recipe).stages["eval_report"].path / "report.json")
    assert report.earlier[0].score == report.tasks[0].score, "it is asked as it is served"
    assert report.earlier[0].against("live").score > 80, "and so is the live release"


def test_the_live_release_is_not_scored_on_what_it_was_trained_on(released):
    write_test(released, [*TEST, *TRAIN[:15]])
    stage = run_here("tiny", to="eval_report", accept_data=True).stages["eval_report"]
    assert Report.read(stage.path / "report.json").tasks[0].against("live").items == 60
    assert any("was trained on 15 of the items" in notice for notice in stage.notices)


def test_a_first_model_that_cannot_beat_the_commonest_label(bench):
    write_jsonl(bench.data / "rows.jsonl", [row | {"completion": "tool"} for row in TRAIN])
    write_test(bench, TEST)
    assert "must do better than one fixed answer" in refused(gated_recipe(bench))


def test_rolled_back_weights_do_not_return_with_a_new_description(released, capsys):
    write_jsonl(released.data / "more.jsonl", MORE)
    built(run_here("tiny"))
    xtrain_json(capsys, "rollback", "tiny")
    error = refused(gated_recipe(released, {"meta.description": "Routes nouns."}))
    assert "the weights of release 2, which was rolled back" in error


@pytest.mark.slow
def test_rolled_back_labels_do_not_return_with_a_new_port_or_calibration(released, capsys):
    labels, port = {"data.labels": "auto"}, {"serve.port": 9001}
    built(run_here(gated_recipe(released, labels)))
    xtrain_json(capsys, "rollback", "tiny")
    assert "cap of release 2, which was rolled" in refused(gated_recipe(released, labels | port))
    write_test(released, [*TEST, *MORE[:5]])
    assert "cap of release 2, which was rolled" in refused(gated_recipe(released, labels))
    built(run_here(gated_recipe(released, port)))
    assert live() == 3


def test_a_reason_left_in_the_launchpad_covers_no_later_experiment(released, monkeypatch):
    def from_the_ui(steps):
        entries = {"override_reason": "seen", "overrides": {"train.schedule.max_steps": steps}}
        Daemon(monkeypatch).run(entries)
        return live()

    assert [from_the_ui(1), from_the_ui(1)] == [1, 1], "nobody has seen a refusal without it"
    refused("tiny", overrides=UNTRAINED)
    assert from_the_ui(1) == 2
    refused("tiny", overrides={"train.schedule.max_steps": 2})
    assert from_the_ui(2) == 2, "that reason has been used"


def test_promote_does_not_excuse_an_export_that_it_is_the_first_to_build(released, capsys):
    gated_recipe(released, UNTRAINED | {"quantize.enabled": True})
    assert "at eval_report" in refused("tiny")
    code, printed = xtrain_json(capsys, "promote", "tiny", "--reason", "seen")
    assert (code, live()) == (3, 1)
    assert "at quantized_weights" in printed["error"]
    assert xtrain_json(capsys, "promote", "tiny", "--reason", "seen that too")[0] == 0
    assert live() == 2


def test_a_lost_state_stops_the_run_and_gc(released, capsys):
    root = Home.from_environment().releases / "tiny"
    (root / "state.json").unlink()
    assert "xtrain rollback tiny --to 1" in run_here("tiny", overrides=UNTRAINED).error
    xtrain_json(capsys, "gc", "--older-than", "0")
    assert xtrain_json(capsys, "rollback", "tiny", "--to", "1")[0] == 0
    assert xtrain_json(capsys, "verify", "tiny")[0] == 0
    refused("tiny", overrides=UNTRAINED)


@pytest.mark.parametrize("name", ["model/model.safetensors", "reports/eval_report/accepted.json"])
def test_a_damaged_live_release_is_no_easy_rival(released, name):
    path = Home.from_environment().releases / "tiny" / "live" / name
    content = path.read_bytes()
    path.write_bytes(content[:-4000] + bytes(4000))
    write_jsonl(released.data / "more.jsonl", MORE)
    early = run_here("tiny")
    assert (early.exit_code, early.stages["checkpoint"].status) == (3, "blocked")
    assert f"{name} has changed" in refused("tiny")
    path.write_bytes(content)
    assert "published_listing" in built(run_here("tiny"))


def test_a_renamed_recipe_stops_until_its_releases_follow(released):
    recipes, releases = released.data.parent, Home.from_environment().releases
    (recipes / "tiny.yaml").rename(recipes / "router.yaml")
    outcome = run_here("router", overrides=UNTRAINED)
    assert (outcome.exit_code, outcome.stages["source_rows"].status) == (3, "blocked")
    (releases / "tiny").rename(releases / "router")
    assert "for the live release" in run_here("router", overrides=UNTRAINED).error
    assert "checkpoint" not in built(run_here("router"))


def test_a_release_of_format_1_is_protected_by_what_it_stored(tmp_path, capsys):
    with tarfile.open(HOMES / "0.1.0.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    assert main(["new-key"]) == 0
    write_jsonl(tmp_path / "recipes/test.jsonl", [row | {"completion": "zz"} for row in TEST[:9]])
    changes = DEFAULT_GATE | UNTRAINED | {"model.name": str(tmp_path / "root" / "small")}
    error = refused("tiny", overrides=changes)
    assert "topics of release 2: 0.0 against" in error
    shutil.rmtree(tmp_path / "home/store/eval_items")
    assert "its items are gone" in refused("tiny", overrides=changes, force=["eval_report"])
