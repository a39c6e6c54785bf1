"""An excluded row stays out when it comes back as feedback, and a purge erases it from traffic."""

from datetime import UTC, datetime

import pytest

from tests.pipeline.erasure.test_erasure import LISTED, SECRET, entry_for, forget, holders
from tests.product import TRAIN
from tests.stages.data.rig import Shards, assistant, prose, qa, system, user
from tests.stages.data.said import MIXED, NAME, give, log_of
from tests.tiny import write_jsonl
from xtrain_dagster.base.home import Home
from xtrain_dagster.pipeline.erasure.purge import purge_excluded
from xtrain_dagster.traffic.captures import Capture, Captures

ID = f"chatcmpl-{'0f' * 16}"


@pytest.fixture(autouse=True)
def _rows(bench):
    write_jsonl(bench.data / "a.jsonl", TRAIN[:20])


def capture(*asked):
    Captures(Home.from_environment(), "tiny").add(
        Capture(
            id=completion,
            at=datetime.now(UTC),
            release=1,
            route="chat",
            messages=[user(prompt)],
            answer=assistant("card"),
            seconds=0.1,
        )
        for completion, prompt in asked
    )


def captured():
    return {each.id for each in Captures(Home.from_environment(), "tiny").newest_first()}


def purge(bench, **options):
    invocation = bench.invocation(MIXED | LISTED)
    return purge_excluded(invocation.home, [invocation.file], **options)


def test_an_excluded_row_stays_out_whatever_the_feedback_on_its_prompt_says(bench):
    rows = [qa("my pin?", "pin"), qa(SECRET, "card")]
    write_jsonl(bench.data / "b.jsonl", rows)
    forget(bench, *map(entry_for, rows))
    chat = [user(SECRET), assistant("card")]
    give(bench, *((f"c{n}", "My PIN?", "a", f"label {n}") for n in range(12)))
    give(bench, *((f"d{n}", [*chat, user(prose(n))], "a", "b") for n in range(12)))
    give(bench, ("e", "something else", "a", "b"))
    fates = Shards(bench, MIXED | LISTED).fates
    assert [fates.get((NAME, line)) for line in range(1, 26)] == [*24 * ["excluded"], None]
    assert holders("Quixberg") == ["traffic/tiny/feedback.sqlite"]


@pytest.mark.parametrize("is_rated", [True, False])
def test_a_completions_id_erases_its_prompt_from_all_traffic(bench, is_rated):
    others = [(f"other{n}", prose(n)) for n in range(70)]
    capture(*others[:30], (ID, SECRET), ("again", SECRET.upper()), *others[30:])
    give(bench, *((name, prompt, "a", "tool") for name, prompt in others[:30]))
    give(bench, *[(ID, SECRET, "card", "atm")] * is_rated, ("bad", SECRET, "pin", False))
    give(bench, ("chat", [user(SECRET), assistant("card"), user("and now?")], "a", "b"))
    give(bench, *((name, prompt, "a", "tool") for name, prompt in others[30:]))
    folder = log_of(bench).database.path.parent
    (folder / "shadow").mkdir()
    lines = [f'<tr data-at="9999999999">{text}</tr>' for text in (SECRET, "it stays")]
    (folder / "shadow" / "9999999999-page.html").write_text("\n".join(lines))
    (folder / "stray.csv").write_text(f"prompt\n{SECRET}\n")
    Shards(bench, MIXED)
    forget(bench, f"{ID}  # asked on Monday")

    before = holders("Quixberg")
    assert log_of(bench).database.path in purge(bench, dry_run=True).paths
    assert holders("Quixberg") == before
    purge(bench)
    assert holders("Quixberg") == []
    assert captured() == {each.id for _, each in log_of(bench).entries()} == {*dict(others)}
    assert (folder / "shadow" / "9999999999-page.html").read_text() == lines[1]

    give(bench, ("later", SECRET, "card", "pin"))
    shards = Shards(bench, MIXED | LISTED | {"data.labels": "auto"})
    assert len(shards.train) == 90
    assert shards.metrics["dropped"] == {"excluded": 3 + is_rated}


def test_a_fixed_question_does_not_take_the_other_requests_with_it(bench):
    def asked(ticket):
        return [system(ticket), user("Which team should take this ticket?")]

    give(bench, *((f"c{n}", asked(prose(n)), "a", "b") for n in range(15)))
    give(bench, (ID, asked(SECRET), "a", "b"))
    forget(bench, ID)
    purge(bench)
    assert holders("Quixberg") == []
    assert len([*log_of(bench).entries()]) == 15
