"""A written row can be traced, stays out once it is excluded, and can be erased."""

import json
import re
import shutil

import pyarrow.parquet as pq
import pytest

from tests.pipeline.erasure.test_erasure import LISTED, SECRET, forget, holders
from tests.product import xtrain_json
from tests.stages.data.rig import prose
from tests.teacher import Said, endpoint, prompt_of
from tests.tiny import write_jsonl
from xtrain_dagster.base.home import Home
from xtrain_dagster.pipeline.erasure.purge import purge_excluded
from xtrain_dagster.pipeline.erasure.replies import ReplyEraser
from xtrain_dagster.pipeline.erasure.texts import Eraser
from xtrain_dagster.stages.data.excluded_hashes import Excluded, Exclusions
from xtrain_dagster.stages.data.ingest import read_now
from xtrain_dagster.stages.data.quotes import openings_of
from xtrain_dagster.stages.data.row import Row
from xtrain_dagster.stages.data.shards import read_marks

OPENING = "Thank you for writing to us about this matter, which is"


def answer(body):
    if "Refuse" in (prompt := prompt_of(body)):
        return Said(refusal="no")
    return f"{OPENING} Vexmoor" if "Quixberg" in prompt or "Wren" in prompt else prompt[::-1]


def questions(body):
    keeper, town = re.search(r"(\w+) keeps the lighthouse of (\w+)", prompt_of(body)).groups()
    pairs = [
        (f"According to the passage, who keeps the lighthouse of {town}?", keeper),
        (f"Which lighthouse does {keeper} look after all year?", town),
    ]
    return json.dumps({"pairs": [{"question": q, "answer": a} for q, a in pairs]})


class Taught:
    def __init__(self, bench, server, capsys, changes):
        self.bench, self.server, self.capsys = bench, server, capsys
        self.changes = {"teacher": server.section, **changes, **LISTED}
        forget(bench)

    def build(self, changes=None):
        """The written rows, and the requests that they took."""
        self.server.requests.clear()
        stages = self.bench.build("dataset_shards", self.changes | (changes or {}))
        self.shards = stages["dataset_shards"]
        return read_marks(self.shards.path, "train").to_pylist(), list(self.server.requests)

    def why(self, query):
        recipe = self.bench.recipe(self.changes)
        code, found = xtrain_json(self.capsys, "data", "why", recipe, query)
        assert code == 0, found
        return found["rows"]

    def purge(self):
        file, home = self.bench.invocation(self.changes).file, Home.from_environment()
        read_now(file, home)
        purge_excluded(home, [file])


def collect_results():
    for kind in ("cache", "written_rows", "source_rows", "dataset_shards"):
        shutil.rmtree(Home.from_environment().store / kind)


@pytest.fixture
def prompts(bench, capsys):
    texts = [SECRET, "Refuse this one", *(prose(n, 8) for n in range(12))]
    write_jsonl(bench.data / "a.jsonl", [{"n": f"T{n}", "prompt": t} for n, t in enumerate(texts)])
    changes = {"data.generate": "answers", "data.id_column": "n"}
    with endpoint(answer) as server:
        yield Taught(bench, server, capsys, changes)


@pytest.fixture
def documents(bench, capsys):
    bench.data.mkdir(parents=True)
    for n, town in enumerate(["Quixberg", "Alder", "Birch", "Cedar", "Damson", "Elmet", "Fir"]):
        text = f"{prose(n, 30)}. Keeper{town[::-1]} keeps the lighthouse of {town}."
        (bench.data / f"d{n}.md").write_text(text)
    with endpoint(questions) as server:
        yield Taught(bench, server, capsys, {"data.generate": "questions"})


