"""The docs name only files and headings that exist."""

import re

import pytest

from tests.paths import ROOT

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]


def test_each_file_on_the_architecture_page_exists():
    page = (ROOT / "docs" / "architecture.md").read_text()
    named = [
        ROOT / "xtrain_dagster" / folder / (name if name.endswith("/") else f"{name}.py")
        for folder, files in re.findall(r"^\| `(\S+/)` \|(.+)", page, re.MULTILINE)
        for name in re.findall("`(.+?)`", files)
    ]
    tables = re.findall(r"`(\S+\.py)` \|$", page, re.MULTILINE)
    named += [ROOT / "xtrain_dagster" / name for name in tables]
    assert len(named) > 100
    assert [path for path in named if not path.exists()] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_each_link_leads_to_a_file_and_a_heading(page):
    broken = []
    for link in re.findall(r"\]\((?!\w+:)([^)\s]+)\)", page.read_text()):
        name, _, anchor = link.partition("#")
        target = page.parent / name if name else page
        if not target.exists() or (anchor and anchor not in _anchors(target)):
            broken.append(link)
    assert broken == []


def _anchors(page):
    headings = re.findall(r"^#+ (.+)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings}
