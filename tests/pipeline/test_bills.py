"""What `plan`, `doctor` and the sensor make of a teacher and a judge. None of them asks one."""

import json
import subprocess
import sys

import pytest

from tests.product import built, gated_recipe, run_here, xtrain_json
from tests.stages.evaluate.judging.judges import ALWAYS_RIGHT
from tests.teacher import Said, endpoint, prompt_of
from tests.tiny import topic_rows, write_jsonl
from xtrain_dagster.base.home import Home
from xtrain_dagster.cli.main import main
from xtrain_dagster.pipeline.automation.attempt import Attempts
from xtrain_dagster.pipeline.automation.stamp import settings_stamp, watched
from xtrain_dagster.pipeline.automation.waiting import count
from xtrain_dagster.recipe.load import load_recipe

ROWS = topic_rows(40)
PROMPTS = [{"prompt": row["prompt"]} for row in ROWS]
PRICE = {"input": 1000, "output": 4000}
TO = ("--to", "source_rows")


@pytest.fixture
def server():
    """It refuses the first prompt."""

    def script(body):
        return Said(refusal="no") if prompt_of(body) == ROWS[0]["prompt"] else "fruit"

    with endpoint(script) as server:
        yield server


def taught(bench, teacher, changes=None):
    if not bench.data.exists():
        write_jsonl(bench.data / "rows.jsonl", PROMPTS[:20])
    return bench.recipe({"data.generate": "answers", "teacher": teacher, **(changes or {})})


def bill_of(capsys, *arguments, field="teacher"):
    code, plan = xtrain_json(capsys, "plan", "tiny", *arguments)
    assert code == 0, plan
    return plan["asked"][field]


def test_plan_counts_what_is_still_to_pay_and_the_sensor_what_is_new(bench, server, capsys):
    path = taught(bench, server.section | {"price": PRICE})
    bill = bill_of(capsys, *TO)
    total = bill["total"]
    assert (bill["url"], total["requests"], bill["cap"]) == (server.section["url"], 20, None)
    cost = (total["prompt_tokens"] * 1000 + total["completion_tokens"] * 4000) / 1e6
    assert total["cost"] == pytest.approx(cost)
    home, file = Home.from_environment(), load_recipe(path)
    assert (count(file, home, None).new, server.requests) == (20, [])

    outcome = run_here(path, to="source_rows")
    assert built(outcome) == ["written_rows", "source_rows"]
    asked, since = len(server.requests), outcome.stages["source_rows"].path.name
    assert bill_of(capsys, *TO)["shares"] == []
    assert count(file, home, since).model_dump() == {"new": 0, "withdrawn": 0}

    write_jsonl(bench.data / "rows.jsonl", PROMPTS[:17] + PROMPTS[20:25])
    total = bill_of(capsys, *TO)["total"]
    assert (total["requests"], total["stored"]) == (5, 17)
    assert count(file, home, since).model_dump() == {"new": 5, "withdrawn": 3}
    assert len(server.requests) == asked


def test_a_cap_is_foreseen_and_the_run_that_it_stops_is_not_retried(bench, server, capsys):
    path = taught(bench, server.section | {"max_requests": 19})
    bill = bill_of(capsys, *TO)
    assert bill["cap_is_certain"]
    assert run_here(path, to="source_rows").error == bill["cap"]
    assert not Attempts(Home.from_environment(), "tiny").last(whole=False).is_retryable
    assert not server.requests


def test_a_cap_that_only_leaves_out_the_teachers_test_stops_no_run(bench, server, capsys):
    write_jsonl(bench.data.parent / "test.jsonl", ROWS[30:])
    suites = {"eval.suites": [{"name": "topics", "path": "test.jsonl"}]}
    taught(bench, server.section | {"max_requests": 25}, suites)
    bill = bill_of(capsys)
    assert [share["spending"]["requests"] for share in bill["shares"]] == [20, 10]
    assert bill["cap"] is None
    assert "leave these out" in bill["shares"][1]["note"]


def test_a_new_file_changes_the_datas_stamp_and_not_the_settings(bench):
    suites = {"eval.suites": [{"name": "topics", "path": "test.jsonl"}]}
    write_jsonl(bench.data.parent / "test.jsonl", ROWS[30:])
    changes = {"data.generate": "answers", "teacher": str(bench.model), **suites}
    invocation = bench.invocation(changes)
    settings, seen = settings_stamp(invocation), watched(invocation)
    write_jsonl(bench.data / "more.jsonl", PROMPTS[:3])
    assert settings_stamp(bench.invocation(changes)) == settings
    assert watched(bench.invocation(changes)).data != seen.data


