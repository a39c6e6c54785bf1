"""Prompts become rows through an endpoint's faults, and no stored reply is asked for again."""

import os
import signal
import subprocess
import threading
from contextlib import closing

import pytest
from filelock import FileLock

from tests.product import XTRAIN
from tests.teacher import Status, endpoint, faulty, prompt_of
from tests.tiny import write_jsonl
from xtrain_dagster.base.errors import UsageError
from xtrain_dagster.stages.asking.stored_replies import StoredReplies
from xtrain_dagster.stages.data.arrow_files import map_table
from xtrain_dagster.stages.data.shards import rows_in
from xtrain_dagster.stages.data.written import WRITTEN

CONCURRENCY = 8


def add_prompts(bench, first, count):
    prompts = [f"question {n}" for n in range(first, first + count)]
    write_jsonl(bench.data / f"{first}.jsonl", [{"prompt": prompt} for prompt in prompts])
    return prompts


def echo(body):
    return f"on {prompt_of(body)}"


def recipe_of(server):
    return {"teacher": server.section | {"concurrency": CONCURRENCY}, "data.generate": "answers"}


def stored_prompts(bench, changes):
    store = bench.invocation(changes).store
    with closing(StoredReplies(store)) as replies, replies.transaction() as database:
        return {text[3:] for (text,) in database.execute("SELECT text FROM replies")}


def finish_and_add_ten(bench, server, prompts):
    def asked_by_a_run(more=None, **options):
        server.requests.clear()
        results = bench.build("source_rows", recipe_of(server) | (more or {}), **options)
        rows = rows_in(map_table(results["written_rows"].path / WRITTEN))
        pairs = [[turn["content"] for turn in row.messages] for row in rows]
        assert sorted(pairs) == sorted([prompt, f"on {prompt}"] for prompt in prompts)
        return [*map(prompt_of, server.requests)]

    stored = stored_prompts(bench, recipe_of(server))
    assert set(asked_by_a_run()) == set(prompts) - stored
    server.script = echo
    new = add_prompts(bench, len(prompts), 10)
    prompts = prompts + new
    assert sorted(asked_by_a_run()) == sorted(new)
    assert asked_by_a_run() == []
    assert asked_by_a_run({"train.optimizer.lr": 0.5}, name="other", force=["written_rows"]) == []


def test_a_run_that_stopped_halfway_goes_on_where_it_was(bench):
    prompts = add_prompts(bench, 0, 30)
    with endpoint(lambda body: echo(body) if len(server.requests) < 16 else Status(401)) as server:
        with pytest.raises(UsageError, match="answered 401"):
            bench.build("written_rows", recipe_of(server))
        assert 0 < len(stored_prompts(bench, recipe_of(server))) < 16
        server.script = faulty(echo, 0.3)
        finish_and_add_ten(bench, server, prompts)


@pytest.mark.faults
def test_a_thousand_prompts_give_a_thousand_rows_through_faults_and_a_kill(bench):
    prompts, answered = add_prompts(bench, 0, 1000), set()
    halfway, killed = threading.Event(), threading.Event()

    def until_halfway(body):
        if len(answered) >= 500:
            halfway.set()
            killed.wait(60)
        else:
            answered.add(prompt_of(body))
        return echo(body)

    with endpoint(faulty(until_halfway, 0.35)) as server:
        command = [*XTRAIN, "run", bench.recipe(recipe_of(server)), "--to", "source_rows"]
        home = {"XTRAIN_HOME": str(bench.folder / "home")}
        with subprocess.Popen(command, env=os.environ | home, start_new_session=True) as run:
            while not halfway.wait(0.1):
                assert run.poll() is None
            os.killpg(run.pid, signal.SIGKILL)
        # The stage's lock is free once its worker has gone too.
        store = bench.invocation(recipe_of(server)).store
        for path in (store.root / "locks").glob("*.lock"):
            with FileLock(path, timeout=30):
                pass
        killed.set()
        assert len(answered - stored_prompts(bench, recipe_of(server))) <= CONCURRENCY
        finish_and_add_ten(bench, server, prompts)
