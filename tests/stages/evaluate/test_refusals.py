"""Worse models, through the whole pipeline: each is refused, and the live release stays."""

import re
from collections import Counter

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.product import DEFAULT_GATE, TEST, TRAIN, built, gated_recipe, mislabelled, run_here
from tests.tiny import write_jsonl
from xtrain_dagster.releases.registry import Registry
from xtrain_dagster.stages.asking import in_process
from xtrain_dagster.stages.evaluate import evidence
from xtrain_dagster.stages.evaluate.gate import assess
from xtrain_dagster.stages.evaluate.report import Report
from xtrain_dagster.stages.quantize import quark_export


def refusal(bench, changes=None):
    registry = Registry(bench.folder / "home/releases/tiny")
    before = registry.snapshot()
    outcome = run_here(gated_recipe(bench, DEFAULT_GATE | (changes or {})), accept_data=True)
    assert outcome.exit_code == 3, outcome.error
    assert before.live
    assert registry.snapshot() == before
    print(outcome.error)
    return outcome


def train_on(bench, rows):
    write_jsonl(bench.data / "rows.jsonl", rows)


def forgetting(*nouns):
    return [row | {"completion": "red"} if row["prompt"].endswith(nouns) else row for row in TRAIN]


def test_shuffled_labels(released):
    train_on(released, mislabelled(TRAIN))
    error = refusal(released).error
    assert len(re.findall(r"topics: [\d.]+ against [\d.]+ for the live release", error)) == 1
    assert "champion" not in error, "it is the same release"


def test_a_model_better_than_the_base_and_worse_than_the_live_release(released):
    train_on(released, [row for row in TRAIN if row["completion"] != "tool"])
    outcome = refusal(released)
    assert outcome.stages["eval_report"].metrics["tasks"]["topics"]["delta"] > 30
    assert "for the live release (release 1) on 60 items" in outcome.error
    assert "for the baseline" not in outcome.error


def test_small_nightly_losses_that_add_up(bench):
    thorough = {"train.method.kind": "full", "train.optimizer.lr": 0.003}
    thorough["eval.regression.release_threshold_pct"] = -8
    counts = Counter(row["prompt"].split()[-1] for row in TEST)
    first, second = [noun for noun, count in counts.items() if count == 3]  # 5 points each
    recipe = gated_recipe(bench, thorough)
    built(run_here(recipe))
    train_on(bench, forgetting(first))
    assert "published_listing" in built(run_here(recipe, accept_data=True))
    train_on(bench, forgetting(first, second))
    error = refusal(bench, thorough).error
    assert re.search(r"topics: [\d.]+ against 100.0 for the champion \(release 1\)", error)
    assert "for the live release" not in error


def test_a_nan_although_the_baseline_scores_no_better(released, monkeypatch):
    load = in_process.load_model

    def poisoned(weights, dtype):
        model = load(weights, dtype)
        if weights.name == "checkpoint":
            model.model.norm.weight.data[0] = torch.nan
        return model

    monkeypatch.setattr(in_process, "load_model", poisoned)
    error = refusal(released, {"train.schedule.epochs": 1}).error
    assert "topics: the candidate has a score that is not a number" in error


def test_a_missing_task(released, monkeypatch):
    def without_scores(rules, candidate, *more):
        return assess(rules, candidate.model_copy(update={"tasks": {}}), *more)

    monkeypatch.setattr(evidence, "assess", without_scores)
    error = refusal(released, {"train.schedule.epochs": 1}).error
    assert "topics: the candidate has no score" in error


def test_an_export_that_is_damaged_only_once_it_is_saved(released, monkeypatch):
    export = quark_export.export

    def packed_backwards(model, scheme, rows, dtype, folder, towers):
        export(model, scheme, rows, dtype, folder, towers)
        path = folder / "model.safetensors"
        tensors = load_file(path)
        for name in (name for name in tensors if name.endswith("_proj.weight")):
            tensors[name] = tensors[name].view(torch.uint8).flip(-1).view(tensors[name].dtype)
        save_file(tensors, path, metadata={"format": "pt"})

    monkeypatch.setattr(quark_export, "export", packed_backwards)
    outcome = refusal(released, {"quantize.enabled": True})
    assert outcome.stages["eval_report"].metrics["verdict"] == "pass"
    assert re.search(r"topics: [\d.]+ against [\d.]+ for the unquantized", outcome.error)


def test_when_the_items_change_the_live_release_is_scored_on_the_new_ones(released):
    def relabelled(rows):
        return [row | {"completion": row["completion"].replace("tool", "fruit")} for row in rows]

    train_on(released, relabelled(TRAIN))
    write_jsonl(released.data.parent / "test.jsonl", relabelled(TEST))
    path = run_here(gated_recipe(released), accept_data=True).stages["eval_report"].path
    live = Report.read(path / "report.json").tasks[0].against("live")
    still_right = 100 * sum(row["completion"] != "tool" for row in TEST) / len(TEST)
    assert live.score == pytest.approx(still_right, abs=10)
    assert live.clear == "gain"
