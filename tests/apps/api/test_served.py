"""The real server, with real clients, runs and workers."""

import json
import os
import re
import signal
import subprocess
import sys
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from urllib.parse import unquote

import psutil
import pytest
import uvicorn

from tests.apps.api import bodies
from tests.apps.api.bodies import ROWS, classic_dpo, classic_sft, stock, v1_dpo, v1_sft
from tests.apps.api.oracle import answer_loss, load
from tests.apps.api.rig import CLASSIC_SFT, SFT
from tests.apps.api.served import TOKEN, Served
from tests.daemon import runs, workers_under
from tests.waiting import has_ended, wait_for
from xtrain_dagster.apps.api.app import build_app
from xtrain_dagster.base.ports import free_port
from xtrain_dagster.guard.rules import Guard
from xtrain_dagster.guard.variables import API_TOKEN

pytestmark = pytest.mark.api

QUICK = {"validation_dataset": ..., "training_config.n_iters": 4}
LONG = {
    "validation_dataset": ...,
    "training_config.n_epochs": 100,
    "training_config.batch_size": 1,
    "training_config.n_iters": ...,
}


@pytest.fixture
def root(tmp_path, tiny_model):
    return stock(tmp_path.resolve() / "root", tiny_model)


def run_client(served, dialect, **order):
    python = Path(os.environ["LLAMA_STACK_CLIENTS"], dialect, "bin", "python")
    done = subprocess.run(
        [python, "-I", Path(__file__).with_name("client_program.py")],
        input=json.dumps({"dialect": dialect, "url": served.url, **order}),
        env={"TOKEN": TOKEN, "HOME": str(served.root.parent), "NO_PROXY": "127.0.0.1"},
        capture_output=True,
        text=True,
        timeout=1200,
    )
    assert done.returncode == 0, done.stderr + served.log.read_text()
    return json.loads(done.stdout)


@pytest.mark.skipif("LLAMA_STACK_CLIENTS" not in os.environ, reason="make test-api installs them")
def test_both_clients_train_poll_list_cancel_and_fetch_artifacts(tmp_path, root):
    def named(dialect, sft, dpo):
        return {
            "sft": sft | {"job_uuid": f"{dialect}-sft"},
            "dpo": dpo | {"job_uuid": f"{dialect}-dpo"},
            "unwanted": bodies.changed(
                sft, {"job_uuid": f"{dialect}-no", "algorithm_config.rank": 2}
            ),
        }

    datasets = [
        bodies.rows_dataset("d1", [{"messages": bodies.turns(row)} for row in ROWS[:64]]),
        bodies.uri_dataset("pairs", (root / "pairs.jsonl").as_uri()),
    ]
    with Served(tmp_path, root) as served, ThreadPoolExecutor(2) as pool:
        classic = named("classic", classic_sft(root), classic_dpo(root, None))
        futures = {
            "classic": pool.submit(run_client, served, "classic", **classic),
            "v1": pool.submit(
                run_client, served, "v1", datasets=datasets, **named("v1", v1_sft(), v1_dpo(None))
            ),
        }
        wait_for(lambda: "classic-sft" in served.names() or futures["classic"].done())
        events = served.follow("classic-sft")
        told = {dialect: future.result() for dialect, future in futures.items()}
        events.join(60)
        assert not events.is_alive()

    assert [text for _, text in events.lines] == told["classic"]["log"]
    assert any(s == "in_progress" and "token_shards: started" in text for s, text in events.lines)
    assert told["classic"]["dataset"] == (root / "train.jsonl").as_uri()
    assert told["v1"]["dataset"] == datasets[0]["source"]["rows"][:2]
    untuned = answer_loss(*load(root / "tiny"), ROWS[64:])
    for dialect, running in (("classic", "running"), ("v1", "in_progress")):
        mine = told[dialect]
        sft, dpo = mine[f"{dialect}-sft"], mine[f"{dialect}-dpo"]
        assert sft["seen"][-2:] == dpo["seen"][-2:] == [running, "completed"]
        assert sft["status"]["resources_allocated"]["count"] == 1
        assert (mine["after_cancel"], mine["refused"]) == ("cancelled", [True, True])
        own = [name for name in mine["listed"] if name.startswith(dialect)]
        assert own == [f"{dialect}-sft", f"{dialect}-dpo", f"{dialect}-no"]
        adapter, model = (
            unquote(job["artifacts"]["checkpoints"][0]["path"].removeprefix("file://"))
            for job in (sft, dpo)
        )
        assert answer_loss(*load(root / "tiny", adapter), ROWS[64:]) < 0.95 * untuned
        assert dpo["artifacts"]["metrics"]["method"] == "dpo"
        assert answer_loss(*load(model), ROWS[64:]) < 0.95 * untuned
    assert "Traceback" not in served.log.read_text()


