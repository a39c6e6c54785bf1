"""Which names the docs show to users."""

import re

from tests.paths import ROOT

FOR_DEVELOPERS = {"architecture.md", "development.md"}
CODE = re.compile(r"^```.*?^```|`[^`\n]+`", re.MULTILINE | re.DOTALL)


def words(text):
    """An option is `--accept-data` in a command, and `accept_data` in Python."""
    return set(re.findall(r"\w+", re.sub(r"(?<=\w)-(?=\w)", "_", text)))


def words_in_code(markdown):
    return words(" ".join(CODE.findall(markdown)))


def user_docs():
    pages = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
    return "\n".join(page.read_text() for page in pages if page.name not in FOR_DEVELOPERS)


def upgrade_steps():
    """Of the newest version."""
    newest = (ROOT / "CHANGELOG.md").read_text().split("\n## ")[1]
    return newest.partition("### Upgrading")[2]
