"""A wait that is too long for a run, through a real worker to the run that follows."""

from datetime import UTC, datetime, timedelta

import pytest

from tests.product import gated_recipe
from tests.stages.data.servers import serving
from xtrain_dagster import run
from xtrain_dagster.base.home import Home
from xtrain_dagster.pipeline.automation.attempt import Attempts
from xtrain_dagster.pipeline.automation.due import follow_up_at


@pytest.mark.faults
def test_a_retry_comes_after_the_wait_and_the_home_holds_no_signature(bench):
    # The run looks at the file twice before its worker does.
    answers = [(200, b"{}", {"ETag": f'"{"0" * 32}"'})] * 2
    with serving(lambda _: answers.pop() if answers else (503, b"", {"Retry-After": 7200})) as url:
        outcome = run(gated_recipe(bench, {"data.path": f"{url}/rows.jsonl?sig=MARKED"}))
    assert "Cannot read" in outcome.error
    home = Home.from_environment()
    last = Attempts(home, "tiny").last(whole=True).model_copy(update={"origin": "automation"})
    wait = follow_up_at(last, last.automation) - datetime.now(UTC)
    assert timedelta(minutes=119) < wait <= timedelta(minutes=120)
    files = [path for path in home.root.rglob("*") if path.is_file()]
    assert [path for path in files if b"MARKED" in path.read_bytes()] == []
