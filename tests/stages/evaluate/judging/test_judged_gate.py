from contextlib import contextmanager, nullcontext
from types import SimpleNamespace

import pytest

from tests.product import GATED, MORE, TEST, TRAIN, built, gated_recipe, mislabelled, run_here
from tests.stages.evaluate.judging.judges import ALWAYS_RIGHT, ALWAYS_YES, by_topic, judging, shown
from tests.teacher import Said, endpoint, prompt_of
from tests.tiny import write_jsonl
from xtrain_dagster.base.errors import GateRefusedError, StageError, UsageError
from xtrain_dagster.base.home import Home
from xtrain_dagster.pipeline.run import Run
from xtrain_dagster.releases.registry import Registry
from xtrain_dagster.stages.asking import in_process, local
from xtrain_dagster.stages.asking.request import Reply
from xtrain_dagster.stages.data.eval_sets.items import read_items
from xtrain_dagster.stages.data.shards import read_split
from xtrain_dagster.stages.evaluate import judge_estimates, opening
from xtrain_dagster.stages.evaluate.scores import SCORES, ModelScores

SUITE = {"name": "topics", "path": "test.jsonl", "metric": "judge"}


def judged(server, suite=None, **judge):
    return {"eval.suites": [SUITE | (suite or {})], "eval.judge": server.section | judge}


@pytest.fixture
def small(bench):
    write_jsonl(bench.data / "rows.jsonl", TRAIN[:20])
    write_jsonl(bench.data.parent / "test.jsonl", TEST[:4])
    return bench


def live_number(bench):
    return Registry.of(Home(bench.folder / "home"), "tiny").live_number()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"eval.suites": [SUITE]}, "needs eval.judge"),
        ({"eval.judge": "some/model"}, "nothing to mark"),
        ({"eval.suites": [SUITE | {"metric": "contains", "rubric": "Kind."}]}, "only a judge"),
    ],
)
def test_half_of_a_judge_is_refused(bench, changes, message):
    with pytest.raises(UsageError, match=message):
        bench.invocation(changes)


def test_a_judge_that_always_says_yes_is_refused_before_training(small):
    with endpoint(ALWAYS_YES) as server:
        with pytest.raises(GateRefusedError, match="accepted 12 of 12 empty answers") as refusal:
            small.build("checkpoint", judged(server))
        assert "It is True." in str(refusal.value)
        assert not (small.folder / "home/store/checkpoint").exists()
        asked = len(server.requests)
        reported = judged(server) | {"eval.regression.per_task": {"topics": "report_only"}}
        (notice,) = small.build("judge_test", reported)["judge_test"].output.notices
        assert "failed its test" in notice
        assert len(server.requests) == asked


def test_the_plan_counts_the_requests_of_the_test(small):
    with endpoint(ALWAYS_RIGHT) as server:
        (share,) = judge_estimates.of_test(Run(small.invocation(judged(server)), ["judge_test"]))
        assert not server.requests
        small.build("judge_test", judged(server))
        assert share.spending.requests == len(server.requests) > 50


def test_prompts_alone_are_items_and_the_datas_answers_test_the_judge(small):
    chat = {"messages": [{"role": "user", "content": TRAIN[1]["prompt"]}]}
    prompts = [{"prompt": TRAIN[0]["prompt"]}, chat, TRAIN[2] | {"completion": ""}]
    write_jsonl(small.data.parent / "test.jsonl", prompts)
    with endpoint(ALWAYS_RIGHT) as server:
        results = small.build("judge_test", judged(server))
    assert not any(shown(body).references for body in server.requests)
    assert results["judge_test"].output.metrics["suites"]["topics"]["passed"]
    (folder,) = (small.folder / "home/store/eval_items").iterdir()
    asked = {item.prompt for item in read_items(folder)["topics"]}
    assert asked == {row["prompt"] for row in TRAIN[:3]}
    rows = read_split(results["dataset_shards"].path, "train")
    assert not asked & {row.messages[0]["content"] for row in rows}


@pytest.mark.parametrize("reply", ["Looks fine.", '{"acceptable": "yes"}', Said("{", "length")])
def test_what_is_no_verdict_stops_the_run_and_is_asked_for_again(small, reply):
    def script(body):
        case = shown(body)
        return (
            reply if case.question == TEST[0]["prompt"] and not case.answer else ALWAYS_RIGHT(body)
        )

    with endpoint(script) as server:
        with pytest.raises(StageError, match=f"no verdict .* item .*{TEST[0]['prompt']}"):
            small.build("judge_test", judged(server))
        assert sum(script(body) is reply for body in server.requests) > 1
        server.script = ALWAYS_RIGHT
        assert small.build("judge_test", judged(server))["judge_test"].status == "built"


