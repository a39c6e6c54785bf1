"""Scoring through a stand-in for `vllm serve`. make test-parsers checks the wire."""

import pytest

from tests import vllm_stand_in
from tests.product import GATED, TEST
from tests.tiny import write_jsonl
from tests.waiting import has_ended
from xtrain_dagster.base.device import Device
from xtrain_dagster.base.errors import StageError
from xtrain_dagster.inference.engine import NotANumberError
from xtrain_dagster.inference.vllm_engine import _total
from xtrain_dagster.stages.evaluate.scores import SCORES, ModelScores

CARD = Device(kind="rocm", name="made-up card", arch="gfx942")
SUITES = [*GATED["eval.suites"], {"name": "loss", "path": "test.jsonl", "metric": "loss"}]


def scores(bench, **options):
    write_jsonl(bench.data.parent / "test.jsonl", TEST[:8])
    result = bench.build("baseline_report", GATED | {"eval.suites": SUITES}, **options)
    return ModelScores.read(result["baseline_report"].path / SCORES).tasks


def test_on_a_card_vllm_gives_the_scores_and_then_ends(bench, tmp_path, monkeypatch):
    folder = vllm_stand_in.install(tmp_path / "bin", monkeypatch)
    expected = scores(bench)
    assert not vllm_stand_in.starts(folder)
    found = scores(bench, device=CARD)
    assert found["topics"].answers == expected["topics"].answers
    assert found["loss"].values == pytest.approx(expected["loss"].values, rel=1e-4)
    (pid,) = vllm_stand_in.starts(folder)
    assert has_ended(pid)


def test_a_vllm_that_does_not_start_is_reported_in_its_own_words(bench, tmp_path, monkeypatch):
    (vllm_stand_in.install(tmp_path / "bin", monkeypatch) / "crash").touch()
    with pytest.raises(StageError, match=r"did not start \(exit code 1\): HIP out of memory"):
        scores(bench, device=CARD)


@pytest.mark.parametrize("written_as", [None, float("nan")])
def test_a_nan_from_the_server_is_no_score(written_as):
    with pytest.raises(NotANumberError):
        _total([-1.0, written_as])
