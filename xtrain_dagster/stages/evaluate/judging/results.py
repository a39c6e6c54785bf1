"""What the test of a judge found."""

from typing import Self

from xtrain_dagster.base.record import Record, Stored
from xtrain_dagster.store.entry import Entry, Metrics

JUDGE_RESULTS = "judge.json"


class Misjudged(Record):
    id: str
    prompt: str
    answer: str
    reason: str


class KindResult(Record):
    """On one kind of planted answer."""

    kind: str
    """Such as `padded answers`."""
    is_right: bool
    """Whether such answers are to be accepted."""
    asked: int
    errors: int
    allowed: int
    examples: tuple[Misjudged, ...] = ()

    def __str__(self) -> str:
        verb = "rejected" if self.is_right else "accepted"
        return f"{verb} {self.errors} of {self.asked} {self.kind} (at most {self.allowed} may be)"


class PeopleAgreement(Record):
    """With the verdicts in `eval.judge.verdicts`."""

    answers: int
    agreement: float
    """From 0 to 1."""
    kappa: float
    beats_chance: bool
    substring_agreement: float | None
    """Of accepting an answer that holds a reference. None where the file has no references."""
    substring_kappa: float | None

    def __str__(self) -> str:
        text = (
            f"agrees with people on {self.agreement:.1%} of {self.answers:,} answers "
            f"(kappa {self.kappa:.2f})"
        )
        if self.substring_agreement is None:
            return text
        return (
            f"{text}, and a substring match on {self.substring_agreement:.1%} "
            f"(kappa {self.substring_kappa:.2f})"
        )


class SuiteResult(Record):
    suite: str
    kinds: tuple[KindResult, ...] = ()
    people: PeopleAgreement | None = None
    faults: tuple[str, ...] = ()
    """Why the judge may not gate by this suite. Each follows the word `It`."""

    def __str__(self) -> str:
        if self.faults:
            return f"{self.suite}: the judge failed its test. It {'. It '.join(self.faults)}."
        asked, errors = sum(k.asked for k in self.kinds), sum(k.errors for k in self.kinds)
        text = f"{self.suite}: the judge marked {asked - errors} of {asked} planted answers right."
        return f"{text} It {self.people}." if self.people else text


class JudgeResults(Stored):
    judge: str
    """Its name."""
    suites: tuple[SuiteResult, ...]
    """One with faults is `report_only`: any other would have stopped the run."""


def read_judge_results(entry: Entry) -> JudgeResults:
    return JudgeResults.read(entry.path / JUDGE_RESULTS)


class SuiteFigures(Record):
    passed: bool
    planted: int
    marked_wrongly: int
    people: PeopleAgreement | None


class JudgeMetrics(Metrics):
    suites: dict[str, SuiteFigures]

    @classmethod
    def from_results(cls, results: JudgeResults) -> Self:
        suites = {
            each.suite: SuiteFigures(
                passed=not each.faults,
                planted=sum(kind.asked for kind in each.kinds),
                marked_wrongly=sum(kind.errors for kind in each.kinds),
                people=each.people,
            )
            for each in results.suites
        }
        return cls(suites=suites)

    def headline(self) -> str:
        return "; ".join(
            f"{name}: {'passed' if each.passed else 'failed'}, "
            f"{each.marked_wrongly} of {each.planted} planted answers marked wrongly"
            for name, each in self.suites.items()
        )
