import json
import re

import pytest

from tests.stages.data.documents import as_pdf, as_word, paragraphs, passages
from tests.stages.generate.writing import Writing
from tests.teacher import Said, endpoint, prompt_of
from tests.tiny import write_jsonl
from xtrain_dagster.base.errors import UsageError
from xtrain_dagster.stages.data.shards import read_split

QUESTIONS = {"data.generate": "questions"}
HARBOUR = "# Skagen\n\nThe harbour was opened by King Frederik in 1907. It has three basins."


def passage_of(body):
    return json.JSONDecoder().raw_decode(prompt_of(body).removeprefix("Passage: "))[0]


def pairs(*given):
    return json.dumps({"pairs": [{"question": q, "answer": a} for q, a in given]})


def years(body):
    """Asks for the year of each of the passage's first three sentences."""
    facts = re.findall(r"(\d+ [^.]+) in (\d{4})\.", passage_of(body))[:3]
    return pairs(*((f"When were there {what}?", year) for what, year in facts))


@pytest.fixture
def writing(bench):
    with endpoint(years) as server:
        yield Writing(bench, server)


def kept(writing, more=None):
    return [each for each in writing.records(QUESTIONS | (more or {})) if not each["reason"]]


def test_a_row_is_a_question_and_its_answer_and_keeps_its_passage(writing):
    writing.server.script = lambda _: pairs(
        ("According to the passage, who opened Skagen's harbour?", " King Frederik"),
        ("Who opened Skagen’s harbour ?", "Frederik"),
        ("When did Skagen's harbour open?", "1908"),
        ("Which town does the passage describe?", "Skagen"),
    )
    writing.put("17.md", HARBOUR)
    writing.put("faq.csv", "question,answer\nIs mooring free?,Only in winter\n")
    more = QUESTIONS | {"data.system_prompt": "Be brief.", "data.questions_per_passage": 4}
    assert writing.chats(more) == [
        ("Be brief.", "Who opened Skagen's harbour?", "King Frederik", "scripted"),
        ("Be brief.", "Is mooring free?", "Only in winter", None),
    ]
    assert writing.results["written_rows"].output.metrics["unwritten"] == {
        "the question was asked already": 1,
        "the passage does not support the answer": 1,
        "the question cannot be understood without the passage": 1,
    }
    text = "Skagen The harbour was opened by King Frederik in 1907. It has three basins."
    assert (1, text) in [(each["line"], each["passage"]) for each in kept(writing, more)]
    [request] = writing.server.requests
    assert passage_of(request) == text
    assert 'called "Skagen"' in request["messages"][1]["content"]
    assert (
        request["response_format"]["json_schema"]["schema"]["properties"]["pairs"]["maxItems"] == 4
    )


def test_only_the_passages_that_changed_are_asked_and_replaced(writing):
    ours, theirs = paragraphs(20, seed=1), paragraphs(6, seed=2)
    writing.put("ours.md", "\n\n".join(ours))
    other = writing.put("theirs.txt", "\n\n".join(theirs))
    before, asked = kept(writing), writing.server.requests
    assert len(asked) == len({each["passage"] for each in before}) > 10

    asked.clear()
    other.unlink()
    (writing.bench.data / "moved.pdf").write_bytes(as_pdf(theirs))
    assert {each["id"] for each in kept(writing)} == {each["id"] for each in before}
    (writing.bench.data / "moved.pdf").unlink()
    (other := writing.bench.data / "word.docx").write_bytes(as_word(theirs))
    assert {each["id"] for each in kept(writing)} == {each["id"] for each in before}
    assert not asked

    ours[0] = f"They lost 901 oars in 1650. {ours[0]}"
    writing.put("ours.md", "\n\n".join(ours))
    other.unlink()
    after = kept(writing)
    assert 1 <= len(asked) <= 2
    assert "When were there 901 oars?" in after[0]["row"]
    assert {each["passage"] for each in after} == set(passages("\n\n".join(ours), "a.md"))


def test_every_document_that_gave_no_row_is_named(writing):
    writing.server.script = lambda body: (
        Said(refusal="No") if "Skagen" in str(body) else years(body)
    )
    writing.put("good.md", "\n\n".join(paragraphs(6)))
    writing.put("refused.md", HARBOUR)
    writing.put("empty.html", "<script>go()</script>")
    writing.put("old.doc", "x")
    assert kept(writing)
    assert "No row was written on refused.md." in writing.notices
    assert "an empty or scanned document in empty.html" in writing.notices
    assert "not read until saved as .docx or PDF: old.doc" in writing.notices


def test_a_damaged_document_stops_the_run_before_any_request(writing):
    writing.put("a.md", HARBOUR)
    writing.put("z.pdf", "%PDF-1.7 and no more")
    with pytest.raises(UsageError, match=r"z\.pdf: cannot be read as a PDF"):
        writing.build(QUESTIONS)
    assert not writing.server.requests


@pytest.mark.parametrize("field", [{"data.columns": {"input": "q"}}, {"data.id_column": "id"}])
def test_columns_are_refused_where_nothing_has_any(writing, field):
    writing.put("a.md", HARBOUR)
    with pytest.raises(UsageError, match="documents have no columns"):
        writing.build(QUESTIONS | field)


def test_peoples_question_is_not_trained_on_and_its_fact_is(writing):
    def script(body):
        if "Skagen" not in passage_of(body):
            return years(body)
        return pairs(
            ("Who opened the harbour of Skagen?", "King Frederik"),
            ("Which monarch was at the opening in Skagen?", "King Frederik"),
        )

    writing.server.script = script
    writing.put("a.md", HARBOUR)
    writing.put("b.md", "\n\n".join(paragraphs(12)))
    theirs = [{"question": "Who opened the harbour of Skagen", "answer": "King Frederik"}]
    theirs += [{"question": f"Who built pier {n}?", "answer": f"Firm {n}"} for n in range(30)]
    suite = write_jsonl(writing.bench.folder / "people.jsonl", theirs)
    more = {"eval.suites": [{"name": "people", "path": str(suite)}], "data.dedupe.minhash": True}
    shards = writing.build(QUESTIONS | more, to="dataset_shards")["dataset_shards"].path
    trained = [row.messages[0]["content"] for row in read_split(shards, "train")]
    assert [each for each in trained if "Skagen" in each] == [
        "Which monarch was at the opening in Skagen?"
    ]
