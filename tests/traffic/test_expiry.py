import errno
import os
import random
import re
import time
from datetime import UTC, datetime

from tests.captured import capture, captured, holders_of
from tests.product import xtrain_json
from xtrain_dagster.base.home import Home
from xtrain_dagster.launching import instance
from xtrain_dagster.recipe.load import load_recipe
from xtrain_dagster.stages.evaluate.shadow.page import Changed, write_page
from xtrain_dagster.stages.evaluate.shadow_figures import Change, Shadow
from xtrain_dagster.traffic import recent
from xtrain_dagster.traffic.captures import Captures
from xtrain_dagster.traffic.expiry import expire_traffic
from xtrain_dagster.traffic.feedback import Feedback, FeedbackLog
from xtrain_dagster.traffic.losses import note_loss
from xtrain_dagster.traffic.shadow_files import ShadowFiles

EVER = datetime.fromtimestamp(0, UTC)


def page_of(captures):
    path = ShadowFiles(Home.from_environment(), "tiny").path(min(c.at for c in captures), "a.html")
    changed = [Changed(Change(id=each.id), each, "old", "new") for each in captures]
    write_page(path, Shadow(recipe="tiny", release=1), changed, [])
    return path


def test_gc_takes_each_prompt_off_its_page_when_its_capture_expires(bench, capsys):
    bench.recipe({"serve.capture": True, "serve.capture_days": 7})
    old, new = captured([capture("first\nstale words", days_ago=8), capture("fresh", days_ago=3)])
    page, home = page_of([old, new]), Home.from_environment()
    rated = Feedback(id=old.id, at=old.at, origin="server", messages=new.messages, rating=True)
    FeedbackLog(home, "tiny").add([rated])

    expired = {"captures": {"tiny": 1}, "files": [str(page)], "problems": []}
    assert xtrain_json(capsys, "gc", "--dry-run")[1]["expired"] == expired
    assert len(holders_of("stale words")) == 2
    assert xtrain_json(capsys, "gc")[1]["expired"] == expired
    assert holders_of("stale words") == []
    assert "fresh" in page.read_text()

    bench.recipe({"serve.capture_days": 1})
    xtrain_json(capsys, "gc")
    assert holders_of("fresh") == ["traffic/tiny/feedback.sqlite"]
    assert not page.exists()


def test_a_recipe_that_is_gone_or_silent_keeps_the_days_that_it_had(bench):
    home = Home.from_environment()
    captured([capture("kept", days_ago=60)])
    days = {"serve.capture": True, "serve.capture_days": 90}
    assert expire_traffic(home, [load_recipe(bench.recipe(days))]).captures == {}
    for files in ([], [load_recipe(bench.recipe())]):
        captured([capture("too old", days_ago=91)])
        assert expire_traffic(home, files).captures == {"tiny": 1}
    assert holders_of("kept")


def test_the_days_are_those_of_the_recipes_file_as_it_is_now(bench):
    home, path = Home.from_environment(), bench.recipe({"serve.capture": True})
    captured([capture("fresh")])
    expire_traffic(home, [earlier := load_recipe(path)])
    captured([capture("kept", days_ago=35)])
    bench.recipe({"serve.capture": True, "serve.capture_days": 365})
    for files in ([], [earlier], [load_recipe(path, {"serve.capture_days": 1})]):
        assert expire_traffic(home, files).captures == {}


def test_no_copy_of_an_expired_text_stays_in_the_file():
    """With these lengths SQLite moves a row between pages, which leaves a copy."""
    held, lengths = Captures(Home.from_environment(), "tiny"), random.Random(34)
    texts = [f"<{n}>" + "a" * lengths.randrange(400) for n in range(60)]
    made = [
        capture(text, days_ago=200 - n, id=f"chatcmpl-{2040 + n}") for n, text in enumerate(texts)
    ]
    held.add(made)
    for first in range(1, 28, 2):
        held.expire(made[first].at)
        assert min(map(int, re.findall(rb"<(\d+)>", held.database.path.read_bytes()))) == first


