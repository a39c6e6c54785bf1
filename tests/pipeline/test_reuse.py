"""Only what changed runs again."""

from tests.product import MORE, STAGES, TRAIN, built, gated_recipe, run_here, xtrain_json
from tests.tiny import write_jsonl
from xtrain_dagster.pipeline import graph


def test_the_stages_are_the_eleven_of_the_contract():
    assert [stage.name for stage in graph.STAGES.assets if not stage.optional] == STAGES


def test_a_second_run_builds_nothing(released):
    outcome = run_here("tiny")
    assert built(outcome) == []
    assert outcome.stages["published_listing"].metrics["release"] == 1


def test_a_new_port_rebuilds_nothing_before_the_bundle(released):
    outcome = run_here("tiny", overrides={"serve.port": 9001})
    assert built(outcome) == ["serving_bundle", "receipt", "published_listing"]
    release = outcome.stages["published_listing"].path
    assert "--port 9001" in (release / "bundle" / "serve.sh").read_text()


def test_a_new_price_makes_a_receipt_and_no_release(released):
    outcome = run_here("tiny", overrides={"publish.billing.x402.price_per_1k_tokens": 1})
    assert built(outcome) == ["receipt"]
    assert "publish.billing did not apply" in outcome.stages["published_listing"].notices[0]


def test_a_new_learning_rate_rebuilds_nothing_before_the_checkpoint(released, capsys):
    _, plan = xtrain_json(capsys, "plan", "tiny", "--set", "train.optimizer.lr=0.0051")
    assert plan["stages"]["token_shards"]["action"] == "reuse"
    assert plan["stages"]["checkpoint"] == {
        "action": "build",
        "reason": "train.optimizer.lr: 0.005 → 0.0051",
    }
    assert built(run_here("tiny", overrides={"train.optimizer.lr": "0.0051"})) == [
        "checkpoint",
        "eval_report",
        "serving_bundle",
        "receipt",
        "published_listing",
    ]


def test_a_file_of_duplicates_trains_nothing_and_new_rows_make_a_release(released):
    write_jsonl(released.data / "again.jsonl", TRAIN[:20])
    assert built(run_here("tiny")) == ["source_rows", "dataset_shards", "receipt"]
    write_jsonl(released.data / "more.jsonl", MORE)
    outcome = run_here("tiny")
    assert "checkpoint" in built(outcome)
    assert outcome.stages["published_listing"].metrics["release"] == 2


def test_two_recipes_on_the_same_data_share_the_work(released):
    outcome = run_here(gated_recipe(released, name="twin"))
    assert built(outcome) == ["serving_bundle", "receipt", "published_listing"]


def test_force_builds_one_stage_and_the_same_result_changes_nothing_after_it(released):
    assert built(run_here("tiny", force=["checkpoint"])) == ["checkpoint"]


def test_a_stage_alone_never_takes_the_latest_input_for_the_right_one(released):
    write_jsonl(released.data / "more.jsonl", MORE)
    outcome = run_here("tiny", only=["checkpoint"])
    assert (outcome.exit_code, outcome.stages["checkpoint"].status) == (2, "failed")
    assert outcome.error.startswith("source_rows has not been built")
