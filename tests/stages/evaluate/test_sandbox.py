import gzip
import json

import psutil
import pytest

from tests.tiny import shared_data
from xtrain_dagster.stages.evaluate.sandbox import CodeEval, run_program


@pytest.mark.parametrize(
    ("source", "outcome"),
    [
        ("assert 'é' * 2 == 'éé'", "passed"),
        ("assert 1 + 1 == 3", "failed"),
        ("def broken(:", "failed"),
        ("import sys; sys.exit(0)\nassert False", "failed"),
        ("import os; os._exit(0)\nassert False", "failed"),
        ("input()", "failed"),
        ("bytearray(3 << 30)", "failed"),
        ("open('big', 'wb').write(bytes(32 << 20))", "failed"),
        ("while True: pass", "timed out"),
    ],
)
def test_only_a_program_that_reaches_its_end_within_the_limits_passes(source, outcome):
    assert run_program(source, cpu_seconds=1) == outcome


def test_a_program_that_waits_for_ever_times_out():
    assert run_program("import time; time.sleep(60)", wall_seconds=0.5) == "timed out"


def test_a_program_sees_no_secret(monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "made-up")
    assert run_program("import os; assert 'made-up' not in str(os.environ)") == "passed"


def test_what_a_program_starts_ends_with_it(tmp_path):
    note = tmp_path / "pid"
    start = "import subprocess; child = subprocess.Popen(['sleep', '60'])"
    assert run_program(f"{start}; open({str(note)!r}, 'w').write(str(child.pid))") == "passed"
    try:
        child = psutil.Process(int(note.read_text()))
        psutil.wait_procs([child], timeout=1)
        assert child.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        pass


def test_pass_at_k_is_the_chance_that_one_of_k_answers_is_right():
    scores, _ = CodeEval().compute(["assert x == 1"], [["x = 1", "x = 2", "x = 3"]], k=[1, 2, 4])
    assert scores == pytest.approx({"pass@1": 1 / 3, "pass@2": 2 / 3})


@pytest.mark.slow
def test_all_of_humanevals_solutions_pass_and_empty_ones_fail():
    with gzip.open(shared_data("humaneval/HumanEval.jsonl.gz")) as file:
        problems = [json.loads(line) for line in file]
    tests = [f"{each['test']}\ncheck({each['entry_point']})" for each in problems]
    solved = [[each["prompt"] + each["canonical_solution"]] for each in problems]
    assert len(problems) == 164
    assert CodeEval().compute(tests, solved)[0] == {"pass@1": 1}
    assert CodeEval().compute(tests, [[each["prompt"]] for each in problems])[0] == {"pass@1": 0}
