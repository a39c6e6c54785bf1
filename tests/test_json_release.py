"""A recipe with `data.answer_schema`, from rows in another order of keys to a release in use."""

import json

import jsonschema
import pytest

from tests.apps.serving.serving import serving
from tests.product import TEST, TRAIN, built, gated_recipe, run_here
from tests.stages.data.rig import refusal
from tests.tiny import TOPICS, write_jsonl
from xtrain_dagster import predict
from xtrain_dagster.inference.engine import UNENDED
from xtrain_dagster.releases.released import open_release
from xtrain_dagster.stages.evaluate.pages import HTML
from xtrain_dagster.stages.evaluate.report import Report
from xtrain_dagster.stages.evaluate.scores import SCORES, ModelScores

SCHEMA = {
    "type": "object",
    "properties": {"t": {"enum": [*TOPICS]}, "é": {"type": "integer", "minimum": 0, "maximum": 1}},
    "required": ["t", "é"],
}
CHANGES = {
    "data.answer_schema": "answer.json",
    "eval.suites": [{"name": "topics", "path": "test.jsonl", "metric": "json_match"}],
    "eval.max_new_tokens": 40,
}


def as_json(rows):
    def answer(topic):
        text = json.dumps({"é": int(topic == "fruit"), "t": topic}, separators=(",", ":"))
        return f"```json\n{text}\n```"

    return [row | {"completion": answer(row["completion"])} for row in rows]


def write_inputs(bench, test=TEST[:30]):
    write_jsonl(bench.data / "rows.jsonl", as_json(TRAIN))
    write_jsonl(bench.data.parent / "test.jsonl", as_json(test))
    (bench.data.parent / "answer.json").write_text(json.dumps(SCHEMA))


def released_with(bench, changes, stage):
    write_inputs(bench)
    built(run_here(gated_recipe(bench, CHANGES | changes)))
    (folder,) = (bench.folder / "home").glob("releases/tiny/0*/reports")
    answers = ModelScores.read(folder / stage / SCORES)
    for answer in answers.tasks["topics"].answers:
        jsonschema.validate(json.loads(answer), SCHEMA)
    (topics,) = Report.read(folder / stage / "report.json").tasks
    assert topics.score >= 70
    assert {each.value for each in topics.fields} == {"t", "é"}
    assert all(each.score >= topics.score for each in topics.fields)
    assert "By field" in (folder / stage / HTML).read_text()
    predict("tiny", bench.data.parent / "test.jsonl", out := bench.folder / "out.jsonl")
    predicted = [json.loads(line)["prediction"] for line in out.read_text().splitlines()]
    assert predicted == [*answers.tasks["topics"].answers]
    with serving(bench.folder / "serve.log") as served:
        for row, scored in zip(TEST[:8], predicted, strict=False):
            messages = [{"role": "user", "content": row["prompt"]}]
            reply = served.client.chat.completions.create(model="tiny", messages=messages)
            assert reply.choices[0].message.content == scored
    return open_release(folder.parent), topics


@pytest.mark.slow
def test_a_model_learns_the_schemas_spelling_and_is_scored_by_field(bench):
    release, topics = released_with(bench, {}, "eval_report")
    assert [*release.answering.answer_schema["properties"]] == ["t", "é"]
    assert all(probe.answer.startswith('{"t":"') for probe in release.probes.items)
    # The untrained model writes no JSON at all unless it is held to it.
    assert 0 < min(each.score for each in topics.against("baseline").fields) < 70


@pytest.mark.slow
@pytest.mark.llama
def test_llama_cpp_holds_the_export_to_the_same_answers(bench):
    gguf = {"quantize.enabled": True, "quantize.scheme": "gguf_f16"}
    _, topics = released_with(bench, gguf, "quantized_weights")
    assert topics.against("unquantized").lost == 0


def test_an_untrained_model_is_scored_under_todays_schema_and_not_from_kept_replies(bench):
    write_inputs(bench, TEST[:4])

    def answers(changes):
        result = bench.build("baseline_report", CHANGES | changes)
        scores = ModelScores.read(result["baseline_report"].path / SCORES).tasks["topics"]
        return {"".join(each.removeprefix(UNENDED).split())[:4] for each in scores.answers}

    assert not any(each.startswith("{") for each in answers({"data.answer_schema": None}))
    assert answers({}) == {'{"t"'}
    reordered = SCHEMA | {"properties": dict(reversed(SCHEMA["properties"].items()))}
    (bench.data.parent / "answer.json").write_text(json.dumps(reordered))
    assert answers({}) == {'{"é"'}


def test_a_test_row_that_breaks_the_schema_stops_the_run_with_its_line(bench):
    write_inputs(bench, [*TEST[:3], {"prompt": "old pen", "completion": "stationery"}])
    said = refusal(bench, CHANGES)
    assert "test.jsonl:4: by data.answer_schema, its answer breaks the schema at $.t" in said
