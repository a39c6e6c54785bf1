"""The gate on a model that is held to labels."""

import json
import shutil

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.product import MORE, TEST, TRAIN, gated_recipe, run_here
from tests.tiny import TOPICS, write_jsonl
from xtrain_dagster.cli.main import main
from xtrain_dagster.cli.summary import print_summary
from xtrain_dagster.releases.released import open_release

LABELS = {"data.labels": "auto"}


def read(stage, name):
    return json.loads((stage.path / name).read_text())


def test_the_baseline_answers_with_the_label_that_transformers_finds_likeliest(bench):
    write_jsonl(bench.folder / "recipes/test.jsonl", TEST[:6])
    suite = {"eval.suites": [{"name": "topics", "path": "test.jsonl"}]}
    report = bench.build("baseline_report", LABELS | suite)["baseline_report"]
    scores = read(report, "scores.json")["tasks"]["topics"]

    tokenizer = AutoTokenizer.from_pretrained(bench.model)
    model, names = AutoModelForCausalLM.from_pretrained(bench.model), sorted(TOPICS)
    firsts = [tokenizer.encode(name, add_special_tokens=False)[0] for name in names]
    assert len({*firsts}) == len(names)
    for row, answer, chance in zip(
        TEST[:6], scores["answers"], scores["probabilities"], strict=True
    ):
        turns = [{"role": "user", "content": row["prompt"]}]
        ids = tokenizer.apply_chat_template(turns, add_generation_prompt=True, return_tensors="pt")
        with torch.no_grad():
            among = model(**ids).logits[0, -1, firsts].softmax(0)
        assert (answer, chance) == (
            names[among.argmax()],
            pytest.approx(among.max().item(), abs=1e-4),
        )


def test_labels_make_a_new_release_of_the_same_weights(released, capsys):
    outcome = run_here(gated_recipe(released, LABELS))
    assert outcome.ok, outcome.error
    assert outcome.stages["checkpoint"].status == "reused"
    gate = outcome.stages["eval_report"]
    release = open_release(outcome.stages["published_listing"].path)
    assert (release.listing.number, release.answering.labels) == (2, tuple(sorted(TOPICS)))
    assert release.calibration.rows == gate.metrics["confidence"]["items"] == len(TEST)
    assert {probe.answer for probe in release.probes.items} <= {*TOPICS}
    everything = read(gate, "report.json")["confidence"]["at"]["0"]
    assert everything == {
        "answered": 1,
        "right": pytest.approx(release.listing.scores["topics"] / 100),
    }
    print_summary(outcome)
    for text in (capsys.readouterr().out, (gate.path / "report.html").read_text()):
        assert "At a confidence of 0.9, it answers" in text


@pytest.mark.slow
def test_other_items_make_a_release_with_their_calibration_and_the_same_ones_do_not(
    released, capsys
):
    def served(changes, **options):
        outcome = run_here(gated_recipe(released, LABELS | changes), **options)
        assert outcome.ok, outcome.error
        release = open_release(outcome.stages["published_listing"].path)
        fitted = read(outcome.stages["eval_report"], "calibration.json")
        assert release.calibration.slope == pytest.approx(fitted["slope"], abs=1e-3)
        return release.listing.number, release.calibration.rows

    assert served({}) == (2, 60)
    write_jsonl(released.data.parent / "test.jsonl", grown := [*TEST, *MORE[:5]])
    assert served({}) == (3, 65)
    shutil.rmtree(released.folder / "home/store/scores")
    write_jsonl(released.data.parent / "test.jsonl", grown[::-1])
    assert served({"eval.suites.0.name": "renamed"}, force=["serving_bundle"]) == (3, 65)
    # Release 2 gives the very answers that are being rolled back.
    assert main(["rollback", "tiny"]) == 0
    said = capsys.readouterr()
    assert "Release 1 of tiny is live" in said.out
    assert "is damaged" not in said.err


@pytest.mark.slow
def test_nothing_that_an_ancestor_was_trained_on_calibrates(released):
    recipes = released.data.parent
    write_jsonl(recipes / "seen.jsonl", [*TRAIN[:30], *MORE[:10], *TEST])
    changes = LABELS | {"train.schedule.epochs": 1, "train.optimizer.lr": 1e-4}
    for name, parent, rows in (("child", "tiny", MORE[:20]), ("last", "child", MORE[20:])):
        write_jsonl(recipes / f"{name}.jsonl", rows)
        own = {"model.name": f"release:{parent}", "data.path": f"{name}.jsonl"}
        suite = {"eval.suites.0.path": "seen.jsonl" if name == "last" else "test.jsonl"}
        outcome = run_here(gated_recipe(released, changes | own | suite, name))
    assert outcome.stages["eval_report"].metrics["confidence"]["items"] == len(TEST)


@pytest.mark.slow
def test_the_same_weights_are_refused_once_a_label_is_dropped(released):
    recipe = gated_recipe(released, {"data.labels": ["fruit", "animal"]})
    outcome = run_here(recipe, accept_data=True)
    assert outcome.stages["checkpoint"].status == "reused"
    assert "Release 1 stays live" in outcome.error
    assert "label 'tool' collapsed, to 0.0" in outcome.error


@pytest.mark.slow
def test_a_release_is_asked_under_its_own_system_prompt(released):
    before = open_release(released.folder / "home/releases/tiny/0001").listing.scores["topics"]
    changes = {"data.system_prompt": " ".join(["hammer"] * 20), "train.schedule.epochs": 1}
    gate = run_here(gated_recipe(released, changes), accept_data=True).stages["eval_report"]
    assert gate.metrics["tasks"]["topics"]["live"] == before


@pytest.mark.slow
@pytest.mark.parametrize("split", [None, 0.3])
def test_without_a_suite_validation_rows_calibrate_or_else_nothing_does(bench, split):
    changes = LABELS | {"data.eval_split": split, "train.schedule.epochs": 1}
    outcome = run_here(bench.recipe(changes))
    gate, release = outcome.stages["eval_report"], outcome.stages["published_listing"]
    rows = gate.metrics["tasks"]["validation_loss"]["items"] if split else 0
    assert open_release(release.path).calibration.rows == rows
    assert any("not calibrated" in notice for notice in gate.notices) == (not split)
