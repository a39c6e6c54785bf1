"""Asking a scripted endpoint, with no recipe and no stage around it."""

from dataclasses import dataclass, field
from pathlib import Path
from types import SimpleNamespace

from xtrain_dagster.core.stage import Silence
from xtrain_dagster.inference.endpoints import Endpoints
from xtrain_dagster.recipe.teacher import AskedModel
from xtrain_dagster.stages.asking.pins import PinnedModel
from xtrain_dagster.stages.asking.request import Request
from xtrain_dagster.stages.asking.respondent import Respondent
from xtrain_dagster.store.store import Store


def request(prompt, **fields):
    return Request(({"role": "user", "content": prompt},), **{"about": (f"id-{prompt}",), **fields})


def numbered(count):
    return [request(f"q{n}") for n in range(count)]


@dataclass
class Asker(Silence):
    """Each call is a run of its own, unless it is given `endpoints`."""

    folder: Path
    lines: list = field(default_factory=list)

    def log(self, message):
        self.lines.append(message)

    @property
    def store(self):
        return Store(self.folder / "store")

    def respondent(
        self, server, *, endpoints=None, store=None, retry_failed=False, field="teacher", **spec
    ):
        model = PinnedModel(field=field, spec=AskedModel(**server.section | spec), local=None)
        run = SimpleNamespace(
            store=store or self.store, endpoints=endpoints or Endpoints(), redactor=None
        )
        return Respondent(model, run, self, retry_failed=retry_failed)

    def ask(self, server, requests, **options):
        with self.respondent(server, **options) as self.last:
            return list(self.last.ask(requests, len(requests), "asking"))
