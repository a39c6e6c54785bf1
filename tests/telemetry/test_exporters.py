import signal
import subprocess
import sys

import psutil
import pytest

from tests.paths import ROOT
from tests.telemetry.receiver import Receiver, eventually
from tests.telemetry.scripts import Clock, config, events, perform, play, steps, worked_example
from xtrain_dagster.recipe.telemetry import Otlp
from xtrain_dagster.telemetry.recorder import Recorder
from xtrain_dagster.telemetry.redaction import describe

KILLED_JOB = """
import os, signal, sys
from pathlib import Path
from tests.telemetry.scripts import Clock, config, perform, steps
from xtrain_dagster.recipe.telemetry import Otlp
from xtrain_dagster.telemetry.recorder import Recorder

clock, (path, url, flush) = Clock(), sys.argv[1:]
exporters = [Otlp(endpoint=url)]
job = Recorder(config(), Path(path), clock=clock, exporters=exporters, flush_seconds=float(flush))
perform(job, clock, [("train_start",), *steps(1, 1, 1, end=[10, 2.5])])
sys.stdin.read()
os.kill(os.getpid(), signal.SIGKILL)
"""


@pytest.fixture
def path(tmp_path):
    return tmp_path / "telemetry.jsonl"


def values(attributes):
    return {a.key: getattr(a.value, a.value.WhichOneof("value")) for a in attributes}


def exporter_of(pid=None):
    def running():
        children = psutil.Process(pid).children()
        return [child for child in children if "exporters.forward" in " ".join(child.cmdline())]

    return eventually(running)[0]


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def start_killed_job(path, receiver, flush_seconds):
    command = [sys.executable, "-c", KILLED_JOB, path, receiver.url, str(flush_seconds)]
    return subprocess.Popen(command, stdin=subprocess.PIPE, cwd=ROOT)


def test_spans_and_metrics_reach_an_otlp_receiver(path):
    with Receiver() as receiver:
        summary = play(path, worked_example(), exporters=[Otlp(endpoint=receiver.url)])
    assert summary.notices == ()
    spans = receiver.spans()
    names = {span.span_id: span.name for span in spans}
    timeline = [
        (s.name, names.get(s.parent_span_id), s.start_time_unix_nano, s.end_time_unix_nano)
        for s in spans
    ]
    assert [(name, parent, a / 1e9, b / 1e9) for name, parent, a, b in timeline] == [
        ("model_initialization", "application", 1000, 1002),
        ("validation_loop", "training_loop", 1005, 1007),
        ("checkpoint_save_sync", "training_loop", 1007, 1010),
        ("validation_loop", "training_loop", 1019, 1021),
        ("checkpoint_save_sync", "training_loop", 1021, 1022),
        ("testing_loop", "training_loop", 1022, 1022),
        ("training_loop", "application", 1002, 1022),
        ("application", None, 1000, 1022),
    ]
    assert len({span.trace_id for span in spans}) == 1
    assert values(spans[-2].attributes)["train_tokens_target"] == 15360
    assert values(spans[-1].events[1].attributes)["perf_tag"] == "perf"
    rates = receiver.gauge("xtrain.progress.train_throughput_per_gpu")
    assert rates == [(1005, pytest.approx(1.6 / 3)), (1015, 0.4)]
    assert receiver.gauge("xtrain.summary.productive_share") == [(1022, 12 / 22)]


def test_a_long_run_of_a_big_model_arrives_whole_and_while_it_trains(path):
    clock, settings = Clock(), config({"flops_per_sample_or_fn": 10**18})
    with Receiver() as receiver:
        exporters = [Otlp(endpoint=receiver.url)]
        with Recorder(settings, path, clock=clock, exporters=exporters) as recorder:
            perform(recorder, clock, [("train_start", 10), *steps(*[1] * 600)])
            eventually(lambda: len(receiver.gauge("xtrain.train.step")) == 600)
    assert [step for _, step in receiver.gauge("xtrain.train.step")] == list(range(11, 611))
    assert values(receiver.spans()[0].events[-1].attributes)["total_flops"] == 4.8e21


