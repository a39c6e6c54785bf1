"""Stages in the order they run, and which of them needs which."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property

from xtrain_dagster.base.errors import UsageError
from xtrain_dagster.base.hashing import hash_value
from xtrain_dagster.core.inputs import Awaited, AwaitedIfAny
from xtrain_dagster.core.stage import Pins, Stage
from xtrain_dagster.recipe.fields import flatten
from xtrain_dagster.recipe.schema import Recipe


class Graph:
    def __init__(self, table: Mapping[str, Stage[Pins]]) -> None:
        self.table = table

    @cached_property
    def stages(self) -> dict[str, Stage[Pins]]:
        return dict(self.table)

    def __getitem__(self, name: str) -> Stage[Pins]:
        return self.stages[name]

    def __iter__(self) -> Iterator[Stage[Pins]]:
        return iter(self.stages.values())

    @property
    def assets(self) -> list[Stage[Pins]]:
        return [stage for stage in self if not stage.internal]

    def assets_of(self, recipe: Recipe) -> list[Stage[Pins]]:
        return [stage for stage in self.assets if stage.is_part_of(recipe)]

    @property
    def last(self) -> Stage[Pins]:
        return [*self][-1]

    def needs(self, stage: Stage[Pins], *, awaited: bool = True) -> list[str]:
        """The stages that it reads. Those that are only `awaited` do not enter its key."""
        if stage.records_run:
            earlier = [*self][: [*self.stages].index(stage.name)]
            return [each.name for each in earlier if each.in_receipt]
        declared = stage.inputs.declared()
        unkeyed = () if awaited else (Awaited, AwaitedIfAny)
        return [name for name, kind in declared.items() if kind not in unkeyed]

    def lineage(self, names: Iterable[str], *, awaited: bool = True) -> list[Stage[Pins]]:
        """These stages and all that they need, in the order they run."""
        needed = set(names)
        for stage in reversed([*self]):
            if stage.name in needed:
                needed.update(self.needs(stage, awaited=awaited))
        return [stage for stage in self if stage.name in needed]

    def check_of(self, name: str) -> Stage[Pins] | None:
        return next((stage for stage in self if stage.checks == name), None)

    def with_checks(self, names: Sequence[str]) -> list[str]:
        return [*names, *(stage.name for stage in self if stage.checks in names)]

    def asset_inputs(self, stage: Stage[Pins]) -> list[str]:
        """The assets that a stage reads, directly or through internal stages.

        An optional one that it only awaits is among them, since no other leads to it.
        """
        names: list[str] = []
        keyed = self.needs(stage, awaited=False)
        for source in (self[name] for name in self.needs(stage)):
            if (source.name in keyed or source.optional) and not source.checks:
                names += self.asset_inputs(source) if source.internal else [source.name]
        return list(dict.fromkeys(names))

    def code_version(self, stage: Stage[Pins], recipe: Recipe) -> str:
        """Dagster does not pass staleness down the graph, so this covers all earlier stages too."""
        stages = [s for s in self.lineage([stage.name], awaited=False) if s.is_part_of(recipe)]
        fields = [field for each in stages for field in each.stale_after]
        return hash_value([settings_hash(stages, recipe), flatten(recipe, fields)])[:12]

    def check_names(self, names: Iterable[str], *, internal_too: bool = False) -> None:
        known = [stage.name for stage in self.assets]
        for name in names:
            if name not in (self.stages if internal_too else known):
                raise UsageError(f"{name} is not a stage. The stages are {', '.join(known)}.")


def settings_hash(stages: Iterable[Stage[Pins]], recipe: Recipe) -> str:
    return hash_value([(stage.name, stage.version, stage.settings(recipe)) for stage in stages])
