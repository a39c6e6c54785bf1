import json

import pytest

from tests.product import ROWS, built, run_here, xtrain_json
from tests.stages.evaluate.judging.judges import ALWAYS_RIGHT
from tests.stages.generate.test_questions import HARBOUR, pairs
from tests.teacher import Said, Status, endpoint, prompt_of
from tests.tiny import write_jsonl
from xtrain_dagster.cli.main import main
from xtrain_dagster.core.stage import run_build
from xtrain_dagster.pipeline.run import Run
from xtrain_dagster.releases.verdict import REPORT
from xtrain_dagster.stages.evaluate.figures import GateMetrics
from xtrain_dagster.stages.evaluate.pages import HTML
from xtrain_dagster.stages.evaluate.report import Report
from xtrain_dagster.stages.evaluate.scores import SCORES, ModelScores
from xtrain_dagster.stages.generate import teacher_answers
from xtrain_dagster.store.entry import PAGE

ANSWERED, PROMPTS, TEST = ROWS[:12], ROWS[12:60], ROWS[60:80]
TRUTH = {row["prompt"]: row["completion"] for row in ROWS}
QUESTIONS = [row["prompt"] for row in TEST]


def knows_most(body):
    """Of the test, it refuses one item, is cut off on one, and gets three wrong."""
    prompt = prompt_of(body)
    if prompt == QUESTIONS[0]:
        return Said(refusal="No.")
    if prompt == QUESTIONS[1]:
        return Said(TRUTH[prompt], finish_reason="length")
    if prompt in QUESTIONS[2:5]:
        return "tool" if TRUTH[prompt] == "fruit" else "fruit"
    return TRUTH[prompt]


def taught(bench, server, answered=ANSWERED, test=TEST, **teacher):
    write_jsonl(bench.data / "rows.jsonl", [*answered, *({"prompt": r["prompt"]} for r in PROMPTS)])
    write_jsonl(bench.data.parent / "test.jsonl", test)
    return {
        "data.generate": "answers",
        "data.labels": ["fruit", "tool", "animal"],
        "teacher": server.section | teacher,
        "eval.suites": [{"name": "topics", "path": "test.jsonl"}],
        "train.schedule.epochs": 1,
    }


def gate(bench, changes, **options):
    result = bench.build("eval_report", changes, **options)["eval_report"]
    return result, Report.read(result.path / REPORT)


def asked_of_the_test(server):
    return [body for body in server.requests if prompt_of(body) in QUESTIONS]


def test_the_report_sets_the_teacher_beside_the_student_and_pays_for_that_once(bench):
    with endpoint(knows_most) as server:
        changes = taught(bench, server, price={"input": 2, "output": 10})
        result, report = gate(bench, changes)
        found = report.side_by_side["topics"]
        assert (found.items, found.teacher.score) == (20, 75)
        assert found.teacher_failures == {"refused": 1, "cut off": 1}
        marks = ModelScores.read(result.path / SCORES).tasks["topics"].values
        assert found.student.score == pytest.approx(sum(marks) / 20)
        assert found.delta == pytest.approx(found.student.score - 75)
        assert found.interval[0] < found.delta < found.interval[1]
        assert {each.role for each in report.tasks[0].comparisons} == {"baseline", "trivial"}
        assert report.tasks[0].task.agreement_with is None

        teacher = found.teacher
        tokens = 2 * teacher.prompt_tokens_per_1000 + 10 * teacher.reply_tokens_per_1000
        assert teacher.cost_per_1000 == pytest.approx(tokens / 1e6)
        assert min(teacher.seconds_per_answer, found.student.seconds_per_answer) > 0
        assert (teacher.device, found.student.device) == (None, "test CPU")
        assert "its teacher (scripted) 75.0" in GateMetrics.of(result.output).sentences()[0]

        row, item = server.requests[0], asked_of_the_test(server)[0]
        assert row | {"messages": row["messages"][:-1]} == item | {
            "messages": item["messages"][:-1]
        }

        server.requests.clear()
        changes["teacher"]["price"] = {"input": 4, "output": 20}
        again, report = gate(bench, changes)
    assert not server.requests
    assert again.output.identity == result.output.identity
    dearer = report.side_by_side["topics"].teacher
    assert dearer.cost_per_1000 == pytest.approx(2 * teacher.cost_per_1000)


def test_a_teacher_that_is_down_holds_up_no_gate_and_can_be_asked_later(bench):
    def down(body):
        return (
            Status(503, headers={"Retry-After": "86400"})
            if prompt_of(body) in QUESTIONS
            else knows_most(body)
        )

    with endpoint(down) as server:
        changes = taught(bench, server)
        result, report = gate(bench, changes)
        assert not report.side_by_side
        assert any("--force teacher_answers" in notice for notice in result.output.notices)
        server.script = knows_most
        _, later = gate(bench, changes, force=["teacher_answers"])
    assert (later.verdict, later.scores) == (report.verdict, report.scores)
    assert later.side_by_side["topics"].teacher.score == 75
    assert later.side_by_side["topics"].teacher.cost_per_1000 is None


def replies(bench, changes):
    bench.build("dataset_shards", changes)
    run = Run(bench.invocation(changes), ["teacher_answers"])
    entry, _ = run.obtain(
        run.graph["teacher_answers"],
        lambda stage, job: run_build(stage.build, job, bench.transcript),
    )
    stored = json.loads((entry.path / "teacher_replies.json").read_text())
    return stored["suites"], entry.manifest.output.notices


