import json

import pytest

from tests.product import MORE, TEST, TRAIN, built, gated_recipe, run_here, xtrain_json
from tests.stages.generate.writing import topic_of, unanswered
from tests.teacher import endpoint
from tests.tiny import write_jsonl
from xtrain_dagster.base.home import Home
from xtrain_dagster.releases.registry import Registry


@pytest.mark.slow
def test_a_student_of_written_rows_goes_live_continues_and_predicts(bench, capsys, tmp_path):
    write_jsonl(bench.data / "rows.jsonl", [*TRAIN[:10], *unanswered(TRAIN[10:])])
    write_jsonl(bench.data.parent / "test.jsonl", TEST)
    with endpoint(topic_of) as server:
        changes = {"data.generate": "answers", "data.labels": "auto", "teacher": server.section}
        recipe = gated_recipe(bench, changes | {"train.warm_start.enabled": True})
        assert "published_listing" in built(run_here(recipe))
        asked = len(server.requests)
        assert not built(run_here(recipe))
        (bench.data / "week.txt").write_text("".join(f"{row['prompt']}\n" for row in MORE[:10]))
        assert "published_listing" in built(run_here(recipe))
        assert len(server.requests) == asked + 10
    assert Registry.of(Home(bench.folder / "home"), "tiny").usable(2).training.parent == 1
    output = tmp_path / "answered.jsonl"
    assert (
        xtrain_json(capsys, "predict", "tiny", bench.data / "week.txt", "--output", output)[0] == 0
    )
    rows = [*map(json.loads, output.read_text().splitlines())]
    right = sum(row["completion"] in got.values() for row, got in zip(MORE[:10], rows, strict=True))
    assert right >= 8