def test_a_refusing_collector_gives_one_notice_and_its_key_reaches_no_file_or_log(
    path, monkeypatch, capfd
):
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_HEADERS", "authorization=Bearer%20hush-hush")
    logged = []
    with Receiver(401) as receiver:
        monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", receiver.url)
        summary = play(path, worked_example(), exporters=[Otlp()], log=logged.append)
    assert receiver.requests[0][1]["Authorization"] == "Bearer hush-hush"
    assert len(logged) == 1
    assert "otlp exporter failed" in summary.notices[0]
    assert len(events(path, "training_step")) == 5
    assert "hush" not in f"{path.read_text()}{logged}{capfd.readouterr()}"


def test_training_goes_on_while_a_collector_hangs_and_the_exporter_is_then_stopped(path):
    clock = Clock()
    with Receiver(None) as receiver:
        options = {"exporters": [Otlp(endpoint=receiver.url)], "flush_seconds": 0.2}
        with Recorder(config(), path, clock=clock, **options) as recorder:
            perform(recorder, clock, [("train_start",), *steps(1)])
            eventually(lambda: receiver.requests)
            exporter = exporter_of()
            perform(recorder, clock, steps(*[1] * 2000))
        assert has_ended(exporter)
    assert len(events(path, "training_step")) == 2001
    assert "otlp exporter was stopped" in recorder.summary().notices[-1]


def test_an_exporter_that_crashes_is_reported_and_training_goes_on(path):
    clock = Clock()
    with Receiver() as receiver:
        exporters = [Otlp(endpoint=receiver.url)]
        with Recorder(config(), path, clock=clock, exporters=exporters) as recorder:
            exporter = exporter_of()
            exporter.kill()
            eventually(lambda: has_ended(exporter))
            perform(recorder, clock, worked_example())
    (notice,) = recorder.summary().notices
    assert "ended with code -9" in notice
    assert len(events(path, "training_step")) == 5


def test_a_job_killed_with_sigkill_keeps_its_steps_in_the_file_and_at_the_collector(path):
    with Receiver() as receiver:
        job = start_killed_job(path, receiver, flush_seconds=60)
        job.communicate()
        assert job.returncode == -signal.SIGKILL
        eventually(lambda: len(receiver.spans()) == 2)
    assert {span.status.message for span in receiver.spans()} == {"killed"}
    assert receiver.gauge("xtrain.train.loss") == [(1001, 2.5), (1002, 2.5), (1003, 2.5)]
    assert play(path, [("train_start", 1), *steps(1)], start=2000).steps_repeated == 2


def test_a_hung_exporter_does_not_outlive_a_killed_job_for_long(path, monkeypatch):
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_TIMEOUT", "600")
    with Receiver(None) as receiver:
        job = start_killed_job(path, receiver, flush_seconds=0)
        eventually(lambda: receiver.requests)
        exporter = exporter_of(job.pid)
        job.communicate()
        eventually(lambda: has_ended(exporter))


@pytest.mark.parametrize(
    ("variable", "value", "message"),
    [
        ("WANDB_API_KEY", "hush-hush", "key hush-hush is wrong"),
        ("OTEL_EXPORTER_OTLP_HEADERS", "a=b,x-team=hush%2Bhush", "bad header 'hush+hush'"),
        ("MLFLOW_TRACKING_URI", "postgresql://me:hush-hush@db/runs", "password hush-hush failed"),
        ("UNRELATED", "", "GET https://me:hush@host/path?key=hush failed"),
        ("UNRELATED", "", "refused Basic hush=="),
    ],
)
def test_an_error_is_described_without_its_secrets(variable, value, message, monkeypatch):
    monkeypatch.setenv(variable, value)
    described = describe(ValueError(message))
    assert "hush" not in described
    assert described.startswith(f"ValueError: {message.split()[0]} ")
