"""A measurably worse model never goes live."""

from pathlib import Path

from tests.product import MORE, TRAIN, built, gated_recipe, mislabelled, run_here, xtrain_json
from tests.tiny import write_jsonl
from xtrain_dagster.launching.instance import open_instance
from xtrain_dagster.releases.receipt import read_receipt


def live(capsys, recipe="tiny"):
    _, listed = xtrain_json(capsys, "releases", recipe)
    return [release["release"] for release in listed["releases"] if release["live"]]


def test_a_candidate_worse_than_its_baseline_is_never_published(released, capsys):
    write_jsonl(released.folder / "recipes" / "bad.jsonl", mislabelled(TRAIN))
    changes = {"data.path": "bad.jsonl", "eval.regression.baseline": "release:tiny"}
    outcome = run_here(gated_recipe(released, changes, name="worse"))
    assert outcome.exit_code == 3
    assert "topics" in outcome.error
    assert outcome.stages["eval_report"].metrics["verdict"] == "fail"
    assert outcome.stages["published_listing"].status == "blocked"
    with open_instance(released.invocation().home) as instance:
        events = [record.dagster_event for record in instance.all_logs(outcome.run_id)]
    (_, check) = [
        e.event_specific_data
        for e in events
        if e and e.event_type_value == "ASSET_CHECK_EVALUATION"
    ]
    assert (check.check_name, check.passed, check.blocking) == ("no_regression", False, True)

    for stage in ("quantized_weights", "serving_bundle", "receipt", "published_listing"):
        code, alone = xtrain_json(capsys, "run", "worse", "--only", stage)
        assert (code, alone["stages"][stage]["status"]) == (3, "blocked")
    assert xtrain_json(capsys, "releases", "worse") == (0, {"releases": [], "damaged": []})


def test_a_model_worse_than_the_live_one_needs_an_operators_reason(released, capsys, monkeypatch):
    write_jsonl(released.data / "rows.jsonl", mislabelled(TRAIN))
    refused = run_here("tiny", accept_data=True)
    assert refused.exit_code == 3
    assert refused.stages["eval_report"].metrics["tasks"]["topics"]["delta"] > 0
    assert live(capsys) == [1]
    _, plan = xtrain_json(capsys, "plan", "tiny")
    assert plan["stages"]["published_listing"]["action"] == "blocked"

    code, promoted = xtrain_json(capsys, "promote", "tiny", "--reason", "labels changed")
    assert (code, live(capsys)) == (0, [2])
    release = Path(promoted["stages"]["published_listing"]["path"])
    assert read_receipt(release).override_reason == "labels changed"
    assert "The regression gate refused this model" in (release / "README.md").read_text()
    assert built(run_here("tiny")) == []

    write_jsonl(released.data / "more.jsonl", mislabelled(MORE))
    assert run_here("tiny", accept_data=True).exit_code == 3, (
        "an override covers one candidate only"
    )


def test_a_report_that_was_edited_is_a_refusal(released, capsys):
    write_jsonl(released.data / "rows.jsonl", mislabelled(TRAIN))
    report = run_here("tiny", accept_data=True).stages["eval_report"].path / "report.json"
    report.write_text(report.read_text().replace('"fail"', '"pass"'))
    alone = run_here("tiny", only=["published_listing"])
    assert alone.exit_code == 3
    assert alone.error.startswith("The stored eval_report is damaged.")
    whole = run_here("tiny")
    assert (whole.exit_code, whole.stages["eval_report"].status) == (3, "built")
    assert live(capsys) == [1]


def test_a_rerun_does_not_undo_a_rollback(released, capsys):
    write_jsonl(released.data / "more.jsonl", MORE)
    built(run_here("tiny"))
    assert xtrain_json(capsys, "rollback", "tiny")[1]["release"] == 1
    outcome = run_here("tiny")
    assert built(outcome) == []
    assert "made release 2, and release 1 is live" in outcome.stages["published_listing"].notices[0]
    assert live(capsys) == [1]


def test_with_nothing_to_judge_by_the_release_says_ungated(bench):
    outcome = run_here(bench.recipe())
    assert outcome.ok
    assert outcome.stages["published_listing"].metrics["verdict"] == "ungated"