def test_a_flood_of_jobs_survives_a_kill_and_ten_of_them_run_to_the_end(tmp_path, root):
    def submit(body, start):
        start.wait()
        began = time.monotonic()
        served.post(CLASSIC_SFT, body)
        return time.monotonic() - began

    def at_once(requests):
        start = threading.Barrier(len(requests))
        with ThreadPoolExecutor(len(requests)) as pool:
            return list(pool.map(submit, requests, [start] * len(requests)))

    different = [
        classic_sft(root, QUICK | {"job_uuid": f"n{n}", "optimizer_config.lr": 0.01 + n / 1000})
        for n in range(50)
    ]
    with Served(tmp_path, root) as served:
        at_once([different[0]] * 20)
        wait_for(lambda: served.status("n0")["run_id"] and runs())
        assert (served.names(), len(runs())) == (["n0"], 1)
        seconds = sorted(at_once(different))
        served.stop(signal.SIGKILL)
        print(f"50 at once: median {seconds[25]:.2f} s, slowest {seconds[-1]:.2f} s")

        served.start()
        names = served.names()
        assert sorted(names) == sorted(body["job_uuid"] for body in different)
        wait_for(lambda: served.status(names[14])["run_id"], 600)
        with ThreadPoolExecutor(40) as pool:
            list(pool.map(served.cancel, names[:9:-1]))
        losses = {
            served.finish(name)["checkpoints"][0]["training_metrics"]["train_loss"]
            for name in names[:10]
        }
        assert len(losses) == 10
        assert {served.finish(name, "cancelled")["status"] for name in names[10:]} == {"cancelled"}
    ended = Counter(run.status.value for run in runs())
    assert ended["SUCCESS"] == 10
    assert ended.keys() <= {"SUCCESS", "CANCELED", "FAILURE"}
    assert "Traceback" not in served.log.read_text()


def test_a_killed_job_goes_on_under_xtrain_up_and_a_cancelled_one_leaves_no_process(tmp_path, root):
    with Served(tmp_path, root) as served:
        served.post(CLASSIC_SFT, classic_sft(root, LONG))
        wait_for(lambda: "/6400 loss" in served.job_log("j1"), 600)
        served.stop(signal.SIGKILL)

    with Served(tmp_path, root, with_ui=True) as served:
        assert served.status("j1")["status"] == "in_progress"
        wait_for(lambda: "Resuming after step" in served.job_log("j1"), 600)
        query = {"query": "{ runsOrError { ... on Runs { results { runId jobName } } } }"}
        shown = served.client.post(f"http://127.0.0.1:{served.port}/graphql", json=query)
        newest = shown.json()["data"]["runsOrError"]["results"][0]
        assert newest == {"runId": served.status("j1")["run_id"], "jobName": "adhoc_pipeline"}

        (worker,) = workers_under(served.process.pid)
        family = [worker, fork_server := worker.parent(), fork_server.parent()]
        assert "XTRAIN_API_TOKEN" not in psutil.Process(worker.pid).environ()
        served.cancel("j1")
        served.finish("j1", "cancelled")
        wait_for(lambda: all(has_ended(each.pid) for each in family))
    assert [run.status.value for run in runs()] == ["CANCELED", "FAILURE"]


def test_schemathesis_finds_no_server_error(api, tmp_path):
    """No host is allowed, so whatever URL it invents is refused before any connection."""
    api.post(SFT, v1_sft())
    api.end("j1")
    api.restart(max_queue=10_000)
    app = build_app(api.settings, Guard(API_TOKEN, TOKEN))
    config = uvicorn.Config(app, port=free_port(), log_level="error")
    thread = threading.Thread(target=(server := uvicorn.Server(config)).run, daemon=True)
    thread.start()
    wait_for(lambda: server.started)
    # Left to itself it never guesses a job's name, so one pass is given that of an ended job.
    (tmp_path / "known.toml").write_text('[parameters]\njob_uuid = "j1"\ndataset_id = "d1"\n')
    program = [sys.executable, "-m", "schemathesis.cli"]
    options = [f"http://127.0.0.1:{config.port}/openapi.json", f"-HAuthorization: Bearer {TOKEN}"]
    options += ["--checks", "not_a_server_error,response_schema_conformance", "--seed", "1"]
    options += ["--max-examples", "25", "--suppress-health-check", "all", "--no-color"]
    try:
        for command in (
            [*program, "--config-file", "known.toml", "run", *options, "--include-method", "GET"],
            [*program, "run", *options],
        ):
            done = subprocess.run(command, capture_output=True, text=True, timeout=1200)
            assert done.returncode == 0, done.stdout + done.stderr
            print(re.search(r"[1-9]\d* generated, \d+ passed", done.stdout)[0])
    finally:
        server.should_exit = True
        thread.join(30)


def test_the_apis_daemon_ticks_nothing_forgets_nothing_and_gives_way_to_xtrain_up(bench, root):
    from filelock import FileLock

    from xtrain_dagster.base.home import Home
    from xtrain_dagster.base.locks import is_held
    from xtrain_dagster.launching.daemon import (
        QUEUE_LOCK,
        CodeServer,
        daemon_is_up,
        live_daemons,
        replacing_queue_daemon,
    )
    from xtrain_dagster.launching.instance import open_instance

    bench.recipe({"automation": {"nightly": True, "on_new_data": True, "settle_seconds": 3600}})
    home = Home.from_environment()

    def remembered():
        return {state.instigator_name: state for state in instance.all_instigator_state()}

    with open_instance(home) as instance, CodeServer(instance, home, "defs") as code:
        code.start()
        with replacing_queue_daemon(instance, home), code.daemon():
            wait_for(lambda: {"tiny_nightly", "tiny_on_new_data"} <= set(remembered()), 120)
        before = remembered()

    with Served(bench.folder, root) as served, open_instance(home) as instance:
        served.post(CLASSIC_SFT, classic_sft(root, QUICK))
        served.finish("j1")
        assert live_daemons(instance)
        assert not daemon_is_up(instance, home)
        assert (remembered(), len(runs())) == (before, 1)
        with replacing_queue_daemon(instance, home):
            assert not is_held(FileLock(home.locks / QUEUE_LOCK))
            assert not live_daemons(instance)
        wait_for(lambda: live_daemons(instance), 120)
