"""The gate's rows: which they are, and that nothing like them is trained on."""

import pytest

from tests.stages.data.rig import Shards, assistant, prose, qa, said, user
from tests.tiny import topic_rows, write_jsonl
from xtrain_dagster.base.errors import UsageError
from xtrain_dagster.core.stage import Silence, run_build
from xtrain_dagster.pipeline.graph import STAGES
from xtrain_dagster.pipeline.run import Run
from xtrain_dagster.stages.data.shards import read_split
from xtrain_dagster.stages.evaluate.pins import pin_scoring
from xtrain_dagster.stages.evaluate.stages import ScoreInputs
from xtrain_dagster.stages.evaluate.today import todays_tests

HELD = {"data.test_split": 0.2, "eval.suites": [{"name": "held"}]}
FILE = {"eval.suites": [{"name": "own", "path": "test.jsonl"}]}
ROWS = topic_rows(400)
LEAD = "Read the ticket below with care and then name the one team that should get it: "


def held(bench, changes=HELD):
    return {said(row) for row in read_split(Shards(bench, changes).path, "test")}


def asked(bench, changes):
    """The items of the first test."""
    bench.build("dataset_shards", changes)
    run = Run(invocation := bench.invocation(changes), ["answering"])
    run.obtain(STAGES["answering"], lambda stage, job: run_build(stage.build, job, Silence()))
    inputs = ScoreInputs(run.entries)
    return next(todays_tests(invocation.recipe, pin_scoring(invocation), inputs)).items


def transform(bench, body):
    (bench.data.parent / "edit.py").write_text(f"def apply(row):\n    return {body}\n")
    return {"data.transform": "edit:apply"}


def test_a_share_of_every_file_is_held_out_and_stays_so(bench):
    write_jsonl(bench.data / "a.jsonl", ROWS[:200])
    first = held(bench)
    write_jsonl(bench.data / "a.jsonl", ROWS[:200][::-1])
    write_jsonl(bench.data / "b.jsonl", ROWS[200:])
    later = held(bench, HELD | {"meta.seed": 7})
    assert first < later
    assert (len(first), len(later - first)) == pytest.approx((40, 40), abs=12)


def test_a_small_new_label_is_tested_whatever_chance_does(bench):
    rare = [qa(f"rare {n} {m}", f"label {n}") for n in range(20) for m in range(10)]
    write_jsonl(bench.data / "a.jsonl", rare)
    labels = [label for _, label in held(bench, HELD | {"data.labels": "auto"})]
    assert min(labels.count(f"label {n}") for n in range(20)) >= 2


def test_a_transform_changes_the_form_of_the_test_and_not_its_rows(bench):
    write_jsonl(bench.data / "a.jsonl", ROWS)
    plain = held(bench)
    changes = HELD | transform(bench, f"row | {{'prompt': {LEAD!r} + row['prompt']}}")
    assert held(bench, changes) == {(LEAD + prompt, label) for prompt, label in plain}
    assert len(Shards(bench, changes).train) > 280, "the shared words make no row a near copy"


def test_a_fixed_instruction_that_the_transform_fills_in_is_not_one_prompt(bench):
    write_jsonl(
        bench.data / "a.jsonl", [r | {"prompt": "Route:", "body": r["prompt"]} for r in ROWS]
    )
    changes = HELD | transform(bench, "row | {'prompt': row['prompt'] + row['body']}")
    assert len(held(bench, changes)) == pytest.approx(80, abs=20)


@pytest.mark.parametrize("decontaminate", [True, False])
@pytest.mark.parametrize("as_turns", [True, False])
def test_a_suite_goes_through_the_transform_and_is_never_trained_on(bench, decontaminate, as_turns):
    write_jsonl(bench.data / "a.jsonl", ROWS[:100])
    turns = [
        {
            "messages": [
                {"role": "user", "content": row["prompt"]},
                {"role": "assistant", "content": row["completion"]},
            ]
        }
        for row in ROWS[:20]
    ]
    write_jsonl(bench.data.parent / "test.jsonl", turns if as_turns else ROWS[:20])
    edit = "{'prompt': row['prompt'][::-1], 'completion': row['completion'].upper()}"
    changes = FILE | transform(bench, edit) | {"data.decontaminate": decontaminate}
    edited = [(row["prompt"][::-1], row["completion"].upper()) for row in ROWS[:20]]
    assert [(item.prompt, item.reference) for item in asked(bench, changes)] == edited
    assert not Shards(bench, changes).said & {*edited}


