"""A release's recent traffic against its training data, in figures and in words."""

from collections import Counter
from collections.abc import Iterator, Sequence
from datetime import datetime
from itertools import islice
from statistics import median
from typing import Literal

from pydantic import Field

from xtrain_dagster.base.errors import StageError, cause_of
from xtrain_dagster.base.home import Home
from xtrain_dagster.base.numbers import first_few
from xtrain_dagster.base.record import Record
from xtrain_dagster.pipeline.drift.measures import (
    ALARM,
    RECOVERY,
    ExpectedShares,
    Fall,
    HeldOut,
    Moved,
    falls,
    moves,
)
from xtrain_dagster.pipeline.drift.reference import read_reference
from xtrain_dagster.releases.registry import Registry
from xtrain_dagster.releases.release import Release
from xtrain_dagster.releases.released import served_answering
from xtrain_dagster.traffic.captures import Captures
from xtrain_dagster.traffic.recent import Recent

FEWEST = 100
WINDOWS = (400, 2000)
"""Of the newest distinct prompts: the first sees a large shift soon, the second a smaller one."""
LABELS_NAMED = 3


class Measure(Record):
    state: Literal["steady", "drifted", "too few", "not measured"]
    text: str
    prompts: int = 0
    left_out: int = 0
    """The prompts whose label only feedback has taught."""
    fall: Fall | None = None
    moved: tuple[Moved, ...] = ()
    has_recovered: bool = Field(default=False, exclude=True)


class Drift(Record):
    release: int
    """The one that answered the newest request, which a server may keep after another is live."""
    live: int
    confidence: Measure
    labels: Measure
    damaged: int = Field(default=0, exclude=True)
    """The captures that could not be read."""

    @property
    def measures(self) -> dict[str, Measure]:
        return {"confidence": self.confidence, "labels": self.labels}

    def lines(self, recipe: str) -> Iterator[str]:
        if self.release != self.live:
            yield (
                f"Release {self.release} answered the newest request, so drift is told of it. To "
                f"serve release {self.live}, which is live, restart xtrain serve or use --follow."
            )
        yield from dict.fromkeys(each.text for each in self.measures.values())
        for kind in (kind for kind, each in self.measures.items() if each.state == "drifted"):
            yield next_step(recipe, kind)


def next_step(recipe: str, kind: str) -> str:
    if kind == "confidence":
        return f"To see and correct what it is unsure of: xtrain review {recipe}"
    return (
        f"To check its answers: xtrain review {recipe}. If they are right, the shares stay moved "
        "until the data's files have rows like today's requests: feedback does not count."
    )


def drift_of(home: Home, recipe: str, live: Release, since: datetime) -> Drift:
    """From its own answers alone, since another release's confidence is on another scale."""
    registry, captures = Registry.of(home, recipe), Captures(home, recipe)
    newest = next(iter(Recent(captures, since)), None)
    release = (newest and registry.snapshot().numbered(newest.release)) or live
    folder, name = registry.folder(release.number), f"release {release.number}"

    def not_measured(cause: str) -> Drift:
        measure = Measure(state="not measured", text=f"Drift is not measured: {name} {cause}.")
        return Drift(release=release.number, live=live.number, confidence=measure, labels=measure)

    answering = served_answering(folder)
    if not answering.labels:
        return not_measured("has no labels, and so no confidence and no shares")
    try:
        held_out, expected = read_reference(folder, release.last_gate, answering)
    except (OSError, ValueError, KeyError) as error:
        raise StageError(f"The release in {folder} is damaged: {cause_of(error)}.") from None
    if held_out is None:
        return not_measured("answered no held-out item with a label, and feedback does not count")
    recent = Recent(captures, since, release.number)
    labelled = ((c.answer.get("content"), c.confidence) for c in recent if c.is_whole)
    answers = [*islice(((a, sure) for a, sure in labelled if a and sure is not None), WINDOWS[-1])]
    labels = Measure(
        state="not measured",
        text=f"The labels' shares are not measured: {name} had no label in its files' rows.",
    )
    if expected:
        labels = of_labels([label for label, _ in answers], expected)
    confidence = of_confidence([sure for _, sure in answers], held_out)
    return Drift(
        release=release.number,
        live=live.number,
        confidence=confidence,
        labels=labels,
        damaged=recent.damaged,
    )


def of_confidence(newest_first: Sequence[float], held_out: HeldOut) -> Measure:
    if len(newest_first) < FEWEST:
        return _too_few(len(newest_first))
    windows = [newest_first[:size] for size in WINDOWS]
    for window in windows:
        if found := falls(window, held_out, ALARM):
            fall = found[0]
            text = (
                f"Confidence has fallen: it is under {fall.threshold:g} for {fall.share:.0%} of "
                f"the last {len(window):,} distinct prompts, against {fall.held_out_share:.0%} of "
                f"the {held_out.items:,} held-out items. The median is {median(window):.2f}."
            )
            return Measure(state="drifted", text=text, prompts=len(window), fall=fall)
    has_recovered = not any(falls(window, held_out, RECOVERY) for window in windows)
    return _steady("Confidence has not fallen", len(newest_first), has_recovered)


def of_labels(newest_first: Sequence[str], expected: ExpectedShares) -> Measure:
    measure = _of_known([label for label in newest_first if label in expected.shares], expected)
    if not (new := Counter(label for label in newest_first if label not in expected.shares)):
        return measure
    named = first_few([repr(label[:60]) for label, _ in new.most_common()])
    text = (
        f"{new.total():,} of the last {len(newest_first):,} distinct prompts got a label that only "
        f"feedback has taught ({named}). Its share is not measured, so they are left out. "
    )
    return measure.model_copy(update={"text": text + measure.text, "left_out": new.total()})


def _of_known(answers: Sequence[str], expected: ExpectedShares) -> Measure:
    if len(answers) < FEWEST:
        return _too_few(len(answers))
    windows = [Counter(answers[:size]) for size in WINDOWS]
    for window in windows:
        if found := moves(window, expected, ALARM):
            named = ", ".join(
                f"{each.label[:60]!r} from {each.expected:.1%} to {each.share:.1%}"
                for each in found[:LABELS_NAMED]
            )
            more = f", and {len(found) - LABELS_NAMED} more" if len(found) > LABELS_NAMED else ""
            text = (
                f"The labels' shares have moved in the last {window.total():,} distinct prompts, "
                "from what the data's files and the release's mistakes lead to expect: "
                f"{named}{more}."
            )
            return Measure(state="drifted", text=text, prompts=window.total(), moved=tuple(found))
    has_recovered = not any(moves(window, expected, RECOVERY) for window in windows)
    return _steady("The labels' shares have not moved", len(answers), has_recovered)


def _steady(finding: str, prompts: int, has_recovered: bool) -> Measure:
    text = f"{finding} in the last {prompts:,} distinct prompts."
    return Measure(state="steady", text=text, prompts=prompts, has_recovered=has_recovered)


def _too_few(prompts: int) -> Measure:
    text = f"There are too few distinct prompts to tell drift: {prompts:,}, and it takes {FEWEST}."
    return Measure(state="too few", text=text, prompts=prompts)
