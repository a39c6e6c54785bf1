"""A page from another loopback origin, in Chromium, against the real servers."""

import json
import re
import shutil
from contextlib import contextmanager

import httpx2
import pytest
from playwright.sync_api import expect, sync_playwright

from tests.apps.serving.serving import serving
from tests.browser import QUIET
from tests.daemon import Up, listening_ports, runs
from tests.product import TEST
from tests.stages.publish.stand_in import StandIn
from tests.waiting import wait_for
from xtrain_dagster.guard.variables import API_KEY, API_TOKEN

pytestmark = pytest.mark.browser
LAUNCH = """mutation { launchRun(executionParams: {selector: {
    repositoryLocationName: "xtrain", repositoryName: "__repository__", jobName: "tiny_pipeline",
    assetSelection: [{path: ["tiny", "source_rows"]}], assetCheckSelection: []
}}) { __typename } }"""
POST = """([url, body]) => fetch(url, {
    method: "POST", mode: "no-cors", credentials: "include", body}).then(() => {}, () => {})"""
IMAGE = """url => new Promise(done => {
    const image = new Image(); image.onload = image.onerror = () => done(); image.src = url })"""
SOCKET = """url => new Promise(done => {
    const socket = new WebSocket(url, "graphql-ws");
    socket.onopen = () => done(true); socket.onerror = () => done(false) })"""


class Elsewhere(StandIn):
    def answer(self, request):
        return 200, b"<title>Elsewhere</title>", {"Content-Type": "text/html"}


@contextmanager
def two_tabs():
    """One for the operator, and one that shows a page from another port. They share cookies."""
    chromium = shutil.which("chromium") or pytest.skip("chromium is not on PATH")
    with Elsewhere() as elsewhere, sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=QUIET)
        context = browser.new_context(viewport={"width": 1700, "height": 1100})
        context.route(re.compile(r"^https?://(?!127\.0\.0\.1)"), lambda route: route.abort())
        context.set_default_timeout(90_000)
        expect.set_options(timeout=90_000)
        other = context.new_page()
        other.goto(elsewhere.address)
        yield context.new_page(), other


def status_of(page, script, url, *body):
    """What the server answered, as the browser's network log has it."""
    session, statuses = page.context.new_cdp_session(page), []
    session.on("Network.responseReceivedExtraInfo", lambda e: statuses.append(e["statusCode"]))
    session.send("Network.enable")
    page.evaluate(script, [url, *body] if body else url)
    wait_for(lambda: page.wait_for_timeout(50) or statuses, 30)
    session.detach()
    return statuses[-1]


@pytest.mark.parametrize("token", ["", "the operator's token"], ids=["no token", "token"])
def test_the_ui_launches_a_run_and_another_page_cannot(bench, monkeypatch, token):
    monkeypatch.setenv(API_TOKEN, token)
    bench.recipe()
    with Up(bench.folder) as up, two_tabs() as (page, other):
        ui = f"http://127.0.0.1:{up.port}"
        in_url = str(httpx2.URL(f"{ui}/graphql", params={"query": LAUNCH}))
        socket = f"ws://127.0.0.1:{up.port}/graphql"
        page.goto(other.url)  # as an alert's link is followed
        page.evaluate("url => { location = url }", f"{ui}/assets/tiny/source_rows")
        if token:
            for given in ("wrong", token):
                page.get_by_label(API_TOKEN).fill(given)
                page.get_by_role("button", name="Sign in").click()
                if given != token:
                    expect(page.get_by_role("alert")).to_have_text("That is not the token.")
        button = page.get_by_role("button", name="Materialize").first
        expect(button).to_be_enabled()

        assert listening_ports(up.process.pid) == {up.port}
        assert status_of(other, POST, in_url, "") == 403
        assert status_of(other, IMAGE, in_url) == 405
        assert (other.evaluate(SOCKET, socket), page.evaluate(SOCKET, socket)) == (False, True)
        with other.expect_navigation() as navigation:
            other.evaluate("url => { location = url }", in_url)
        assert navigation.value.status == 405
        assert runs() == []

        assert status_of(other, POST, in_url, "") == 200, "the same request, from the UI's origin"
        (first,) = runs()
        button.click()
        (run,) = wait_for(lambda: [r for r in runs() if r.run_id != first.run_id])
        page.goto(f"{ui}/runs/{run.run_id}")
        expect(page.get_by_text("RUN_ENQUEUED").first).to_be_visible()  # It came by websocket.


@pytest.mark.parametrize("key", ["", "the callers' key"], ids=["no key", "key"])
def test_another_page_cannot_call_the_model_on_either_port(released, monkeypatch, tmp_path, key):
    monkeypatch.setenv(API_KEY, key)
    question = {"model": "tiny", "messages": [{"role": "user", "content": TEST[0]["prompt"]}]}
    with serving(tmp_path / "log") as served, two_tabs() as (_, other):
        public = served.client.base_url.port
        (private,) = listening_ports(served.process.pid) - {public}
        for port, status in ((public, 403), (private, 401)):
            url = f"http://127.0.0.1:{port}/v1/chat/completions"
            assert status_of(other, POST, url, json.dumps(question)) == status
        reply = served.client.with_options(api_key=key or "-").chat.completions.create(**question)
        assert reply.choices[0].message.content == TEST[0]["completion"]