def test_a_suite_that_is_already_in_its_final_form_can_say_so(bench):
    write_jsonl(bench.data / "a.jsonl", ROWS[:100])
    write_jsonl(bench.data.parent / "test.jsonl", [qa("Q: red pear", "fruit")])
    changes = FILE | transform(bench, "row | {'prompt': 'Q: ' + row['prompt']}")
    assert asked(bench, changes | {"eval.suites.0.transform": False})[0].prompt == "Q: red pear"


def test_a_near_copy_goes_whatever_its_answer_and_with_no_deduplication(bench):
    question = "Why has the money that I sent on Friday not arrived in my account yet?"
    copies = [qa(question.replace("money", "monney"), "late"), qa(f"Hi. {question}", "other")]
    write_jsonl(bench.data / "a.jsonl", [*copies, *(qa(prose(n, 8), "other") for n in range(20))])
    write_jsonl(bench.data.parent / "test.jsonl", [qa(question, "late")])
    shards = Shards(bench, FILE | {"data.decontaminate": False})
    assert shards.fates == {("a.jsonl", 1): "contaminated", ("a.jsonl", 2): "contaminated"}


def test_a_chat_that_holds_an_item_as_one_of_its_turns_goes(bench):
    def chat(question, answer):
        return {"messages": [user(question), assistant(answer), user("thanks"), assistant("ok")]}

    long = "Why has the money that I sent on Friday not arrived in my account yet?"
    write_jsonl(bench.data.parent / "test.jsonl", [ROWS[0], qa(long, "late"), qa("thanks", "ok")])
    leaks = [chat(*ROWS[0].values()), chat(long.replace("money", "monney"), "other")]
    write_jsonl(bench.data / "a.jsonl", [*leaks, *(chat(prose(n, 8), "x") for n in range(20))])
    assert [*Shards(bench, FILE).fates] == [("a.jsonl", 1), ("a.jsonl", 2)]


def test_checkpoints_are_picked_on_other_rows_than_the_gate_scores(bench):
    write_jsonl(bench.data / "a.jsonl", ROWS)
    changes = {"data.eval_split": 0.3}
    picked = {said(row)[0] for row in Shards(bench, changes).eval}
    scored = {item.prompt for item in asked(bench, changes)}
    assert not picked & scored
    assert (len(picked), len(scored)) == pytest.approx((60, 60), abs=18)


def test_a_file_that_is_both_the_validation_set_and_a_suite_picks_no_checkpoint(bench):
    write_jsonl(bench.data / "a.jsonl", ROWS[:100])
    write_jsonl(bench.data.parent / "test.jsonl", ROWS[100:140])
    assert Shards(bench, FILE | {"data.eval_path": "test.jsonl"}).eval == []


def test_the_held_out_rows_keep_the_column_that_they_are_sliced_by(bench):
    write_jsonl(bench.data / "a.jsonl", [r | {"Site": r["prompt"][0]} for r in ROWS])
    items = asked(bench, HELD | {"eval.suites.0.slices": ["site"]})
    assert [item.slices for item in items] == [{"site": item.prompt[0]} for item in items]
    with pytest.raises(UsageError, match="sliced by region, and no row has such a column"):
        asked(bench, HELD | {"eval.suites.0.slices": ["region"]})


@pytest.mark.parametrize(
    ("field", "words"), [("data.test_split", "no test uses"), ("eval.suites", "needs a path")]
)
def test_a_share_and_a_suite_without_a_path_go_together(bench, field, words):
    with pytest.raises(UsageError, match=words):
        bench.invocation({field: HELD[field]})
