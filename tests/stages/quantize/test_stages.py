import json

import pyarrow as pa
import pyarrow.parquet as pq

from tests.product import GATED, built, gated_recipe, run_here
from xtrain_dagster.inference.probes import PROBES, Probes
from xtrain_dagster.stages.evaluate.report import Report
from xtrain_dagster.stages.quantize.calibration import calibration_rows, equal_blocks

FP8 = GATED | {"quantize.enabled": True}


def quantize(bench, changes=None, **options):
    return bench.build("quantized_weights", FP8 | (changes or {}), **options)


def test_the_export_stands_alone_and_is_judged_beside_the_unquantized_model(released):
    stages = quantize(released)
    result = stages["quantized_weights"]
    metrics, model = result.output.metrics, result.path / "model"
    report = Report.read(result.path / "report.json")
    assert (metrics["scheme"], metrics["verdict"]) == ("quark_fp8", "pass")
    assert metrics["bytes"] == (model / "model.safetensors").stat().st_size
    assert metrics["bytes"] < metrics["unquantized_bytes"] < 2 * metrics["bytes"]
    unquantized = stages["eval_report"].output.metrics["tasks"]["topics"]["score"]
    assert metrics["tasks"]["topics"]["unquantized"] == unquantized
    assert report.weights == result.output.identity == Probes.read(result.path / PROBES).weights
    assert "<|im_start|>" in (model / "chat_template.jinja").read_text()
    assert str(released.folder) not in (model / "config.json").read_text()
    assert json.loads((model / "config.json").read_text())["dtype"] == "bfloat16"


def test_a_new_threshold_judges_the_same_export_again(released):
    first = quantize(released, {"quantize.ptpc": False, "quantize.calibration_rows": 8})
    assert "Quantizing to fp8 on 8 training rows" in released.transcript.lines
    released.transcript.lines.clear()
    changes = {"quantize.ptpc": False, "quantize.calibration_rows": 8, "quantize.threshold_pct": -5}
    second = quantize(released, changes)["quantized_weights"]
    assert (second.status, released.transcript.lines) == ("built", [])
    assert second.output.identity == first["quantized_weights"].output.identity


def test_a_setting_that_the_scheme_has_no_use_for_is_said_so(released):
    changes = {
        "quantize.scheme": "quark_mxfp4",
        "quantize.ptpc": True,
        "quantize.calibration_rows": 4,
    }
    notices = quantize(released, changes)["quantized_weights"].output.notices
    unused = [notice.partition(" did not apply")[0] for notice in notices]
    assert unused == ["quantize.ptpc", "quantize.calibration_rows"]


def test_calibration_rows_come_from_all_over_the_training_files(tmp_path):
    for shard in range(2):
        rows = [{"prompt_ids": [10 * shard + n], "chosen_ids": [99]} for n in range(10)]
        path = tmp_path / f"train-{shard}.parquet"
        pq.write_table(pa.Table.from_pylist(rows), path, row_group_size=3)
    assert calibration_rows(tmp_path, 4) == [[0, 99], [5, 99], [10, 99], [15, 99]]
    assert len(calibration_rows(tmp_path, 128)) == 20


def test_gptqs_blocks_are_equally_long_and_hold_every_token():
    assert equal_blocks([[1, 2], [3, 4, 5], [6, 7]]) == [[1, 2, 3], [4, 5, 6], [7, 1, 2]]


def test_quantizing_can_be_turned_off_again(bench):
    built(run_here(gated_recipe(bench, FP8)))
    recipe = gated_recipe(bench)
    outcome = run_here(recipe)
    assert "checkpoint" not in built(outcome)
    assert outcome.stages["published_listing"].metrics["release"] == 2
    assert Report.read(outcome.stages["eval_report"].path / "report.json").tasks[0].against("live")
    assert built(run_here(recipe)) == []
