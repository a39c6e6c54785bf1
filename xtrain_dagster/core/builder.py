"""Working out each stage's key, and looking it up in the store or building it."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path

from xtrain_dagster.base.errors import GateRefusedError, UsageError
from xtrain_dagster.base.origin import current_origin
from xtrain_dagster.core.forcing import ForcedStore
from xtrain_dagster.core.graph import Graph
from xtrain_dagster.core.invocation import Invocation
from xtrain_dagster.core.last_used import note_begun, note_used
from xtrain_dagster.core.stage import AnyJob, Execute, Job, Pins, Stage
from xtrain_dagster.store.entry import Entry, Ingredients, Output


class Builder:
    def __init__(
        self,
        graph: Graph,
        invocation: Invocation,
        targets: Iterable[str] = (),
        force: Iterable[str] = (),
        *,
        pins: Mapping[str, Pins] = {},
        entries: Mapping[str, Entry] = {},
    ) -> None:
        """Pin all that `targets` need, before anything is built.

        The `pins` and `entries` that are given are taken as they are.
        """
        self.graph, self.invocation, self.force = graph, invocation, set(force)
        self.pins = {
            stage.name: pins.get(stage.name) or stage.pin(invocation)
            for stage in graph.lineage(targets)
            if not stage.skip(invocation.recipe)
        } | dict(pins)
        self.entries = dict(entries)
        self.given = set(entries)
        self.obtained: set[str] = set()
        self.repaired: set[str] = set()
        """The stages whose stored result was damaged, and was built again."""

    def lineage(self, names: Iterable[str]) -> list[Stage[Pins]]:
        """These stages and all that they need, without those that the recipe skips."""
        return [stage for stage in self.graph.lineage(names) if stage.name in self.pins]

    def ingredients(self, stage: Stage[Pins]) -> Ingredients | None:
        """What decides the stage's key, or None while one of its inputs is missing."""
        inputs = {}
        for source in self._sources(stage, awaited=False):
            if (entry := self.find(source)) is None:
                return None
            inputs[source.name] = entry.identity
        return Ingredients(
            version=stage.version,
            settings=stage.settings(self.invocation.recipe),
            pinned=self.pins[stage.name].content(),
            inputs=inputs,
        )

    def find(self, stage: Stage[Pins]) -> Entry | None:
        """The entry under this run's key for the stage, never just the latest."""
        if stage.name not in self.entries:
            ingredients = self.ingredients(stage)
            entry = ingredients and self.invocation.store.get(stage.name, ingredients.key)
            if not entry:
                return None
            self.entries[stage.name] = entry
        return self.entries[stage.name]

    def existing(self, stage: Stage[Pins]) -> Entry:
        """As `find`, with an error that names the first stage that is missing."""
        if entry := self.find(stage):
            return entry
        earlier = (each for each in self.lineage([stage.name]) if not each.internal)
        missing = next((each for each in earlier if not self.find(each)), stage)
        command = f"xtrain run {self.invocation.file.name} --to {stage.name}"
        remedy = f"Materialize it first, or run: {command}"
        if self._is_damaged(missing):
            error = GateRefusedError if missing.judges else UsageError
            raise error(f"The stored {missing.name} is damaged. {remedy}")
        raise UsageError(
            f"{missing.name} has not been built for this recipe and its data as they are now. "
            + remedy
        )

    def inputs(self, stage: Stage[Pins], execute: Execute) -> dict[str, Entry]:
        """What a stage reads. Only an internal stage is built on the way."""
        return {
            each.name: self.obtain(each, execute)[0] if each.internal else self.existing(each)
            for each in self._sources(stage)
        }

    def job(self, stage: Stage[Pins], inputs: Mapping[str, Entry], key: str, out: Path) -> AnyJob:
        invocation = self.invocation
        if stage.name in self.force:
            store = ForcedStore(invocation.store.root, out.stat().st_mtime_ns)
            invocation = replace(invocation, store=store)
        metrics = {name: self.graph[name].metrics for name in inputs}
        return Job(invocation, self.pins[stage.name], stage.inputs(inputs), key, out, metrics)

    def obtain(self, stage: Stage[Pins], execute: Execute) -> tuple[Entry, bool]:
        """The stage's entry, and whether this call built it."""
        name, home, recipe = stage.name, self.invocation.home, self.invocation.file.name
        if name in self.given or (stage.internal and name in self.obtained):
            return self.entries[name], False
        inputs = self.inputs(stage, execute)
        ingredients = self.ingredients(stage)
        assert ingredients is not None, "every input has just been found"
        built = False

        def build(out: Path) -> Output:
            nonlocal built
            built = True
            job = self.job(stage, inputs, ingredients.key, out)
            if self._is_damaged(stage):
                self.repaired.add(name)
            note_begun(home, recipe, name, ingredients.key)
            origin = current_origin(self.invocation.device)
            return execute(stage, job).model_copy(update={"origin": origin})

        entry = self.invocation.store.obtain(name, ingredients, build, force=name in self.force)
        self.force.discard(name)
        self.entries[name] = entry
        self.obtained.add(name)
        note_used(home, recipe, name, ingredients.key)
        return entry, built

    def _sources(self, stage: Stage[Pins], *, awaited: bool = True) -> list[Stage[Pins]]:
        names = self.graph.needs(stage, awaited=awaited)
        return [self.graph[name] for name in names if name in self.pins or name in self.given]

    def _is_damaged(self, stage: Stage[Pins]) -> bool:
        ingredients = self.ingredients(stage)
        return bool(ingredients and self.invocation.store.is_damaged(stage.name, ingredients.key))
