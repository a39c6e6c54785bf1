import shutil

import pytest

from tests.product import GATED, MORE, TEST, built, gated_recipe, run_here
from tests.tiny import build_model, write_jsonl
from xtrain_dagster.base.home import Home
from xtrain_dagster.core.last_used import last_entry
from xtrain_dagster.inference.probes import PROBES, Probes
from xtrain_dagster.inference.torch_engine import TorchEngine
from xtrain_dagster.stages.asking import in_process
from xtrain_dagster.stages.evaluate.scores import SCORES, ModelScores

BRIEF = GATED | {"train.schedule.epochs": 1}


def scored(bench, changes=None, name="tiny", to="baseline_report"):
    gated_recipe(bench)
    bench.transcript.lines.clear()
    bench.build(to, BRIEF | (changes or {}), name)
    return [line for line in bench.transcript.lines if line.startswith("Scoring")]


def test_weights_are_scored_once_whatever_the_recipe_or_the_names(bench):
    assert len(scored(bench)) == 1
    moved = shutil.copytree(bench.model, bench.folder / "moved")
    renamed = {"eval.suites": [{"name": "renamed", "path": "test.jsonl"}], "model.name": str(moved)}
    assert scored(bench, renamed, name="other") == []


def test_a_new_task_is_scored_alone(bench):
    scored(bench)
    suites = [*GATED["eval.suites"], {"name": "added", "path": "test.jsonl", "metric": "loss"}]
    (line,) = scored(bench, {"eval.suites": suites})
    assert "on added" in line


def test_whatever_can_change_a_score_has_it_taken_again(bench):
    scored(bench)
    other = build_model(bench.folder / "other", seed=1)
    assert scored(bench, {"eval.regression.baseline": str(other)})
    assert scored(bench, {"eval.max_new_tokens": 2})
    assert scored(bench, {"data.system_prompt": "Name it."})
    assert scored(bench, {"model.chat_template_kwargs": {"enable_thinking": False}})
    write_jsonl(bench.data.parent / "test.jsonl", TEST[1:])
    assert scored(bench)


@pytest.fixture
def work(monkeypatch):
    """For each model that is loaded: its name, and the number of prompts of each call to it."""
    done, load, generate = [], in_process.load_model, TorchEngine.generate

    def loading(weights, dtype):
        done.append((weights.name, []))
        return load(weights, dtype)

    def generating(engine, prompts, *rest):
        done[-1][1].append(len(prompts))
        return generate(engine, prompts, *rest)

    monkeypatch.setattr(in_process, "load_model", loading)
    monkeypatch.setattr(TorchEngine, "generate", generating)
    return done


def test_a_night_loads_each_model_once_and_asks_older_ones_only_what_is_new(released, work):
    write_jsonl(released.data / "more.jsonl", MORE[:20])
    write_jsonl(released.data.parent / "test.jsonl", [*TEST, *MORE[20:27]])
    released.build("eval_report", GATED | {"train.schedule.epochs": 1})
    asked = dict(work)
    assert len(work) == len(asked) == 3
    assert asked[str(released.model)] == [7]
    # The new rows of the data, the new items, and 10 rows of each label that both were trained on.
    assert sorted(asked["release 1"]) == [7, 20, 30]
    assert len(TEST) + 7 in asked["checkpoint"]


def test_a_test_that_shrinks_loads_no_model_and_keeps_its_marks(bench, work):
    def answers():
        stages = bench.build("baseline_report", BRIEF)
        return ModelScores.read(stages["baseline_report"].path / SCORES).tasks["topics"].answers

    gated_recipe(bench)
    before = answers()
    write_jsonl(bench.data.parent / "test.jsonl", TEST[:4:-1])
    assert answers() == before[:4:-1]
    assert len(work) == 1


def test_a_new_threshold_scores_nothing(bench):
    assert len(scored(bench, to="eval_report")) == 2
    assert scored(bench, {"eval.regression.threshold_pct": 5}, to="eval_report") == []


def test_probes_hold_the_answers_that_were_scored(released):
    folder = released.build("eval_report", GATED)["eval_report"].path
    answers = ModelScores.read(folder / SCORES).tasks["topics"].answers
    by_prompt = dict(zip((row["prompt"] for row in TEST), answers, strict=True))
    probes = Probes.read(folder / PROBES).items
    assert len(probes) == 3
    assert all(probe.answer.startswith(by_prompt[probe.messages[0]["content"]]) for probe in probes)


def test_edited_baseline_scores_are_never_judged_by(bench):
    gated_recipe(bench)
    first = bench.build("baseline_report", BRIEF)["baseline_report"]
    path = first.path / SCORES
    path.write_text(path.read_text().replace("0.0", "9.0"))
    stages = bench.build("eval_report", BRIEF)
    assert stages["baseline_report"].status == "built"
    assert stages["eval_report"].output.metrics["tasks"]["topics"]["baseline"] == 0


def test_the_live_release_is_scored_with_the_variables_that_it_is_served_with(released):
    changed = {"model.chat_template_kwargs": {"enable_thinking": False}}
    lines = scored(released, changed, to="eval_report")
    assert any("checkpoint" in line for line in lines)
    assert not any("release 1 on topics" in line for line in lines), "its gate has those scores"
    report = last_entry(Home.from_environment(), "tiny", "eval_report")
    assert report.manifest.ingredients.pinned["the live release"][2] == {}


def test_the_items_can_be_listed_again(released):
    def listed_at():
        (items,) = (released.folder / "home/store/eval_items").glob("*/items.jsonl")
        return items.stat().st_mtime_ns

    before = listed_at()
    assert built(run_here("tiny", force=["eval_items"])) == []
    assert listed_at() > before
