"""A release whose rows a teacher wrote: its card, listing and receipt, a rerun and a purge."""

import json
import shutil
from types import SimpleNamespace as Fields

import pyarrow.parquet as pq
import pytest
import yaml

from tests.pipeline.erasure.test_erasure import LISTED, SECRET, forget, holders
from tests.product import MORE, ROWS, TRAIN, built, gated_recipe, run_here, xtrain_json
from tests.stages.evaluate.judging.judges import ALWAYS_RIGHT
from tests.teacher import endpoint, prompt_of
from tests.tiny import write_jsonl
from xtrain_dagster.assets import assembly
from xtrain_dagster.releases.receipt import read_receipt
from xtrain_dagster.resources.launcher import InProcessLauncher
from xtrain_dagster.stages.asking.pins import pin_asked
from xtrain_dagster.stages.data.stages import DataInputs
from xtrain_dagster.stages.data.trained_rows import write_trained_rows
from xtrain_dagster.stages.receipt import teachers
from xtrain_dagster.store.store import Store

ANSWERS = {row["prompt"]: row["completion"] for row in ROWS}


def teach(body):
    return ANSWERS.get(prompt_of(body), "fruit")


def unanswered(rows):
    return [{"prompt": row["prompt"]} for row in rows]


@pytest.fixture(autouse=True)
def _no_workers(monkeypatch):
    monkeypatch.setattr(assembly, "launcher_resource", InProcessLauncher)


@pytest.mark.slow
def test_a_release_names_its_teacher_and_is_rerun_and_purged_without_asking(bench, capsys):
    write_jsonl(bench.data / "rows.jsonl", unanswered([{"prompt": SECRET}, *ROWS]))
    forget(bench)
    live = bench.folder / "home" / "releases" / "tiny" / "live"
    with endpoint(teach) as server:
        changes = {
            "teacher": server.section | {"extra_body": {"user": "MARKED"}},
            "data.generate": "answers",
            "data.test_split": 0.3,
            "eval.suites": [{"name": "held", "metric": "exact_match"}],
        }
        recipe = gated_recipe(bench, changes | LISTED)
        code, shown = xtrain_json(capsys, "data", "show", recipe)
        assert (code, "never asks" in shown["error"], server.requests) == (2, True, [])
        built(run_here(recipe))
        asked, receipt = len(server.requests), read_receipt(live)
        trained = pq.read_table(live / "trained_rows.parquet")["teacher"].to_pylist()
        assert set(trained) == {"scripted"}
        assert receipt.written_rows == {"scripted": len(trained)}
        listing = json.loads((live / "listing.json").read_text())
        assert listing["written_rows"] == receipt.written_rows
        assert listing["agreement_with"] == {"held": "scripted"}
        card = (live / "README.md").read_text()
        assert f"{len(trained)} of the {len(trained)} rows that these weights" in card
        results = yaml.safe_load(card.split("---")[1])["model-index"][0]["results"]
        metrics = {each["dataset"]["name"]: each["metrics"][0]["type"] for each in results}
        assert metrics["held"] == "agreement"
        for private in ("MARKED", "127.0.0.1", "Quixberg", ROWS[0]["prompt"]):
            assert private not in card + receipt.model_dump_json()
        assert xtrain_json(capsys, "data", "show", recipe)[1]["rows"][0]["teacher"] == "scripted"

        code, found = xtrain_json(capsys, "verify", "tiny", "--rerun")
        assert (code, set(found["rerun"]["stages"].values())) == (0, {"same"}), found
        assert "The teacher was not asked" in found["rerun"]["conditions"][0]

        forget(bench, xtrain_json(capsys, "data", "why", "Quixberg")[1]["rows"][0]["id"])
        assert xtrain_json(capsys, "gc", "--purge-excluded")[0] == 0
        assert holders("Quixberg") == []
        assert xtrain_json(capsys, "verify", "tiny")[0] == 0
        code, found = xtrain_json(capsys, "verify", "tiny", "--rerun")
        assert (code, "never asks a teacher" in found["error"]) == (2, True)
        assert len(server.requests) == asked


@pytest.mark.slow
def test_rows_that_a_warm_start_inherits_count_under_their_own_teacher(bench, monkeypatch):
    def trained(name, parent):
        changes = {"teacher": server.section | {"model": name}, "data.generate": "answers"}
        stages = bench.build("token_shards", changes)
        store = Store(bench.folder / "home" / "store")
        inputs = DataInputs({n: store.get(n, stages[n].path.name) for n in DataInputs.declared()})
        (folder := bench.folder / name).mkdir()
        write_trained_rows(folder, inputs, parent)
        teacher = pin_asked(invocation := bench.invocation(changes), invocation.recipe.teacher, "t")
        earlier = parent and Fields(trained_rows=parent / "trained_rows.parquet")
        job = Fields(out=folder, inputs=inputs, pins=Fields(teacher=teacher), parent=earlier)
        total, records = teachers.teacher_records(job)
        receipts[folder] = Fields(teachers=records)
        return total, [(each.name, each.rows, each.inherited_rows) for each in records]

    receipts = {}
    monkeypatch.setattr(teachers, "read_receipt", receipts.get)

    with endpoint(teach) as server:
        write_jsonl(bench.data / "rows.jsonl", [*unanswered(TRAIN[:20]), *TRAIN[20:30]])
        assert trained("first", None) == (30, [("first", 20, 0)])
        write_jsonl(bench.data / "rows.jsonl", unanswered(MORE[:15]))
        both = [("second", 15, 0), ("first", 20, 20)]
        assert trained("second", bench.folder / "first") == (45, both)


@pytest.mark.slow
def test_a_local_teacher_is_recorded_by_digest_and_a_release_by_its_number(released):
    def recorded(name):
        invocation = released.invocation({"teacher": name, "data.generate": "answers"}, "student")
        return teachers.asked_record(pin_asked(invocation, invocation.recipe.teacher, "teacher"))

    folder = recorded(str(released.model))
    assert folder.weights.identity == released.invocation().base_model().identity
    assert str(released.model.parent) not in folder.model_dump_json()
    assert recorded("release:tiny").name == "release:tiny@1"


@pytest.mark.slow
def test_a_judged_release_names_its_judge_and_is_rerun_without_it(bench, capsys):
    with endpoint(ALWAYS_RIGHT) as server:
        suites = [{"name": "topics", "path": "test.jsonl", "metric": "judge"}]
        recipe = gated_recipe(bench, {"eval.suites": suites, "eval.judge": server.section})
        built(run_here(recipe))
        asked, home = len(server.requests), bench.folder / "home"
        assert "judged by scripted" in (home / "releases/tiny/live/README.md").read_text()
        for stages in (4, 5):
            code, found = xtrain_json(capsys, "verify", "tiny", "--rerun")
            assert (code, [*found["rerun"]["stages"].values()]) == (0, ["same"] * stages), found
            assert "The judge was not asked" in found["rerun"]["conditions"][0]
            shutil.rmtree(home / "store" / "dataset_shards", ignore_errors=True)
        assert len(server.requests) == asked
