import shutil
from datetime import UTC, datetime

import pytest

from tests.stages.evaluate.scoring import marks, task, verdict
from xtrain_dagster.stages.data.eval_sets.items import Item
from xtrain_dagster.stages.evaluate.pages import HTML, write_pages
from xtrain_dagster.stages.evaluate.report import PastRelease
from xtrain_dagster.store.entry import PAGE

MARKUP = (
    '</td><img src=x onerror="document.title=1"><script>document.title=1</script> | **{{ 7 }}**'
)


@pytest.fixture
def folder(tmp_path):
    name = "<i>intent</i>"
    items = [Item(task=name, id=str(n), prompt=MARKUP, text="", reference="yes") for n in range(20)]
    old = marks([100.0] * 20, answers=["yes"] * 20)
    new = marks([0.0] * 8 + [100.0] * 12, answers=["<b>no</b>"] * 8 + ["yes"] * 12)
    rivals = {"live": {name: old}, "baseline": {name: new}}
    report = verdict([task(name, 20)], {name: new}, items={name: items}, **rivals)
    past = [
        PastRelease(number=n, created_at=datetime.now(UTC), scores={name: 90.0 + 5 * n})
        for n in (1, 2)
    ]
    write_pages(report.model_copy(update={"recipe": "support", "trend": tuple(past)}), tmp_path)
    return tmp_path


def test_the_assets_page_has_the_scores_the_trend_and_both_answers_as_text(folder):
    from markdown_it import MarkdownIt

    page = MarkdownIt("commonmark").enable("table").render((folder / PAGE).read_text())
    for shown in ("Refused", "-40.0 points", "<td>95.0</td>", "<td>&lt;b&gt;no&lt;/b&gt;</td>"):
        assert shown in page
    assert not any(tag in page for tag in ("<img", "<script", "<i>", "<strong>"))


def test_the_report_holds_no_markup_of_the_users(folder):
    page = (folder / HTML).read_text()
    assert page.count("&lt;b&gt;no&lt;/b&gt;") == 8
    assert not any(tag in page for tag in ("<img", "<script", "<i>"))


@pytest.mark.browser
def test_in_a_browser_a_row_that_holds_html_shows_as_text(folder):
    from playwright.sync_api import sync_playwright

    quiet = ["--disable-background-networking", "--disable-component-update", "--disable-quic"]
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=quiet)
        page = browser.new_page()
        page.goto((folder / HTML).as_uri())
        cells = page.locator(".flips tr").nth(1).locator("td").all_inner_texts()
        assert cells == [MARKUP, "yes", "yes", "<b>no</b>"]
        assert page.title() == "Refused: support"
        assert "60.0 against 100.0 for the live release" in page.inner_text("#reasons")
        assert page.locator(".trend circle").count() == 3
        browser.close()