def test_an_item_that_the_teacher_is_shown_with_its_answer_is_not_asked(bench):
    one_of_each = list({row["completion"]: row for row in ANSWERED}.values())
    with endpoint(knows_most) as server:
        suites, _ = replies(bench, taught(bench, server, one_of_each, [*TEST, one_of_each[0]]))
    shown = {turn["content"] for body in server.requests for turn in body["messages"][:-1]}
    asked = {item["prompt"] for item in suites["topics"]["items"]}
    assert not shown & asked
    assert len(asked) + suites["topics"]["left_out"] == 21


def test_a_large_test_is_paid_for_in_part_and_the_plan_says_so_first(bench, monkeypatch):
    monkeypatch.setattr(teacher_answers, "MOST_ITEMS", 7)
    with endpoint(lambda body: TRUTH[prompt_of(body)]) as server:
        changes = taught(bench, server)
        (share,) = teacher_answers.estimate(Run(bench.invocation(changes), ["eval_report"]))
        assert (share.spending.requests, server.requests) == (7, [])
        replies(bench, changes)
        assert len(asked_of_the_test(server)) == 7
        (share,) = teacher_answers.estimate(Run(bench.invocation(changes), ["eval_report"]))
    assert (share.spending.requests, share.spending.stored) == (0, 7)


def test_a_cap_that_leaves_no_room_for_the_test_is_kept(bench):
    with endpoint(knows_most) as server:
        bench.build("dataset_shards", taught(bench, server))
        suites, notices = replies(bench, taught(bench, server, max_requests=19))
    assert not suites
    assert not asked_of_the_test(server)
    assert "max_requests" in notices[0]


def test_a_score_on_the_teachers_own_answers_is_called_agreement(bench):
    with endpoint(lambda body: TRUTH[prompt_of(body)]) as server:
        changes = taught(bench, server, answered=[])
        changes |= {"data.test_split": 0.4, "eval.suites": [{"name": "held_out"}]}
        results = bench.build("eval_report", changes)
    assert len(server.requests) == len(PROMPTS)
    folder, metrics = results["eval_report"].path, results["eval_report"].output.metrics
    assert metrics["tasks"]["held_out"]["agreement_with"] == "scripted"
    assert metrics["confidence"]["agreement_with"] == "scripted"
    assert "side_by_side" not in metrics
    for page in (folder / HTML, folder / PAGE, results["baseline_report"].path / PAGE):
        text = page.read_text().replace("\\", "")
        assert "held_out (agreement with scripted)" in text
        assert "accura" not in text.lower()


@pytest.mark.slow
def test_a_judge_marks_the_teacher_too_and_a_release_keeps_the_word_agreement(bench, capsys):
    with endpoint(knows_most) as server, endpoint(ALWAYS_RIGHT) as judge:
        suites = [{"name": "topics", "path": "test.jsonl", "metric": "judge"}, {"name": "held_out"}]
        changes = taught(bench, server, answered=[]) | {
            "data.test_split": 0.3,
            "eval.suites": suites,
            "eval.judge": judge.section | {"model": "fair"},
            "eval.regression.per_task": {"topics": "report_only", "held_out": "report_only"},
            "publish.enabled": False,
        }
        recipe = bench.recipe(changes)
        outcome = run_here(recipe)
        assert "published_listing" in built(outcome)
        asked = len(server.requests), len(judge.requests)
        assert main(["run", str(recipe)]) == 0
        assert (len(server.requests), len(judge.requests)) == asked
    summary = " ".join(capsys.readouterr().out.split())
    for said in ("held_out (agreement with scripted)", "(scripted) 75.0", "by the judge fair"):
        assert said in summary
    report = Report.read(outcome.stages["eval_report"].path / REPORT)
    assert [*report.side_by_side] == [*report.judging.samples] == ["topics"]
    assert {item.reason for item in report.judging.samples["topics"].items} <= {
        "It is True.",
        "It is False.",
    }
    assert report.judging.tested[0].kinds
    assert main(["releases", "tiny"]) == 0
    assert "agreement with scripted" in " ".join(capsys.readouterr().out.split())
    (release,) = xtrain_json(capsys, "releases", "tiny")[1]["releases"]
    assert release["agreement_with"] == {"held_out": "scripted"}


def test_a_teacher_that_wrote_from_documents_answers_the_test_without_them(bench):
    question = {"prompt": "How many basins has Skagen?", "completion": "three"}
    written = pairs(("Who opened Skagen's harbour?", "King Frederik"))
    write_jsonl(bench.data.parent / "test.jsonl", [question])
    write_jsonl(bench.data / "rows.jsonl", ANSWERED)
    (bench.data / "skagen.md").write_text(HARBOUR)
    with endpoint(lambda body: written if "response_format" in body else "two") as server:
        suite = {"name": "facts", "path": "test.jsonl"}
        changes = {"data.generate": "questions", "teacher": server.section, "eval.suites": [suite]}
        suites, _ = replies(bench, changes)
    assert [item["text"] for item in suites["facts"]["items"]] == ["two"]
    assert server.requests[-1]["messages"] == [{"role": "user", "content": question["prompt"]}]
