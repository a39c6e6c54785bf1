"""Slack's answers to an incoming webhook, by its changelog of 17 May 2016."""

import json
import os
from contextlib import contextmanager

import pytest

from tests.product import xtrain_json
from tests.stages.data.servers import serving
from xtrain_dagster.base import retrying
from xtrain_dagster.base.home import Home
from xtrain_dagster.cli.status import status as print_status
from xtrain_dagster.pipeline.automation.alerts import alert, deliver, unsent
from xtrain_dagster.recipe.automation import Automation


@pytest.fixture
def slack(monkeypatch, waits):
    @contextmanager
    def answering(*replies):
        left, posted = [*replies], []

        def answer(request):
            if request.body:
                posted.append(json.loads(request.body)["text"].split()[0])
            return left.pop(0) if left else (200, b"ok", {})

        with serving(answer) as address:
            monkeypatch.setenv("HOOK", f"{address}/services/s3cret")
            monkeypatch.setenv("NO_PROXY", "127.0.0.1")
            yield posted

    return answering


def tell(*texts):
    home = Home.from_environment()
    for text in texts:
        alert(home, Automation(webhook_env="HOOK"), text, "/", print)
    deliver(home, print)
    return unsent(home)


@pytest.mark.parametrize(
    ("code", "reason"),
    [
        (400, "invalid_payload"),
        (403, "action_prohibited"),
        (404, "channel_not_found"),
        (410, "channel_is_archived"),
    ],
)
def test_a_refused_alert_is_not_repeated_and_holds_up_no_other(slack, code, reason):
    with slack((code, reason.encode(), {})) as posted:
        (kept,) = tell("first", "second")
    assert posted == ["first", "second"]
    assert (kept.refused, kept.problem) == (True, f"the address in HOOK answered {code} {reason}")


def test_status_shows_a_refusal_for_a_week(slack, bench, capsys):
    bench.recipe()
    with slack((410, b"channel_is_archived", {})):
        tell("tiny: release 2 is live.")
    capsys.readouterr()
    problem = "the address in HOOK answered 410 channel_is_archived"
    assert xtrain_json(capsys, "status", "tiny")[1]["unsent_alerts"] == [
        {"headline": "tiny: release 2 is live.", "refused": True, "problem": problem}
    ]
    print_status(["tiny"])
    assert f"Alerts refused: 1, because {problem}" in capsys.readouterr().out
    os.utime(*(bench.folder / "home" / "outbox").glob("*.json"), (1, 1))
    assert tell() == []


def test_an_alert_that_meets_a_fault_keeps_its_turn(slack):
    with slack(*[(500, b"rollup_error", {})] * 2) as posted:
        assert tell("first", "second") == []
    assert posted == ["first", "first", "first", "second"]


def test_no_process_posts_before_the_time_that_slack_asks_for(slack):
    with slack((429, b"rate_limited", {"Retry-After": 30})) as posted:
        tell("first")
        retrying._not_before.clear()  # as in another process
        assert [each.refused for each in tell("second")] == [False, False]
    assert posted == ["first"]


def test_a_redirect_which_drops_the_text_is_no_delivery(slack):
    with slack((302, b"", {"Location": "/sign-in"})):
        assert [each.refused for each in tell("first")] == [True]


def test_an_alert_of_format_1_is_delivered(slack):
    (outbox := Home.from_environment().root / "outbox").mkdir(parents=True)
    (outbox / "1.json").write_text('{"format": 1, "variable": "HOOK", "text": "old"}')
    with slack() as posted:
        assert (tell(), posted) == ([], ["old"])
