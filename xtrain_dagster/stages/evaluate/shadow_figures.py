"""How a candidate answers captured prompts otherwise than the live release. It holds no text."""

from pathlib import Path
from typing import Literal

from xtrain_dagster.base.record import Record

Agreement = Literal["agrees", "disagrees", "neither"]
"""Of a change, with what people have said of that prompt's answers."""
MOVES_NAMED = 3


class Tally(Record):
    prompts: int = 0
    changed: int = 0
    interval: tuple[float, float] | None = None
    """Wilson's, at 95% and in percent."""
    feedback: dict[Agreement, int] = {}
    """The changes that there is feedback on."""

    def share(self) -> str:
        assert self.interval is not None, "some prompts were asked"
        low, high = self.interval
        return f"{self.changed / self.prompts:.1%}, 95% interval {low:.1f} to {high:.1f}%"

    def agreement(self) -> str:
        agrees, disagrees = self.feedback.get("agrees", 0), self.feedback.get("disagrees", 0)
        return (
            f"{agrees:,} for, {disagrees:,} against and {self.feedback.get('neither', 0):,} neither"
        )


class Move(Record):
    before: str
    after: str
    prompts: int


class Change(Record):
    id: str
    """As the client got it."""
    before: str | None = None
    after: str | None = None
    """Only labels: any other answer may quote the prompt."""
    trained: bool = False
    feedback: Agreement | None = None


class ShadowFigures(Record):
    recipe: str
    release: int
    """The one that was live."""
    all: Tally = Tally()
    trained: Tally = Tally()
    """The prompts that the candidate was trained on as feedback."""
    others: Tally = Tally()
    moves: tuple[Move, ...] = ()
    """The commonest."""
    page: Path | None = None
    """It quotes the changed prompts, and expires with them."""
    notes: tuple[str, ...] = ()

    def sentences(self) -> list[str]:
        if not self.all.prompts:
            return []
        said = [
            f"Of {self.all.prompts:,} recent prompts to {self.recipe}, {self.all.changed:,} get "
            f"another answer than from release {self.release} ({self.all.share()})."
        ]
        if self.trained.prompts:
            rest = f"{self.others.changed:,} of the other {self.others.prompts:,}"
            said.append(
                f"It was trained on {self.trained.prompts:,} of them as feedback: "
                f"{self.trained.changed:,} of those change"
                + (f", and {rest} ({self.others.share()})." if self.others.prompts else ".")
            )
        if self.all.feedback:
            text = f"People's feedback on the changes: {self.all.agreement()}"
            if self.trained.feedback and self.others.feedback:
                text += f". On those that it was not trained on: {self.others.agreement()}"
            elif self.trained.feedback:
                text += ", all on prompts that it was trained on"
            said.append(f"{text}.")
        if self.moves:
            moves = (
                f"{each.before[:60]!r} to {each.after[:60]!r} ({each.prompts:,})"
                for each in self.moves[:MOVES_NAMED]
            )
            said.append(f"The commonest moves: {', '.join(moves)}.")
        return said

    def lines(self) -> list[str]:
        """For a run's summary and an alert, which may come after the page has expired."""
        page = [f"The changed prompts: {self.page}"] if self.page and self.page.exists() else []
        return [*self.sentences(), *(f"Shadowing: {note}" for note in self.notes), *page]


class Shadow(ShadowFigures):
    changes: tuple[Change, ...] = ()

    def figures(self) -> ShadowFigures:
        return ShadowFigures(**{name: value for name, value in self if name != "changes"})
