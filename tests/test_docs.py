"""The docs name only files and headings that exist."""

import re

import pytest

from tests.paths import ROOT

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]


def test_each_file_and_folder_on_the_architecture_page_exists():
    folders = [ROOT / name for name in ("xtrain_dagster", "assets", "resources", "tests")]
    paths = [path.as_posix() for folder in folders for path in [folder, *folder.rglob("*")]]
    named = re.findall(r"[\w/]+(?:\.py|/(?=`))", (ROOT / "docs" / "architecture.md").read_text())
    assert len(named) > 50
    assert [n for n in named if not any(p.endswith(f"/{n.rstrip('/')}") for p in paths)] == []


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