def test_plan_says_where_rows_go_and_needs_no_key_which_doctor_misses(bench, server, capsys):
    secret = "abcdefghij0123456789abcdef"
    url = server.section["url"].replace("/v1", f"/{secret}/v1")
    taught(bench, server.section | {"url": url, "api_key_env": "ABSENT_KEY"})
    assert main(["plan", "tiny"]) == 0
    said = capsys.readouterr().out
    assert f"Rows leave this machine for {url.replace(secret, '<hidden>')}" in said
    assert "20 requests" in said
    assert secret not in said
    code, found = xtrain_json(capsys, "doctor", "tiny")
    assert (code, "ABSENT_KEY is not set" in json.dumps(found)) == (2, True)
    assert not server.requests


def test_plan_loads_no_model_for_a_teacher_that_runs_here(bench):
    taught(bench, str(bench.model))
    script = "from xtrain_dagster.cli.main import main; main(['plan', 'tiny']); import sys"
    said = subprocess.check_output(
        [sys.executable, "-c", f"{script}; print(*sys.modules)"], text=True
    )
    assert "No row leaves this machine for it." in said
    assert not {"torch", "transformers", "openai"} & set(said.splitlines()[-1].split())


def test_a_recipe_from_elsewhere_has_only_the_stages_that_it_uses(released):
    elsewhere = released.folder / "elsewhere"
    (released.folder / "recipes").rename(elsewhere)
    outcome = run_here(elsewhere / "tiny.yaml")
    assert outcome.ok, outcome.error
    assert "written_rows" not in outcome.stages
    assert Attempts(Home.from_environment(), "tiny").last(whole=True).run_id == outcome.run_id


def test_the_sensor_counts_passages_and_sees_a_changed_document(bench):
    def write(name, noun):
        text = f"The {noun} lives by the old river, and it eats nine fish on every warm day."
        (bench.data / name).write_text(text)

    def script(body):
        pair = {"question": "How many fish does it eat on a warm day?", "answer": "nine fish"}
        return json.dumps({"pairs": [pair]})

    bench.data.mkdir(parents=True)
    write("a.md", "otter")
    with endpoint(script) as server:
        path = bench.recipe({"data.generate": "questions", "teacher": server.section})
        since = run_here(path, to="source_rows").stages["source_rows"].path.name
    home, file = Home.from_environment(), load_recipe(path)
    assert count(file, home, since).model_dump() == {"new": 0, "withdrawn": 0}
    write("a.md", "heron")
    write("b.md", "goat")
    assert count(file, home, since).model_dump() == {"new": 2, "withdrawn": 1}


def test_a_new_judge_is_planned_with_its_marks_and_trains_nothing(released, server, capsys):
    suite = {"name": "topics", "path": "test.jsonl", "metric": "judge"}
    judge = server.section | {"max_requests": 5}
    gated_recipe(released, {"eval.suites": [suite], "eval.judge": judge})
    built(run_here("tiny", to="token_shards"))
    _, plan = xtrain_json(capsys, "plan", "tiny")
    actions = [plan["stages"][name]["action"] for name in ("judge_test", "checkpoint")]
    assert actions == ["build", "reuse"]
    bill = plan["asked"]["eval.judge"]
    test, *marks = bill["shares"]
    assert (test["is_most"], {share["is_most"] for share in marks}) == (False, {True})
    assert bill["total"]["requests"] == sum(s["spending"]["requests"] for s in bill["shares"])
    assert bill["cap"].startswith("eval.judge.max_requests is 5")
    assert not server.requests


@pytest.mark.slow
def test_a_judges_missing_key_stops_a_run_before_it_trains(bench, monkeypatch):
    with endpoint(ALWAYS_RIGHT) as server:
        suite = {"name": "topics", "path": "test.jsonl", "metric": "judge"}
        judge = server.section | {"api_key_env": "JUDGE_KEY"}
        path = gated_recipe(bench, {"eval.suites": [suite], "eval.judge": judge})
        monkeypatch.setenv("JUDGE_KEY", "s3cret-key")
        built(run_here(path, to="judge_test"))
        monkeypatch.delenv("JUDGE_KEY")
        outcome = run_here(path)
    assert "JUDGE_KEY is not set" in outcome.error
    assert not list((bench.folder / "home/store").glob("checkpoint/*/manifest.json"))