def test_a_file_with_one_damaged_page_expires_too():
    home = Home.from_environment()
    captured([capture(f"private {n} words", days_ago=100) for n in range(100)])
    path = Captures(home, "tiny").database.path
    content = path.read_bytes()
    at = content.find(b"private 50 ") // 4096 * 4096
    path.write_bytes(content[:at] + bytes(4096) + content[at + 4096 :])
    os.utime(path, (0, time.time() - 100 * 86400))
    expire_traffic(home, [])
    assert holders_of("private") == []


def test_a_damaged_file_is_reported_and_goes_once_all_in_it_has_expired():
    home = Home.from_environment()
    captured([capture("private words")])
    captured([capture("too old", days_ago=31)], "other")
    path = Captures(home, "tiny").database.path
    path.write_bytes(b"x" * 100 + path.read_bytes()[100:])
    expired = expire_traffic(home, [])
    assert (expired.captures, len(expired.problems)) == ({"other": 1}, 1)
    assert str(path) in expired.problems[0]
    (aside,) = holders_of("private words")
    assert expire_traffic(home, []).problems == ()
    (home.root / aside).rename(path)
    os.utime(path, (0, time.time() - 31 * 86400))
    assert len(expire_traffic(home, []).files) == 1
    assert holders_of("private words") == []


def test_captures_expire_where_no_journal_can_be_made():
    home = Home.from_environment()
    captured([capture("kept"), *(capture(f"too old {n} " * 500, days_ago=31) for n in range(5))])
    path = Captures(home, "tiny").database.path
    size, journal = path.stat().st_size, path.with_name(f"{path.name}-journal")
    journal.symlink_to("no/such/folder")
    expired = expire_traffic(home, [])
    assert (expired.captures, expired.problems) == ({"tiny": 5}, ())
    assert journal.is_symlink()
    assert path.stat().st_size < size - 20_000
    assert (holders_of("too old"), len(holders_of("kept"))) == ([], 1)


def test_status_reports_a_loss_while_dagster_has_no_room(bench, capsys, monkeypatch):
    def without_room(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    bench.recipe({"serve.capture": True})
    note_loss(Home.from_environment(), "tiny", 3, "the disk is full", has_resumed=False)
    monkeypatch.setattr(instance, "open_instance", without_room)
    code, report = xtrain_json(capsys, "status", "tiny")
    (tiny,) = report["recipes"]
    assert (code, tiny["traffic"]["lost"]["requests"], tiny["sensor_on"]) == (0, 3, None)
    assert report["dagster_problem"].endswith("The disk is full.")


def test_a_prompt_stays_text_on_its_page_and_can_be_erased_from_it():
    attack = '</td></tr>\n<tr data-at="9999999999"><script>alert(1)</script>'
    page = page_of([capture(attack), capture("harmless")])
    assert ("<script>" in page.read_text(), page.read_text().count("<tr data-at")) == (False, 2)
    files = ShadowFiles(Home.from_environment(), "tiny")
    assert files.erase(lambda line: "alert" in line, dry_run=False) == [page]
    assert ("alert" in page.read_text(), "harmless" in page.read_text()) == (False, True)


def test_only_the_newest_captures_are_read_and_each_prompt_counts_once(monkeypatch):
    monkeypatch.setattr(recent, "PAGE_ROWS", 4)
    monkeypatch.setattr(recent, "MOST_READ", 12)
    prompts = ["beyond reach", "a", "b", *["ping"] * 7, "PING ", "c"]
    captured([*map(capture, prompts), capture("another release's", release=2)])
    captures = Captures(Home.from_environment(), "tiny")
    with captures.database.transaction() as connection:
        connection.execute("UPDATE captures SET record = CAST(x'ff' AS TEXT) WHERE number = 3")
    found = recent.Recent(captures, EVER, release=1)
    assert [each.messages[0]["content"] for each in found] == ["c", "PING ", "a"]
    assert found.damaged == 1
