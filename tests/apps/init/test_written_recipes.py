"""The recipes that init writes for a teacher or a judge, and the shipped ones, run as they are."""

import json
import re

import pytest

from tests.apps.init.test_init import init, table
from tests.apps.init.test_teacher_and_judge import SENTENCES, TOPIC, answered, at, handbook
from tests.paths import ROOT
from tests.product import built, run_here, xtrain_json
from tests.teacher import endpoint, prompt_of
from xtrain_dagster.stages.data.eval_sets.items import HELD_OUT, read_items

pytestmark = pytest.mark.slow
# A model with random weights needs more training than init gives a real one.
LONGER = {"autotune.enabled": False, "train.optimizer.lr": 0.005, "train.schedule.epochs": 8}


@pytest.fixture(autouse=True)
def _no_llama_cpp(monkeypatch):
    monkeypatch.setenv("XTRAIN_BACKEND_LLAMA_CPP", "nowhere")


def labelling(body):
    label = TOPIC[prompt_of(body)]
    if form := body.get("response_format"):
        return json.dumps(dict.fromkeys(form["json_schema"]["schema"]["properties"], label))
    return label


def asking(body):
    facts = re.findall(r"(Shelf \d+ of aisle \d+) holds the (\w+)", prompt_of(body))[:3]
    pairs = [{"question": f"What does {shelf} hold?", "answer": thing} for shelf, thing in facts]
    return json.dumps({"pairs": pairs})


def marking(body):
    reference, answer = map(
        json.loads, re.findall(r'(?m)^(?:Reference|Answer to mark): (".*")$', prompt_of(body))
    )
    topic = reference.split(",")[0]
    return json.dumps({"reason": "By its topic.", "acceptable": topic in answer})


def released(name, overrides=None):
    outcome = run_here(name, overrides=overrides or {})
    assert "published_listing" in built(outcome)
    return outcome.stages


@pytest.mark.parametrize(("count", "agreement"), [(0, True), (12, True), (120, False)])
def test_prompts_become_a_release_that_is_tested_as_init_said(capsys, tiny_model, count, agreement):
    labels = () if count else ("--labels", "fruit,tool,animal")
    with endpoint(labelling) as server:
        file = table(["text", "label"], answered(count))
        printed, _ = init(capsys, file, "--model", tiny_model, *labels, *at(server))
        stages = released("tickets", LONGER)
    items = read_items(stages["dataset_shards"].path)[HELD_OUT]
    assert {printed["agreement"], *(bool(item.teacher) for item in items)} == {agreement}
    assert len(server.requests) == pytest.approx(printed["teacher"]["requests"], abs=15)


def test_documents_become_a_release(capsys, tiny_model):
    with endpoint(asking) as server:
        printed, _ = init(capsys, handbook(".md"), "--model", tiny_model, *at(server))
        released("handbook")
    assert len(server.requests) == printed["teacher"]["requests"] == 12


def test_free_text_becomes_a_release_that_a_judge_has_passed(capsys, tiny_model):
    with endpoint(marking) as server:
        file = table(["q", "a"], SENTENCES)
        printed, _ = init(capsys, file, "--model", tiny_model, *at(server, "judge"))
        assert released("tickets", LONGER)["judge_test"].status == "built"
    assert len(server.requests) == pytest.approx(printed["judge"]["requests"], rel=0.3)


@pytest.mark.parametrize(
    ("name", "field"),
    [("teacher-answers", "teacher"), ("teacher-questions", "teacher"), ("judge", "eval.judge")],
)
def test_a_shipped_recipe_can_be_planned(capsys, tiny_model, name, field):
    models = ["--set", f"model.name={tiny_model}", "--set", f"{field}={tiny_model}"]
    code, printed = xtrain_json(capsys, "plan", ROOT / "recipes" / f"{name}.yaml", *models)
    assert code == 0, printed
    assert printed["asked"][field]["url"] is None
    assert printed["asked"][field]["shares"]
