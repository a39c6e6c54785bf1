import os
import subprocess
import sys
import threading
from contextlib import ExitStack

import pytest

from tests.paths import ROOT
from tests.waiting import wait_for
from xtrain_dagster.base.device import Device
from xtrain_dagster.base.errors import TransientError, UsageError
from xtrain_dagster.runtime.cards.card import Card
from xtrain_dagster.runtime.leases import Wish, leased

CARDS = [Card(Device(kind="rocm", name="MI300X"), f"card-{n}", str(n)) for n in range(2)]
# Says each card that it gets, and holds it until it reads a line.
HOLDER = """
import sys
from xtrain_dagster.base.device import Device
from xtrain_dagster.runtime.cards.card import Card
from xtrain_dagster.runtime.leases import Wish, leased
cards = [Card(Device(kind="rocm", name="MI300X"), f"card-{n}", str(n)) for n in range(2)]
with leased(Wish(cards, 1, sys.argv[1]), 5, print) as variables:
    print("card", variables["HIP_VISIBLE_DEVICES"])
    input()
"""
WORKER = """
from xtrain_dagster.runtime.leases import sharing_the_lease
with sharing_the_lease():
    print("working")
    input()
"""


@pytest.fixture(autouse=True)
def _own_locks(tmp_path, monkeypatch):
    monkeypatch.setenv("XTRAIN_GPU_LOCKS", str(tmp_path / "locks"))
    monkeypatch.setenv("PYTHONPATH", str(ROOT))


@pytest.fixture
def start():
    with ExitStack() as stack:

        def start(program, *arguments, **variables):
            command = [sys.executable, "-u", "-c", program, *arguments]
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
            process = subprocess.Popen(command, env=os.environ | variables, **pipes)
            stack.enter_context(process)
            stack.callback(process.kill)
            return process

        yield start


def card_of(process):
    return next(line.split()[1] for line in process.stdout if line.startswith("card"))


def take(count=1, minutes=0, log=print, cards=CARDS, **options):
    return leased(Wish(cards, count, "test", **options), minutes, log)


def test_four_runs_on_two_cards_never_share_one_and_a_killed_holder_frees_its_card(start):
    first, second = start(HOLDER, "a"), start(HOLDER, "b")
    cards = [card_of(first), card_of(second)]
    assert sorted(cards) == ["0", "1"]
    third = start(HOLDER, "c")
    said = f"Waiting for 1 × MI300X: in use by a (pid {first.pid}), b (pid {second.pid})"
    assert third.stdout.readline() == f"{said}.\n"
    fourth = start(HOLDER, "d")
    assert fourth.stdout.readline() == f"{said}; 1 ahead in the queue.\n"
    second.kill()
    assert card_of(third) == cards[1]
    with pytest.raises(TransientError, match=r"in use by a .*, c .*; 1 ahead"), take():
        pass
    first.communicate("\n")
    assert card_of(fourth) == cards[0]


def test_a_card_is_not_free_while_a_dead_runs_worker_is_still_on_it(start):
    with take(2) as variables:
        worker = start(WORKER, **variables)
        assert worker.stdout.readline() == "working\n"
    with pytest.raises(TransientError, match="in use by test"), take():
        pass
    worker.kill()
    with take(2, minutes=1) as variables:
        assert variables["HIP_VISIBLE_DEVICES"] == "0,1"


def test_a_killed_waiter_gives_up_its_turn(start):
    with take(2):
        waiter = start(HOLDER, "a")
        assert waiter.stdout.readline().startswith("Waiting")
        waiter.kill()
        waiter.wait()
    with take(2):
        pass


@pytest.mark.parametrize("held_by_a_server", [False, True])
def test_a_run_that_needs_every_card_is_overtaken_only_if_a_server_has_one(held_by_a_server):
    said = []

    def big_run():
        with take(2, minutes=2, log=said.append):
            pass

    thread = threading.Thread(target=big_run)
    with take(lasting=held_by_a_server):
        thread.start()
        wait_for(lambda: said)
        try:
            with take():
                overtook = True
        except TransientError:
            overtook = False
    thread.join()
    assert overtook == held_by_a_server
    assert said[-1].startswith("Got 2 × MI300X after")


def test_a_folder_that_cannot_be_written_names_the_variable(tmp_path):
    (tmp_path / "locks").write_text("a file")
    with pytest.raises(UsageError, match="Set XTRAIN_GPU_LOCKS to a folder"), take():
        pass