def test_data_why_tells_a_waiting_a_written_and_an_unwritten_prompt_apart(prompts):
    (waiting,) = prompts.why("Quixberg")
    assert (waiting["fate"], waiting["place"]) == ("waiting", "a.jsonl:1")
    assert prompts.server.requests == []
    marks, _ = prompts.build()
    assert {each["teacher"] for each in marks} == {"scripted"}
    assert prompts.shards.output.metrics["written"]["train_rows"] == len(marks) == 13
    (written,) = prompts.why("Quixberg")
    assert (written["fate"], written["teacher"]) == ("train", "scripted")
    assert (written["made_from"], written["exclude_as"]) == (waiting["id"], waiting["exclude_as"])
    (failed,) = prompts.why("Refuse this")
    assert (failed["reason"], "refused" in failed["detail"]) == ("unwritten", True)


def test_shards_of_peoples_rows_have_no_new_column(bench):
    shards = bench.build("dataset_shards")["dataset_shards"]
    assert pq.read_schema(next(shards.path.glob("train-*"))).names == ["id", "row"]
    assert "written" not in shards.output.metrics


@pytest.mark.parametrize("name", ["id", "made_from", "exclude_as", "id_column"])
def test_an_excluded_answer_is_erased_and_its_prompt_goes_to_no_teacher(prompts, name):
    prompts.build()
    forget(prompts.bench, (prompts.why("Quixberg")[0] | {"id_column": "T0"})[name])
    prompts.purge()
    assert holders("Quixberg|Vexmoor") == []
    marks, asked = prompts.build()
    assert (len(marks), asked) == (12, [])
    assert "match no row" not in str(prompts.shards.output.notices)
    marks, asked = prompts.build({"teacher.model": "another", "data.system_prompt": "Be brief."})
    assert (len(marks), len(asked) >= 13, "Quixberg" in str(asked)) == (12, True, False)


def test_a_reply_that_begins_like_an_erased_one_is_not_paid_for_again(prompts):
    write_jsonl(prompts.bench.data / "b.jsonl", [{"n": "U", "prompt": f"Wren {prose(40, 20)}"}])
    prompts.build()
    forget(prompts.bench, "T0")
    prompts.purge()
    marks, asked = prompts.build()
    assert (len(marks), asked, holders("Quixberg")) == (13, [], [])


def test_an_excluded_question_is_erased_and_its_sibling_stays(documents):
    before, _ = documents.build()
    (row,) = documents.why("who keeps the lighthouse of Quixberg")
    assert (row["place"], "keeps the lighthouse" in row["passage"]) == ("d0.md, passage 1", True)
    forget(documents.bench, row["id"])
    documents.purge()
    assert holders("who keeps the lighthouse of Quixberg") == []
    rest = {each["id"] for each in before} - {row["id"]}
    marks, asked = documents.build()
    assert ({each["id"] for each in marks}, asked) == (rest, [])
    marks, _ = documents.build({"teacher.model": "another"})
    assert {each["id"] for each in marks} == rest


def test_an_excluded_passage_takes_its_rows(documents):
    documents.build()
    rows = documents.why(prose(0, 30))
    assert len(rows) == 2
    forget(documents.bench, rows[0]["made_from"])
    documents.purge()
    marks, asked = documents.build()
    assert (len(marks), asked, holders("Quixberg")) == (12, [], [])


@pytest.mark.slow
def test_a_deleted_document_is_erased_even_after_its_results_are_collected(documents, capsys):
    documents.build()
    (documents.bench.data / "d0.md").unlink()
    collect_results()
    documents.build()
    assert holders("Quixberg") == ["store/replies/replies.sqlite"]
    forget(documents.bench, *xtrain_json(capsys, "data", "document", "tiny", "d0.md")[1]["ids"])
    documents.purge()
    marks, asked = documents.build()
    assert (len(marks), asked, holders("Quixberg")) == (12, [], [])


