"""Saves a tiny home as this version writes it: python -m tests.compatibility.keep_home NAME

Run it for a version that changes a stored format. The archives of earlier ones stay as they are.
"""

import os
import shutil
import sys
import tarfile
from datetime import UTC, datetime
from pathlib import Path

from tests.apps.api.bodies import classic_sft
from tests.apps.api.rig import CLASSIC_SFT, Api, Works
from tests.bench import Bench
from tests.pipeline.erasure.test_erasure import entry_for
from tests.product import MORE, TEST, TRAIN, built, gated_recipe, run_here
from tests.stages.data.rig import assistant, user
from tests.stages.evaluate.judging.judges import ALWAYS_RIGHT
from tests.stages.receipt.test_teachers import teach, unanswered
from tests.teacher import endpoint
from tests.tiny import build_model, write_jsonl
from xtrain_dagster.base.home import Home
from xtrain_dagster.cli.main import main as xtrain
from xtrain_dagster.launching.instance import open_instance
from xtrain_dagster.traffic.captures import Capture, Captures
from xtrain_dagster.traffic.feedback import Feedback, FeedbackLog

HOMES = Path(__file__).with_name("homes")
PLACE = Path("/tmp/xtrain-example")
"""Stored records hold absolute paths, so this one says nothing of the machine."""
SMALL = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "head_dim": 8}
LEFT_OUT = ("home/dagster", "home/locks", "home/logs", "home/store/cache", "home/keys/signing.key")


def main(name):
    kept = HOMES / f"{name}.tar.xz"
    if kept.exists() or PLACE.exists():
        sys.exit(f"{kept if kept.exists() else PLACE} exists.")
    PLACE.mkdir()
    os.chdir(PLACE)
    os.environ.update(XTRAIN_HOME=str(PLACE / "home"), XTRAIN_RECIPES=str(PLACE / "recipes"))
    os.environ.pop("XTRAIN_SEND", None)
    bench = Bench(PLACE, build_model(PLACE / "root" / "small", **SMALL))
    changes = {"train.method.kind": "full", "eval.regression.release_threshold_pct": -100}
    changes |= {"data.labels": "auto"}
    built(run_here(gated_recipe(bench, changes)))
    (PLACE / "recipes/forget.txt").write_text(f"{entry_for(TEST[0])}\n{entry_for(TRAIN[0])}\n")
    gated_recipe(bench, changes | {"data.exclude": "forget.txt"})
    assert xtrain(["gc", "--purge-excluded"]) == 0
    write_jsonl(bench.data / "more.jsonl", MORE)
    built(run_here("tiny"))
    _release_taught(bench)
    _release_from_feedback(bench)
    api = Api(PLACE)
    api.post(CLASSIC_SFT, classic_sft(api.root) | {"model": "small"})
    with open_instance(api.home) as instance:
        Works(api, instance).finish()
    with tarfile.open(kept, "w:xz") as archive:
        for folder in ("home", "recipes", "root/small"):
            archive.add(folder, filter=_anonymous)
    shutil.rmtree(PLACE)


def _release_taught(bench):
    """A teacher answers half of its rows, and a judge marks its test."""
    write_jsonl(PLACE / "recipes/taught/rows.jsonl", [*TRAIN[:20], *unanswered(TRAIN[20:40])])
    write_jsonl(PLACE / "recipes/taught/test.jsonl", TEST[:6])
    with endpoint(teach) as teacher, endpoint(ALWAYS_RIGHT) as judge:
        changes = {
            "data.path": "taught/rows.jsonl",
            "data.generate": "answers",
            "teacher": teacher.section | {"model": "scripted-teacher"},
            "train.method.kind": "full",
            "eval.judge": judge.section | {"model": "scripted-judge"},
            "eval.suites": [{"name": "topics", "path": "taught/test.jsonl", "metric": "judge"}],
            "eval.regression.release_threshold_pct": -100,
        }
        assert "published_listing" in built(run_here(gated_recipe(bench, changes, "taught")))


def _release_from_feedback(bench):
    """It redacts, has a capture and a correction, and has set a broken file aside."""
    folder, home = PLACE / "recipes/served", Home.from_environment()
    rows = [TRAIN[1] | {"prompt": f"jo@example.com {TRAIN[1]['prompt']}"}, *TRAIN[2:60]]
    write_jsonl(folder / "rows.jsonl", rows)
    (folder / "broken.csv").write_text('prompt,completion\n"never closed,tool\n')
    said = {"id": "chatcmpl-1", "at": datetime.now(UTC), "release": 1}
    said |= {"messages": (user("[EMAIL] has a saw"),), "answer": assistant("fruit")}
    Captures(home, "served").add([Capture(**said, route="/v1/chat/completions", seconds=0.1)])
    entry = Feedback(**said, origin="server", correction=assistant("tool"))
    FeedbackLog(home, "served").add([entry])
    changes = {
        "data.path": "served",
        "data.labels": "auto",
        "data.mix": [{"source": "feedback"}],
        "data.redact": True,
        "data.quarantine": True,
        "serve.capture": True,
        "serve.capture_days": 36_500,
        "train.method.kind": "full",
    }
    assert "published_listing" in built(run_here(gated_recipe(bench, changes, "served")))


def _anonymous(member):
    is_kept = not member.name.startswith(LEFT_OUT) and not member.name.endswith(".lock")
    return member.replace(uid=0, gid=0, uname="", gname="", deep=False) if is_kept else None


if __name__ == "__main__":
    main(*sys.argv[1:])
