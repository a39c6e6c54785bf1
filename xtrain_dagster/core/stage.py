"""A stage: a plain function from typed inputs to a folder, and what decides when it runs."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from pkgutil import resolve_name
from typing import Generic, Literal, Protocol, TypeVar, cast

from pydantic import JsonValue

from xtrain_dagster.base.record import Record
from xtrain_dagster.core.inputs import Inputs
from xtrain_dagster.core.invocation import Invocation
from xtrain_dagster.recipe.fields import flatten, is_under
from xtrain_dagster.recipe.schema import Recipe
from xtrain_dagster.releases.release import Parent, Reference, Role
from xtrain_dagster.store.entry import Metrics, Output

Placement = Literal["inline", "worker", "device"]
"""In the run's own process (no torch); in a worker; or in a worker that leases the device."""


class Pins(Record):
    """The outside world as a stage saw it when the run began: file hashes, commits, the device."""

    def content(self) -> dict[str, JsonValue]:
        """What enters the key. `xtrain plan` shows these names, so word them for users."""
        return {}


PinsT = TypeVar("PinsT", bound=Pins, covariant=True)
InputsT = TypeVar("InputsT", bound=Inputs, covariant=True)


class Reporter(Protocol):
    """A stage's voice in the terminal and in the Dagster run. Calls are cheap."""

    def log(self, message: str) -> None: ...

    def progress(self, done: int, total: int | None, note: str = "") -> None: ...


class Silence:
    """A Reporter for work that nobody watches."""

    def log(self, message: str) -> None: ...

    def progress(self, done: int, total: int | None, note: str = "") -> None: ...


@dataclass(frozen=True)
class Job(Generic[PinsT, InputsT]):
    """One build of one stage. It is pickled on its way to a worker."""

    invocation: Invocation
    pins: PinsT
    inputs: InputsT
    key: str
    out: Path
    """The empty folder to fill."""
    input_metrics: Mapping[str, type[Metrics]] = field(default_factory=dict)
    """The class of each input's metrics, for a stage that reads stages it does not know."""
    references: tuple[Reference, ...] = ()
    """The releases that the stage `consults`."""
    override_reason: str | None = None
    """For a stage after a gate that refused, why an operator let the weights through."""
    parent: Parent | None = None
    """From training on, the release that a warm start continues from."""

    @property
    def recipe(self) -> Recipe:
        return self.invocation.recipe


AnyJob = Job[Pins, Inputs]


@dataclass(frozen=True, kw_only=True)
class Stage(Generic[PinsT]):
    name: str
    description: str
    version: int
    """Raise it when the same ingredients would now give a different result."""
    build: str
    """`module:function`, from (Job, Reporter) to Output. Imported only when it has to run."""
    pin: Callable[[Invocation], PinsT] = lambda _: cast(PinsT, Pins())
    """Refuses what cannot work and freezes what the recipe names, before any stage is built.

    Every run calls it, also one with nothing to do, so it is quick and imports no torch.
    """
    inputs: type[Inputs] = Inputs
    metrics: type[Metrics] = Metrics
    """It gives the stage's headline, and decides which of its figures a receipt holds."""
    reads: tuple[str, ...] = ()
    """The recipe fields and sections that enter the key."""
    ignores: tuple[str, ...] = ()
    """Fields under `reads` that do not: paths, whose content is pinned instead, for example."""
    stale_after: tuple[str, ...] = ()
    """Fields that enter the key only through the pins. The UI cannot afford to pin, so it shows
    the stage as stale when one of these changes."""
    placement: Callable[[Recipe], Placement] = lambda _: "inline"
    all_cards: bool = False
    """On the `device`, it takes all the cards that the recipe has on one node, and not just one."""
    needs_torch: bool = True
    """Whether to load torch ahead for a `worker`. On the `device` that is always done."""
    libraries: tuple[str, ...] = ()
    """Slow modules that `build` imports as it goes. They are loaded while earlier stages run."""
    chosen_libraries: Callable[[Recipe], tuple[str, ...]] = lambda _: ()
    """More of them, which only some recipes need."""
    estimates: tuple[str, ...] = ()
    """For `xtrain plan`: each a `module:function`, from the run's Builder to the `Share`s that a
    build would still ask of a teacher or a judge. It asks nothing, and imports no torch."""
    skip: Callable[[Recipe], str | None] = lambda _: None
    """Why this recipe turns the stage off, if it does."""
    optional: bool = False
    """A recipe that skips it does not have it at all: no asset, and no line in a plan or a run."""
    internal: bool = False
    """It has no asset, and is built by the first stage that needs it."""
    copy: tuple[str, str] | None = None
    """A file of its result, and the recipe field that says where a copy of it goes."""

    leads_to_training: bool = False
    """Training is likely to follow its build, so the run first checks that the disk has room."""
    trains: bool = False
    """It makes the checkpoint: it takes all the recipe's devices, and may start from a release."""
    judges: str | None = None
    """For a gate, the stage whose weights it passes or refuses. It may be the gate itself."""
    checks: str | None = None
    """For a check of the data, the stage on whose asset it shows."""
    consults: tuple[Role, ...] = ()
    """The earlier releases that it looks at."""
    takes_from: Callable[[Reference], JsonValue] = lambda _: None
    """What enters its key of each."""
    serves: Literal["weights", "bundle"] | None = None
    """The part of what a release serves that it makes."""
    quotes_rows: bool = False
    """Its reports or pages may quote rows, so erasing a row looks through them."""
    in_receipt: bool = True
    records_run: bool = False
    """It reads every earlier stage that is `in_receipt`, and an override enters its key."""
    releases: bool = False
    """Its result lives in the registry. `build` is called every time, with a draft and a sender."""

    def is_part_of(self, recipe: Recipe) -> bool:
        return not (self.optional and self.skip(recipe))

    def torch_modules(self, recipe: Recipe) -> tuple[str, ...]:
        """What its worker imports, if it has one with torch."""
        placement = "inline" if self.skip(recipe) else self.placement(recipe)
        if placement == "device" or (placement == "worker" and self.needs_torch):
            return (self.build.partition(":")[0], *self.libraries, *self.chosen_libraries(recipe))
        return ()

    def settings(self, recipe: Recipe) -> dict[str, JsonValue]:
        return {
            name: value
            for name, value in flatten(recipe, self.reads).items()
            if not is_under(name, self.ignores)
        }


@dataclass(frozen=True)
class Result:
    status: Literal["built", "reused", "skipped"]
    output: Output
    path: Path | None = None


Execute = Callable[[Stage[Pins], AnyJob], Output]
"""Builds a stage where its placement asks."""


def run_build(build: str, job: AnyJob, reporter: Reporter) -> Output:
    output: Output = resolve_name(build)(job, reporter)
    return output