@pytest.mark.slow
@pytest.mark.parametrize("name", ["id", "made_from", "exclude_as", "id_column"])
def test_every_answer_to_a_deleted_row_is_erased_after_its_results_are_collected(prompts, name):
    prompts.build({"data.system_prompt": "Be brief."})
    prompts.build()
    entry = (prompts.why("Quixberg")[0] | {"id_column": "T0"})[name]
    path = prompts.bench.data / "a.jsonl"
    path.write_text(path.read_text().partition("\n")[2])
    collect_results()
    assert holders("Vexmoor") == ["store/replies/replies.sqlite"]
    forget(prompts.bench, entry)
    prompts.purge()
    marks, asked = prompts.build()
    assert (len(marks), asked, holders("Vexmoor")) == (12, [], [])


@pytest.mark.slow
def test_a_question_is_erased_by_its_id_after_its_results_are_collected(documents):
    documents.build()
    forget(documents.bench, documents.why("who keeps the lighthouse of Quixberg")[0]["id"])
    collect_results()
    documents.purge()
    marks, asked = documents.build()
    assert (len(marks), asked, holders("who keeps the lighthouse of Quixberg")) == (13, [], [])


@pytest.mark.slow
def test_an_excluded_passage_stays_out_when_its_document_is_cut_anew(documents):
    def passages():
        _, files = read_now(documents.bench.invocation(documents.changes).file, home)
        records = (each for file in files for each in file.table.to_pylist())
        return {each["id"]: each["row"] for each in records if each["row"]}

    home, footer = Home.from_environment(), "Ask the harbour master if you are in any doubt."
    sentences = [f"{prose(n, 14).capitalize()}." for n in range(100, 116)]
    text = " ".join([*sentences[:2], f"{SECRET}.", *sentences[2:10], footer])
    (documents.bench.data / "d0.md").write_text(text)
    for name in ("d1.md", "d2.md"):
        (path := documents.bench.data / name).write_text(f"{path.read_text()} {footer}")
    (secret,) = (key for key, row in passages().items() if SECRET in row)
    forget(documents.bench, secret)
    documents.purge()
    others = passages()
    (documents.bench.data / "d0.md").write_text(" ".join([text, *sentences[10:]]))
    documents.purge()
    assert len(others) == 6
    assert others.keys() <= passages().keys()
    assert holders("Quixberg") == []


@pytest.mark.slow
def test_a_documents_heading_is_erased_with_the_passage_that_has_it(documents):
    text = " ".join(f"{prose(n, 14).capitalize()}." for n in range(100, 130))
    (documents.bench.data / "d0.md").write_text(f"# Complaint of Zofia Quixberg\n\n{text}")
    forget(documents.bench, documents.why(prose(100, 14))[0]["id"])
    documents.purge()
    assert documents.why(prose(129, 14))[0]["fate"] == "waiting"
    assert holders("Quixberg") == []


def test_a_verdict_goes_if_it_is_about_an_erased_item_or_quotes_one(tmp_path):
    row = Row("a" * 32, "conversation", ({"role": "user", "content": SECRET},))
    known = {row.id: Excluded(openings=frozenset(openings_of(row)))}
    eraser = Eraser([Exclusions(Home(tmp_path), known, "tiny")])
    rewrite = ReplyEraser(eraser, {17}, set()).rewrite
    assert rewrite(["b", row.id], '{"reason": "Wrong."}') is None
    assert rewrite(["b", "17"], '{"reason": "Wrong."}') is None
    assert rewrite(["b"], json.dumps({"reason": f"It answers: {SECRET}"})) is None
    assert rewrite(["b", "18"], '{"reason": "Right."}') == '{"reason": "Right."}'


def test_what_was_said_of_an_item_goes_by_its_id_where_its_prompt_is_too_short_to_find(tmp_path):
    gone, kept = ({"id": f"{c * 32}:1", "prompt": "Hi", "reason": f"Rude {c}."} for c in "ab")
    (path := tmp_path / "judge.json").write_text(json.dumps({"examples": [gone, kept]}))
    eraser = Eraser([Exclusions(Home(tmp_path), {"a" * 32: Excluded()}, "tiny")])
    assert json.loads(eraser.from_file(path)) == {"examples": [kept]}
