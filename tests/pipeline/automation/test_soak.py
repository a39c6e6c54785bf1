"""Thirty nights under the real daemon. A night ends when its outcome is known."""

import json
import time

import pytest

from tests.daemon import Up, live, runs
from tests.pipeline.upkeep.test_gc import disk_use
from tests.product import TEST, gated_recipe, mislabelled
from tests.tiny import topic_rows, write_jsonl
from tests.waiting import wait_for
from xtrain_dagster.base.home import Home
from xtrain_dagster.pipeline.automation.attempt import Attempts
from xtrain_dagster.releases.registry import Registry

pytestmark = pytest.mark.soak
NIGHTS = (  # noqa: SIM905
    "good none good duplicates none none none poisoned none mended "
    "none edited none restart none none none duplicates none none "
    "none half_written none none good none none none good none"
).split()
# On so small a model an adapter now and then learns badly, which the gate rightly refuses.
STEADY = {"train.method.kind": "full", "train.optimizer.lr": 0.002, "train.schedule.epochs": 12}
AUTOMATION = {
    "nightly": True,
    "on_new_data": True,
    "cron": "* * * * *",
    "settle_seconds": 3,
    "webhook_env": "HOOK",
    "heartbeat_env": "BEAT",
    "retention": {"releases": 2, "days": 0},
}


class Team:
    """Each method plays a kind of night, and gives the ending that is expected of it."""

    def __init__(self, bench, up, webhook):
        self.bench, self.up, self.webhook = bench, up, webhook
        self.unused = [row for row in topic_rows(2000, seed=1) if row not in TEST]
        self.batches, self.port = [], 9000

    def write_recipe(self):
        gated_recipe(self.bench, STEADY | {"automation": AUTOMATION, "serve.port": self.port})

    def between_ticks(self):
        """A tick of the schedule could launch a second, idle run beside the sensor's."""
        wait_for(lambda: 3 < time.time() % 60 < 42)

    def batch(self, count):
        self.between_ticks()
        rows, self.unused = self.unused[:count], self.unused[count:]
        self.batches.append(rows)
        return self.bench.data / f"night-{len(self.batches)}.jsonl", rows

    def good(self):
        write_jsonl(*self.batch(10))
        return "released"

    def none(self):
        beats = self.webhook.beats
        wait_for(lambda: self.webhook.beats >= beats + 2)

    def duplicates(self):
        write_jsonl(self.batch(0)[0], self.batches[0])
        return "unchanged"

    def half_written(self):
        """It is still being copied while the sensor ticks, under its .part name and its own."""
        path, rows = self.batch(10)
        text, count = "".join(json.dumps(row) + "\n" for row in rows), len(runs())
        path.with_suffix(".jsonl.part").write_text(text[:100])
        self.none()
        wait_for(lambda: 3 < time.time() % 60 < 35)
        path.with_suffix(".jsonl.part").rename(path)
        for end in range(101, 117):
            path.write_text(text[:end])
            time.sleep(0.5)
        assert len(runs()) == count
        path.write_text(text)
        return "released"

    def poisoned(self):
        _, rows = self.batch(200)
        write_jsonl(
            self.bench.data / "poison.jsonl",
            [r | {"completion": "tool"} for r in mislabelled(rows)],
        )
        return "refused"

    def mended(self):
        self.between_ticks()
        (self.bench.data / "poison.jsonl").unlink()
        return "unchanged"

    def edited(self):
        self.port += 1
        self.write_recipe()
        return "released"

    def restart(self):
        """Data lands while it is down. The sensor and a missed tick both find it."""
        self.up.stop()
        self.good()
        self.up.start()
        return "released"


def test_thirty_nights(bench, webhook):
    home, up = Home.from_environment(), Up(bench.folder)
    team, attempts, sizes = Team(bench, up, webhook), Attempts(home, "tiny"), []
    team.write_recipe()

    def ended_after(before):
        last = attempts.last(whole=True)
        is_over = last and last != before and last.ended_at and runs()[0].is_finished
        return last if is_over else None

    with up:
        last = wait_for(lambda: ended_after(None), 300)
        for number, night in enumerate(NIGHTS, 1):
            release, told = live(), len(webhook.texts)
            if expected := getattr(team, night)():
                last = wait_for(lambda before=last: ended_after(before), 400)
                assert last.ending == expected, (number, night, last.error)
            assert attempts.last(whole=True) == last, (number, night)
            assert live() == release + (expected == "released"), (number, night)
            assert len(webhook.texts) == told + (expected in ("released", "refused"))
            sizes.append(disk_use(home.store))
            score = Registry(home.releases / "tiny").snapshot().live.scores["topics"]
            disk = f"store {sizes[-1] / 1e6:.1f} MB, home {disk_use(home.root) / 1e6:.1f} MB"
            print(f"night {number}: {night}, {expected}, score {score:.0f}, {disk}", flush=True)
            assert score >= 85
    assert len(NIGHTS) == 30
    assert len([*home.releases.glob("tiny/0*/model/*.safetensors")]) <= 4
    assert len(runs()) <= 2
    assert max(sizes[20:]) < 1.5 * max(sizes[:12])
