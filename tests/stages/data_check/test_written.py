"""The live release here is only its list of rows, so nothing is trained."""

import json

import numpy as np
import pyarrow.parquet as pq
import pytest

from tests.stages.generate.writing import Writing, topic_of, unanswered
from tests.teacher import endpoint, prompt_of
from tests.tiny import TOPICS, topic_rows
from xtrain_dagster.releases.release import TRAINED_ROWS
from xtrain_dagster.stages.data.metrics import SourceMetrics, TokenMetrics
from xtrain_dagster.stages.data.stages import DataInputs
from xtrain_dagster.stages.data.trained_rows import rows_that_left, write_trained_rows
from xtrain_dagster.stages.data.wording import fingerprint
from xtrain_dagster.stages.data_check import labels, losses, written
from xtrain_dagster.stages.data_check.rows import Before, Today
from xtrain_dagster.store.entry import MANIFEST, Entry, Manifest

ROWS = topic_rows(40)
NAMES = {fingerprint(topic): topic for topic in TOPICS}


@pytest.fixture
def writing(bench):
    with endpoint(topic_of) as server:
        yield Writing(bench, server)


def inputs_of(writing, changes):
    built = writing.build(changes, "token_shards")
    paths = {name: built[name].path for name in DataInputs.declared()}
    return DataInputs({n: Entry(p, Manifest.read(p / MANIFEST)) for n, p in paths.items()})


def released(writing, changes=None):
    inputs, folder = inputs_of(writing, changes), writing.bench.folder
    write_trained_rows(folder, inputs, None)
    figures = SourceMetrics.of(inputs.source_rows), TokenMetrics.of(inputs.token_shards)
    return Before(
        "release 1", pq.read_table(folder / TRAINED_ROWS), Today(inputs).digests, *figures
    )


def never_tool(body):
    return topic_of(body).replace("tool", "fruit")


def test_people_may_correct_a_teacher_and_a_new_teacher_that_relabels_is_named(writing):
    writing.server.script = never_tool
    writing.put("rows.jsonl", unanswered(ROWS))
    before, tools = released(writing), sum(row["completion"] == "tool" for row in ROWS)

    writing.server.script = topic_of
    today = Today(inputs_of(writing, {"teacher.model": "next"}))
    (found,) = labels.relabelled(today, before, NAMES)
    assert found.text == f"The teacher next relabels {tools} rows that release 1 had as 'fruit'."
    assert [*written.changes(today, before)] == [
        "40 rows are now written by next. release 1 learnt from scripted."
    ]

    writing.put("rows.jsonl", ROWS)
    today = Today(inputs := inputs_of(writing, None))
    assert not [*labels.relabelled(today, before, NAMES), *written.lost_answers(today, before)]
    assert len(rows_that_left(writing.bench.folder, inputs)) == tools, "so there is no warm start"


def test_corrections_may_shrink_a_label_of_the_teachers_but_not_empty_it(writing):
    def findings(rows):
        writing.put("rows.jsonl", rows)
        today, stays = Today(inputs_of(writing, None)), np.ones(len(ROWS), bool)
        return [each.text for each in labels.shares(today, before, stays, NAMES)]

    writing.server.script = lambda body: "tool" if "saw" in prompt_of(body) else "fruit"
    writing.put("rows.jsonl", unanswered(ROWS))
    before = released(writing)
    assert not findings(ROWS)
    emptied = findings([row | {"completion": "tool"} for row in ROWS])
    assert any("'fruit' has 0 rows" in text for text in emptied)


def test_an_export_that_has_lost_its_answers_is_found(writing):
    writing.put("rows.jsonl", ROWS)
    before = released(writing)
    writing.put("rows.jsonl", [*ROWS[:10], *unanswered(ROWS[10:])])
    (found,) = written.lost_answers(Today(inputs_of(writing, None)), before)
    assert found.text.startswith("30 of the 40 rows that people had answered")


def test_questions_go_with_their_document_unless_most_documents_are_gone(writing):
    def questions(body):
        noun = prompt_of(body).split()[2]
        asked = (f"Where is {noun} number {n} kept?" for n in range(6))
        return json.dumps({"pairs": [{"question": each, "answer": "Oslo"} for each in asked]})

    def gone():
        today = Today(inputs_of(writing, changes))
        rows = losses.gone_rows(today, before, before.numbers("key") > 0)
        return int(rows.sum()), int((rows & ~written.follow_documents(today, before)).sum())

    def document(name, noun):
        return writing.put(
            f"{name}.md", f"The {noun} of the house is kept in Oslo all year round.\n"
        )

    writing.server.script = questions
    changes = {"data.generate": "questions", "data.questions_per_passage": 6}
    paths = [document(noun, noun) for noun in TOPICS["fruit"]]
    before = released(writing, changes)
    paths[0].unlink()
    document(paths[4].stem, "otter")
    assert gone() == (12, 0)
    paths[1].unlink()
    paths[2].unlink()
    assert gone() == (24, 18)