def test_peoples_verdicts_are_measured_against(small):
    rows = [
        {"question": row["prompt"], "answer": answer, "acceptable": answer == row["completion"]}
        for row in TRAIN[:10]
        for answer in (row["completion"], "nothing")
    ]
    path = small.data.parent / "verdicts.jsonl"
    with endpoint(ALWAYS_RIGHT) as server:
        write_jsonl(path, rows)
        result = small.build("judge_test", judged(server, verdicts=path.name))["judge_test"]
        assert result.output.metrics["suites"]["topics"]["people"]["kappa"] == 1
        write_jsonl(path, [row | {"acceptable": n < 10} for n, row in enumerate(rows)])
        with pytest.raises(GateRefusedError, match=r"no better than chance.* 50\.0% of 20"):
            small.build("judge_test", judged(server, verdicts=path.name))


@pytest.mark.slow
def test_a_right_judge_passes_a_good_model_and_refuses_a_worse_one(bench):
    with endpoint(ALWAYS_RIGHT) as server:
        recipe = gated_recipe(bench, judged(server))
        assert "judge_test" in built(run_here(recipe))
        asked = [prompt_of(body) for body in server.requests]
        assert len(asked) == len(set(asked))
        assert built(run_here(recipe)) == []
        write_jsonl(bench.data / "rows.jsonl", mislabelled(TRAIN))
        outcome = run_here(recipe, accept_data=True)
    assert outcome.exit_code == 3
    assert "for the live release (release 1)" in outcome.error
    assert live_number(bench) == 1


@pytest.mark.slow
def test_another_judge_or_rubric_marks_every_side_again_or_keeps_the_live_release(
    bench, monkeypatch
):
    def scores(outcome):
        return ModelScores.read(outcome.stages["eval_report"].path / SCORES).tasks

    with endpoint(ALWAYS_RIGHT) as first:
        outcome = run_here(gated_recipe(bench, judged(first, {"rubric": "Old."})))
    assert set(scores(outcome)["topics"].reasons) <= {"It is True.", "It is False."}
    assert len(scores(outcome)["topics"].reasons) == len(TEST)
    asked = len(first.requests)
    monkeypatch.setattr(in_process, "load_engine", None)

    def lax_on_old(body):
        return (ALWAYS_YES if "Old." in prompt_of(body) else judging(by_topic))(body)

    with endpoint(lax_on_old) as second:
        outcome = run_here(gated_recipe(bench, judged(second, {"rubric": "New."})))
        assert outcome.exit_code == 3
        assert "fails its test on it" in outcome.error
        assert outcome.stages["checkpoint"].status == "reused"
        assert outcome.stages["baseline_report"].status == "built"
        second.script = ALWAYS_RIGHT
        outcome = run_here(gated_recipe(bench, judged(second, {"rubric": "New."}, model="third")))
        assert set(scores(outcome)) >= {"topics", "topics of release 1"}
        assert outcome.ok, outcome.error
    assert len(first.requests) == asked


@pytest.mark.slow
def test_dropping_the_judge_needs_an_operator(bench):
    with endpoint(ALWAYS_RIGHT) as server:
        built(run_here(gated_recipe(bench, judged(server))))
        asked, plain = len(server.requests), gated_recipe(bench)
        outcome = run_here(plain)
        assert outcome.exit_code == 3
        assert "the recipe has no eval.judge" in outcome.error
        assert "--accept-test" in outcome.error
        assert run_here(plain, accept_test="The judge is gone.").ok
    assert len(server.requests) == asked


@pytest.mark.slow
def test_a_judge_that_runs_here_is_loaded_once_and_never_beside_a_model(released, monkeypatch):
    events = []

    def noting(name, opener):
        @contextmanager
        def noted(*arguments):
            events.append(name)
            with opener(*arguments) as opened:
                yield opened
            events.append("closed")

        return noted

    def answer(requests, done):
        for n, request in enumerate(requests):
            done(n, Reply(ALWAYS_RIGHT({"messages": request.messages})))

    scripted = noting("judge", lambda *_: nullcontext(SimpleNamespace(answer=answer)))
    monkeypatch.setattr(local, "open_local", scripted)
    write_jsonl(released.data.parent / "more.jsonl", MORE)
    suites = [SUITE, SUITE | {"name": "more", "path": "more.jsonl", "rubric": "One word."}]
    changes = GATED | {"eval.suites": suites, "eval.judge": str(released.model)}
    released.build("baseline_report", changes)
    changes["train.schedule.epochs"] = 2
    released.build("checkpoint", changes)
    monkeypatch.setattr(opening, "open_engine", noting("model", opening.open_engine))
    events.clear()
    released.build("eval_report", changes)
    assert events == ["model", "closed", "model", "closed", "judge", "closed"]
