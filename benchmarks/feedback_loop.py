"""A served model learns from corrections: python -m benchmarks.feedback_loop CLINC_BANKING WORK

A first release is trained on a few rows of each intent. From then on only `xtrain up` and
`xtrain serve --follow` run. Clients send the other training queries in three rounds and correct
each mistake from the true label, while one more client never stops asking. Then 200 wrong
corrections arrive. The test queries are scored through the server, and get no feedback.
"""

import argparse
import json
import os
import random
import subprocess
import threading
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import httpx2
import yaml

from benchmarks.serving_clients import CLIENTS, XTRAIN
from xtrain_dagster.base.home import Home
from xtrain_dagster.base.ports import free_port
from xtrain_dagster.base.processes import WatchedProcess
from xtrain_dagster.pipeline.automation.attempt import Attempt, Attempts
from xtrain_dagster.pipeline.automation.due import follow_up_at

NAME = "intents"
ROWS_AN_INTENT = 13
"""About 10 are trained on, and the others are the gate's first test."""
ROUNDS, WRONG = 3, 200
LONGEST_WAIT = 1800

Row = dict[str, str]


def recipe(options: argparse.Namespace) -> dict[str, Any]:
    return {
        "meta": {"project": NAME, "run_name": NAME, "seed": options.seed},
        "hardware": {"name": "local"},
        "model": {"name": options.model},
        "data": {
            "source": "local",
            "path": "first.jsonl",
            "labels": "auto",
            "test_split": 0.2,
            "seq_len": 128,
            "packing": False,
            "mix": [{"source": "feedback"}],
        },
        "autotune": {"enabled": False},
        "train": {
            "backend": "trl_local",
            "optimizer": {"lr": 0.001},
            "schedule": {"epochs": options.epochs, "warmup_ratio": 0.1},
            "batch": {"per_device": 8, "grad_accum": 1},
        },
        "eval": {"harness": {"tasks": []}, "suites": [{"name": "held_out"}]},
        "quantize": {"enabled": False},
        "serve": {"capture": True},
        "automation": {"on_new_data": True, "settle_seconds": 5, "min_new_rows": 10},
    }


class Clients:
    def __init__(self, port: int) -> None:
        self.http = httpx2.Client(base_url=f"http://127.0.0.1:{port}", trust_env=False, timeout=600)
        self.statuses: list[int | str] = []

    def release(self) -> int | None:
        try:
            return self.http.get("/health").json().get("release")
        except httpx2.TransportError:
            return None

    def post(self, route: str, body: dict[str, Any]) -> Any:
        try:
            reply = self.http.post(route, json=body)
        except httpx2.TransportError as error:
            self.statuses.append(type(error).__name__)
            raise
        self.statuses.append(reply.status_code)
        return reply.raise_for_status().json()

    def ask(self, row: Row) -> tuple[str, str]:
        """The completion's id, and its label."""
        messages = [{"role": "user", "content": row["input_text"]}]
        reply = self.post("/v1/chat/completions", {"model": NAME, "messages": messages})
        return reply["id"], reply["choices"][0]["message"]["content"]

    def ask_all(self, rows: list[Row]) -> list[tuple[str, str, str]]:
        """With each row's true label."""
        with ThreadPoolExecutor(CLIENTS) as pool:
            answers = zip(pool.map(self.ask, rows), rows, strict=True)
            return [(*answer, row["output_text"]) for answer, row in answers]

    def correct(self, corrections: dict[str, str]) -> None:
        for completion, label in corrections.items():
            self.post("/v1/feedback", {"id": completion, "correction": label})

    def score(self, rows: list[Row]) -> float:
        return 100 * sum(given == true for _, given, true in self.ask_all(rows)) / len(rows)

    @contextmanager
    def asking_throughout(self, row: Row) -> Iterator[None]:
        done = threading.Event()

        def keep_asking() -> None:
            while not done.wait(2):
                self.ask(row)

        with ThreadPoolExecutor(1) as pool:
            asking = pool.submit(keep_asking)
            try:
                yield
            finally:
                done.set()
            asking.result()


