"""What a run has done so far, over all its attempts."""

from statistics import fmean

from xtrain_dagster.base.numbers import loss_text
from xtrain_dagster.base.record import Stored

HISTORY = "history.json"

Figures = dict[str, float]
SHOWN_FIGURES = ("loss", "margin", "reward")


class History(Stored, frozen=False):
    step: int = 0
    tokens: int = 0
    computed_tokens: int = 0
    seconds: float = 0.0
    loss_sum: float = 0.0
    flat_groups_sum: float = 0.0
    curve: list[Figures] = []
    """A point for each `logging_steps` steps: the step, and the means of its figures."""
    unlogged: list[Figures] = []
    validations: list[Figures] = []

    @property
    def best(self) -> Figures | None:
        """The validation with the lowest loss; of equals, the latest."""
        return min(reversed(self.validations), key=lambda point: point["loss"], default=None)

    def add_step(self, tokens: int, figures: Figures) -> None:
        self.step += 1
        self.tokens += tokens
        self.loss_sum += figures["loss"]
        self.flat_groups_sum += figures.get("flat_groups", 0.0)
        self.unlogged.append(figures)

    def log_point(self) -> Figures:
        names = dict.fromkeys(name for figures in self.unlogged for name in figures)
        point = {name: fmean(f[name] for f in self.unlogged if name in f) for name in names}
        self.curve.append({"step": self.step, **point})
        self.unlogged = []
        return point


def step_note(figures: Figures, pace: str) -> str:
    """What stands beside the progress bar."""
    shown = [f"{name} {loss_text(figures[name])}" for name in SHOWN_FIGURES if name in figures]
    return ", ".join([*shown, pace])
