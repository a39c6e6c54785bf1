"""`predict` with a tiny release."""

import csv
import json
import os
import shutil
import subprocess
from dataclasses import replace

import psutil
import pytest

import xtrain_dagster
from tests.bench import Transcript
from tests.product import TEST, XTRAIN, built, gated_recipe, run_here, xtrain_json
from tests.tiny import TOPICS, topic_rows, write_jsonl
from tests.waiting import has_ended, wait_for
from xtrain_dagster.base.errors import TransientError, UsageError
from xtrain_dagster.base.home import Home
from xtrain_dagster.inference.answering import Answering
from xtrain_dagster.inference.schemas.held import held_schema
from xtrain_dagster.inference.torch_engine import TorchEngine
from xtrain_dagster.pipeline.predict import run
from xtrain_dagster.pipeline.predict.journal import journal_of
from xtrain_dagster.releases.registry import Registry


class Stop(Transcript):
    """Interrupts as soon as a chunk is in the journal."""

    def __init__(self, output):
        self.journal = output.with_name(f".{output.name}.journal")

    def progress(self, done, total, note=""):
        if self.journal.read_bytes().count(b"\n") > 1:
            assert Registry.of(Home.from_environment(), "tiny").held() == {1}
            raise KeyboardInterrupt


def lines_of(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def questions(rows):
    return [{"prompt": row["prompt"]} for row in rows]


@pytest.fixture
def with_labels(monkeypatch):
    hold_to(Answering(labels=tuple(TOPICS)), monkeypatch)


def hold_to(answering, monkeypatch):
    """The release's weights are asked in another way, which spares training others."""
    opened = run.open_release

    def open_release(folder):
        release = opened(folder)
        return replace(release, bundle=release.bundle.model_copy(update={"answering": answering}))

    monkeypatch.setattr(run, "open_release", open_release)


def test_the_command_gives_the_gates_score_whatever_the_recipe_says_now(released, capsys):
    released.recipe({"data.system_prompt": "old big wet", "data.columns": {"input": "completion"}})
    source = write_jsonl(released.folder / "in.jsonl", TEST)
    code, said = xtrain_json(capsys, "predict", "tiny", source.name, "--output", "out.csv")
    assert (code, said["rows"], said["failed"], said["release"]) == (0, 60, 0, 1)
    rows = list(csv.DictReader((released.folder / "out.csv").read_text().splitlines()))
    assert [row["prompt"] for row in rows] == [row["prompt"] for row in TEST]
    assert {(row["confidence"], row["release"], row["error"]) for row in rows} == {("", "1", "")}
    right = sum(row["prediction"] == row["completion"] for row in rows)
    assert 100 * right / 60 == pytest.approx(xtrain_dagster.live_release("tiny").scores["topics"])
    assert not list(released.folder.glob(".out*"))


def test_rows_that_fail_are_marked_in_their_places(released, with_labels):
    good = {"prompt": "red old big plum", "error": "mine", "input_error": "mine too"}
    rows = [good, {"prompt": " "}, {"prompt": "red " * 9000}, {"other": 1}, good]
    source, out = write_jsonl(released.folder / "in.jsonl", rows), released.folder / "out.jsonl"
    source.write_text(source.read_text() + "{oops\n")
    predicted = xtrain_dagster.predict("tiny", source, out)
    first, blank, long, other, last, broken = lines_of(out)
    assert (predicted.rows, predicted.failed) == (6, 4)
    assert first == last
    assert first["prediction"] in TOPICS
    assert 0 < first["confidence"] <= 1
    assert (first["error"], first["input_input_error"]) == (None, "mine")
    causes = ("is empty", "too long", "no column", "not valid JSON")
    for row, cause in zip((blank, long, other, broken), causes, strict=True):
        assert cause in row["error"]
        assert (row["prediction"], row["confidence"], row["release"]) == (None, None, 1)


def test_it_asks_with_the_served_system_prompt_and_no_stray_column(released, monkeypatch):
    hold_to(Answering(system_prompt="big", labels=tuple(TOPICS)), monkeypatch)
    (released.folder / "in.csv").write_text("input_text,System\nred plum,old wet\n")
    (released.folder / "plain.csv").write_text("prompt\nred plum\n")
    stray, plain = (
        xtrain_dagster.predict("tiny", f"{n}.csv", f"{n}.jsonl") for n in ("in", "plain")
    )
    assert lines_of(stray.output)[0]["confidence"] == lines_of(plain.output)[0]["confidence"] > 0
    assert "not shown System" in stray.notices[0]


def test_a_schema_holds(released, monkeypatch):
    fields = {"topic": {"enum": [*TOPICS]}}
    schema = held_schema({"type": "object", "properties": fields, "required": ["topic"]})
    hold_to(Answering(answer_schema=schema), monkeypatch)
    source = write_jsonl(released.folder / "in.jsonl", questions(TEST[:1]))
    (row,) = lines_of(xtrain_dagster.predict("tiny", source, "out.jsonl").output)
    assert json.loads(row["prediction"])["topic"] in TOPICS
    assert (row["confidence"], row["error"]) == (None, None)


def test_an_answer_that_is_cut_off_is_marked(released, monkeypatch):
    generate = TorchEngine.generate

    def one_token(engine, prompts, decoding, advance):  # The tiny model says no more by itself.
        return generate(engine, prompts, replace(decoding, max_new_tokens=1), advance)

    monkeypatch.setattr(TorchEngine, "generate", one_token)
    source = write_jsonl(released.folder / "in.jsonl", questions(TEST[:1]))
    predicted = xtrain_dagster.predict("tiny", source, "out.jsonl", max_new_tokens=2)
    assert predicted.first_error == "row 1: its answer was cut off after 2 tokens"
    assert lines_of(predicted.output)[0]["prediction"] == TEST[0]["completion"]


@pytest.mark.parametrize(
    ("file", "output", "options", "cause"),
    [
        ("in.csv", "old.csv", {}, "Its columns: id, body. Name the one .* --input COLUMN"),
        ("in.csv", "old.csv", {"input_column": "bodi"}, "no column bodi"),
        ("in.csv", "old.csv", {"release": 7}, "no release 7"),
        ("none.csv", "old.csv", {}, "does not exist"),
        ("in.csv", "out.xls", {}, "names no format"),
        ("in.csv", "none/out.csv", {}, "there is no folder"),
        ("in.csv", "in.csv", {}, "is the input"),
        ("in.csv", "link.csv", {}, "is the input"),
        ("i*.csv", "it.csv", {}, "would be read"),
        ("recipes/data", "recipes/data/out.csv", {}, "would be read"),
    ],
)
def test_what_cannot_work_is_refused_before_a_device_is_taken(
    released, monkeypatch, file, output, options, cause
):
    monkeypatch.delattr("xtrain_dagster.runtime.prediction.serving_on")
    (released.folder / "in.csv").write_text("id,body\n1,red plum\n")
    (released.folder / "old.csv").write_text("mine")
    os.link("in.csv", "link.csv")
    before = sorted(os.listdir())
    with pytest.raises(UsageError, match=cause):
        xtrain_dagster.predict("tiny", file, output, **options)
    assert ((released.folder / "old.csv").read_text(), sorted(os.listdir())) == ("mine", before)


def test_a_second_prediction_of_one_output_is_turned_away(released):
    with journal_of(released.folder / "out.csv"), pytest.raises(TransientError, match="Another"):
        xtrain_dagster.predict("tiny", "recipes/test.jsonl", "out.csv")


@pytest.fixture
def interrupted(released, with_labels, monkeypatch):
    """in.jsonl has 10 rows, of which 4 are answered for out.xlsx. The journal's end is torn."""
    monkeypatch.setattr(run, "CHUNK_ROWS", 4)
    write_jsonl(released.folder / "in.jsonl", questions(TEST[:10]))
    (out := released.folder / "out.xlsx").write_text("mine")
    with pytest.raises(KeyboardInterrupt):
        xtrain_dagster.predict("tiny", "in.jsonl", out, reporter=(stop := Stop(out)))
    whole = stop.journal.read_bytes()
    stop.journal.write_bytes(whole + whole.splitlines()[1][:-9])
    assert out.read_text() == "mine"
    return out


def test_it_resumes_to_the_same_bytes_on_its_own_release(interrupted, monkeypatch):
    whole = xtrain_dagster.predict("tiny", "in.jsonl", "whole.xlsx")
    usable, first = Registry.usable, Registry.of(Home.from_environment(), "tiny").usable()
    second = first.model_copy(update={"number": 2})
    monkeypatch.setattr(Registry, "usable", lambda it, n=None: usable(it, n) if n else second)
    resumed = xtrain_dagster.predict("tiny", "in.jsonl", interrupted)
    assert (whole.resumed, resumed.resumed, resumed.release) == (0, 4, 1)
    assert "Release 2 is live now" in resumed.notices[0]
    assert interrupted.read_bytes() == whole.output.read_bytes()


@pytest.mark.parametrize(("rows", "column"), [(TEST[1:11], None), (TEST[:10], "prompt")])
def test_other_rows_or_options_begin_anew(interrupted, rows, column):
    source = write_jsonl(interrupted.with_name("in.jsonl"), questions(rows))
    assert xtrain_dagster.predict("tiny", source, interrupted, input_column=column).resumed == 0


def test_a_release_answers_a_folder_though_its_recipe_is_gone(released):
    write_jsonl(released.folder / "new" / "10.jsonl", [{"prompt": "red plum", "late": 1}])
    (released.folder / "new" / "9.csv").write_text("id,prompt\n007,old saw\n")
    shutil.rmtree(released.folder / "recipes")
    lines = xtrain_dagster.predict("tiny", "new", "out.tsv").output.read_text().splitlines()
    assert [line.split("\t")[:3] for line in lines] == [
        ["id", "prompt", "late"],
        ["007", "old saw", ""],
        ["", "red plum", "1"],
    ]


def test_a_table_without_rows_keeps_its_header(released):
    (released.folder / "in.csv").write_text("id,prompt\n")
    output = xtrain_dagster.predict("tiny", "in.csv", "out.csv").output
    assert output.read_text() == "id,prompt,prediction,confidence,release,error\n"


@pytest.mark.slow
def test_the_transform_must_be_the_releases_or_give_the_same_rows(bench):
    def transform(body):
        (bench.folder / "recipes" / "tidy.py").write_text(f"def tidy(row):\n    return {body}\n")

    recipe = gated_recipe(bench, {"data.transform": "tidy:tidy"})
    transform(lowering := "{name: row[name].lower() for name in ('prompt', 'completion')}")
    built(run_here(recipe))
    write_jsonl(bench.folder / "in.jsonl", [{"prompt": row["prompt"].upper()} for row in TEST[:9]])
    first = lines_of(xtrain_dagster.predict("tiny", "in.jsonl", "out.jsonl").output)
    assert [row["prediction"] for row in first] == [row["completion"] for row in TEST[:9]]
    transform(f"{lowering}  # a comment")
    with pytest.raises(UsageError, match="has changed since the release"):
        xtrain_dagster.predict("tiny", "in.jsonl", "out.jsonl")
    built(run_here(recipe, to="source_rows"))
    assert lines_of(xtrain_dagster.predict("tiny", "in.jsonl", "out.jsonl").output) == first


@pytest.mark.llama
@pytest.mark.slow
def test_a_gguf_release_that_is_killed_ends_with_the_same_file(released_gguf):
    folder = released_gguf.folder
    write_jsonl(folder / "in.jsonl", questions(topic_rows(1024)))
    command = [*XTRAIN, "predict", "tiny", "in.jsonl", "--output", "out.csv.gz"]
    journal = folder / ".out.csv.gz.journal"
    with subprocess.Popen(command) as process:
        wait_for(lambda: journal.exists() and journal.read_bytes().count(b"\n") > 1)
        servers = psutil.Process(process.pid).children(recursive=True)
        process.kill()
    wait_for(lambda: all(has_ended(each.pid) for each in servers), 20)
    assert not (folder / "out.csv.gz").exists()
    resumed = xtrain_dagster.predict("tiny", "in.jsonl", "out.csv.gz")
    whole = xtrain_dagster.predict("tiny", "in.jsonl", "whole.csv.gz")
    assert (resumed.resumed > 0, resumed.failed) == (True, 0)
    assert resumed.output.read_bytes() == whole.output.read_bytes()