def wait_for(what: str, is_so: Callable[[], object]) -> None:
    deadline = time.monotonic() + LONGEST_WAIT
    while not is_so():
        if time.monotonic() > deadline:
            raise SystemExit(f"Gave up waiting for {what}.")
        time.sleep(1)


def run_after(moment: datetime, attempts: Attempts) -> Attempt:
    """The one that has seen all the feedback, or the one before it if too few rows were left."""

    def has_ended() -> bool:
        last = attempts.last(whole=True)
        if not last or not last.ended_at or last.ended_at < moment:
            return False
        is_quiet = (datetime.now(UTC) - last.ended_at).total_seconds() > 30
        return (last.started_at > moment or is_quiet) and not follow_up_at(last, last.automation)

    wait_for("a run", has_ended)
    last = attempts.last(whole=True)
    assert last is not None
    return last


@contextmanager
def running(work: Path, *arguments: str) -> Iterator[None]:
    with (
        (work / f"{arguments[0]}.log").open("wb") as log,
        WatchedProcess([*XTRAIN, *arguments], os.environ, stdout=log, stderr=log, grace_seconds=60),
    ):
        yield


def first_release(work: Path, rows: list[Row], options: argparse.Namespace) -> list[Row]:
    """Returns the rows that it did not get."""
    by_label = defaultdict[str, list[Row]](list)
    for row in rows:
        by_label[row["output_text"]].append(row)
    first = [row for own in by_label.values() for row in own[:ROWS_AN_INTENT]]
    (work / "recipes").mkdir(parents=True)
    (work / "recipes/first.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in first))
    (work / f"recipes/{NAME}.yaml").write_text(yaml.safe_dump(recipe(options)))
    done = subprocess.run([*XTRAIN, "run", NAME, "--json"], stdout=subprocess.PIPE, check=True)
    metrics = json.loads(done.stdout)["stages"]["dataset_shards"]["metrics"]
    print(f"Release 1 is trained on {metrics['train_rows']} rows of {len(by_label)} intents.")
    return [row for row in rows if row not in first]


def main(options: argparse.Namespace) -> None:
    data, work, rng = options.data.resolve(), options.work.resolve(), random.Random(options.seed)
    rows, test = (
        [json.loads(line) for line in (data / name).read_text("utf-8").splitlines()]
        for name in ("train.jsonl", "test.jsonl")
    )
    rng.shuffle(rows)
    os.environ.update(XTRAIN_HOME=str(work / "home"), XTRAIN_RECIPES=str(work / "recipes"))
    os.environ.pop("XTRAIN_SEND", None)
    work.mkdir(parents=True)
    os.chdir(work)
    rows = first_release(work, rows, options)
    flood, rows = rows[:WRONG], rows[WRONG:]
    attempts, clients = Attempts(Home(work / "home"), NAME), Clients(port := free_port())
    with (
        running(work, "up", "--port", str(free_port())),
        running(work, "serve", NAME, "--follow", "--port", str(port)),
    ):
        wait_for("the server", clients.release)
        print(f"Release 1 scores {clients.score(test):.1f} on {len(test)} queries.", flush=True)

        def hand_in(corrections: dict[str, str]) -> Attempt:
            clients.correct(corrections)
            last = run_after(datetime.now(UTC), attempts)
            wait_for("the new release", lambda: clients.release() == last.live)
            print(f"{len(corrections)} corrections: {last.ending}. {last.error or ''}", flush=True)
            return last

        with clients.asking_throughout(rows[0]):
            for number in range(ROUNDS):
                answers = clients.ask_all(rows[number::ROUNDS])
                last = hand_in({name: true for name, given, true in answers if given != true})
                print(f"Release {last.live} scores {clients.score(test):.1f}.", flush=True)
            labels = {row["output_text"] for row in test}
            wrong = {
                name: rng.choice(sorted(labels - {given, true}))
                for name, given, true in clients.ask_all(flood)
            }
            print(f"After wrong corrections, release {hand_in(wrong).live} is live.")
    print(f"Requests, by status: {dict(Counter(clients.statuses))}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("work", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--epochs", type=int, default=3, help="3 is what xtrain init would choose")
    main(parser.parse_args())
