"""What a teacher or a judge said of an excluded item is erased, and neither gets it again."""

import json

import pytest

from tests.pipeline.erasure.test_erasure import LISTED, SECRET, entry_for, forget, holders
from tests.product import TEST, TRAIN, built, run_here, xtrain_json
from tests.stages.data.rig import user
from tests.stages.evaluate.judging.judges import by_reference, shown
from tests.stages.receipt.test_teachers import teach
from tests.teacher import endpoint, prompt_of
from tests.tiny import write_jsonl
from xtrain_dagster.base.home import Home
from xtrain_dagster.pipeline.erasure.texts import ERASED, Eraser
from xtrain_dagster.stages.data.excluded_hashes import Exclusions
from xtrain_dagster.stages.data.excluded_questions import excluded_questions
from xtrain_dagster.stages.data.parse import ParseRules, parse_record

ITEM = {"prompt": SECRET, "completion": "card"}


def script(body):
    """Neither quotes the item, so that only its id or its hash can find their replies."""
    if body["model"] == "teacher":
        return "Dear Mrs Vexmoor" if SECRET in prompt_of(body) else teach(body)
    case = shown(body)
    reason = "Ms Vexmoor is not helped." if case.question == SECRET else "It will do."
    return json.dumps({"acceptable": by_reference(case), "reason": reason})


@pytest.mark.slow
def test_an_item_of_a_suites_file_is_erased_and_its_verdicts_go_to_no_judge(bench, capsys):
    unanswered = ({"prompt": row["prompt"]} for row in TRAIN[10:20])
    write_jsonl(bench.data / "rows.jsonl", [*TRAIN[:10], *unanswered])
    write_jsonl(bench.data.parent / "test.jsonl", [*TEST[:8], ITEM])
    verdicts = [
        {"question": row["prompt"], "reference": row["completion"], "answer": a, "acceptable": ok}
        for row in (ITEM, *TEST[:3])
        for a, ok in ((row["completion"], True), ("zzz", False))
    ]
    write_jsonl(bench.data.parent / "verdicts.jsonl", verdicts)
    forget(bench)
    with endpoint(script) as server:
        changes = LISTED | {
            "teacher": server.section | {"model": "teacher"},
            "data.generate": "answers",
            "eval.judge": server.section | {"verdicts": "verdicts.jsonl"},
            "eval.suites": [{"name": "topics", "path": "test.jsonl", "metric": "judge"}],
            "eval.max_new_tokens": 8,
            "eval.regression.per_task": {"topics": "report_only"},
            "train.schedule.epochs": 16,
        }
        built(run_here(bench.recipe(changes)))
        assert "releases/tiny/0001/reports/eval_report/scores.json" in holders("Vexmoor")
        forget(bench, entry_for(ITEM))
        assert xtrain_json(capsys, "gc", "--purge-excluded")[0] == 0
        assert holders("Quixberg|Vexmoor") == []
        assert xtrain_json(capsys, "verify", "tiny")[0] == 0
        server.requests.clear()
        results = bench.build("judge_test", changes | {"eval.judge.model": "another"})
    assert results["judge_test"].output.metrics["suites"]["topics"]["people"]["answers"] == 6
    assert "Quixberg" not in str(server.requests)


@pytest.mark.parametrize("entry", [entry_for(ITEM), parse_record(1, ITEM, ParseRules())[0].id])
def test_every_verdict_on_an_excluded_question_is_left_out(tmp_path, entry):
    asked = [(SECRET, ("bank", "card")), ("Who else?", ("card",)), (SECRET, ())]
    questions = [((user(text),), references) for text, references in asked]
    assert excluded_questions(questions, Exclusions.of(Home(tmp_path), "tiny", [entry])) == {0, 2}


def test_an_answer_and_its_reason_go_by_their_items_id(tmp_path):
    scores = {"ids": [f"{c * 32}:1" for c in "ab"], "answers": ["x", "y"], "reasons": ["X", "Y"]}
    (path := tmp_path / "scores.json").write_text(json.dumps({"tasks": {"t": scores}}))
    left = json.loads(Eraser([], frozenset(["a" * 32])).from_file(path))["tasks"]["t"]
    assert left == scores | {"answers": [ERASED, "y"], "reasons": [ERASED, "Y"]}
