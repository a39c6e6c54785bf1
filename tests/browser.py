"""`xtrain up`, open in Chromium."""

import re
import shutil
from contextlib import contextmanager

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.daemon import Up

QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-quic"]


@contextmanager
def ui(folder):
    chromium = shutil.which("chromium") or pytest.skip("chromium is not on PATH")
    with Up(folder) as up, sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=QUIET)
        size = {"width": 1700, "height": 1100}
        page = browser.new_page(base_url=f"http://127.0.0.1:{up.port}", viewport=size)
        page.route(re.compile(r"^https?://(?!127\.0\.0\.1)"), lambda route: route.abort())
        page.set_default_timeout(90_000)
        expect.set_options(timeout=90_000)
        try:
            yield page, up
        finally:
            page.screenshot(path=folder / "last.png")
