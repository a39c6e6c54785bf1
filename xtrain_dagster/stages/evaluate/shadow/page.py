"""The page of the changed prompts, which is the only place that quotes them."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import jinja2
from markupsafe import Markup, escape

from xtrain_dagster.base.files import write_atomically
from xtrain_dagster.personal_data.redactor import Redactor
from xtrain_dagster.stages.data.wording import said
from xtrain_dagster.stages.evaluate.gate import shortened
from xtrain_dagster.stages.evaluate.shadow.sample import clients_turns
from xtrain_dagster.stages.evaluate.shadow_figures import Change, Shadow
from xtrain_dagster.stages.evaluate.shadow_tables import feedback_text
from xtrain_dagster.traffic.captures import Capture


class Changed(NamedTuple):
    change: Change
    capture: Capture
    before: str
    after: str


def write_page(
    path: Path, shadow: Shadow, changed: Sequence[Changed], redactors: Sequence[Redactor]
) -> None:
    """A prompt may have been captured before the recipe began to redact."""

    def quote(text: str) -> Markup:
        for redactor in redactors:
            text = redactor.text(text)
        # Expiry and erasure take out a request by its line.
        return Markup("&#10;").join(map(escape, shortened(text).splitlines()))

    pages = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
    )
    pages.globals |= {f.__name__: f for f in (quote, said, clients_turns, feedback_text)}
    html = pages.get_template("page.html").render(shadow=shadow, changed=changed)
    write_atomically(path, html.encode(errors="replace"))
