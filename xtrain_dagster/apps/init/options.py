"""What the user has decided already."""

import shlex
from dataclasses import asdict, dataclass
from typing import get_args

from xtrain_dagster.base.errors import UsageError
from xtrain_dagster.recipe.data import NO_ANSWER, Generate
from xtrain_dagster.stages.data.kinds import METHODS
from xtrain_dagster.stages.data.row import Kind
from xtrain_dagster.stages.data.sources.urls import bare

GENERATED = get_args(Generate)


@dataclass(frozen=True)
class InitOptions:
    """Each field is named as its option."""

    name: str | None = None
    model: str | None = None
    method: str | None = None
    input: str | None = None
    output: str | None = None
    split: str | None = None
    hf_config: str | None = None
    generate: str | None = None
    labels: str | None = None
    teacher: str | None = None
    teacher_url: str | None = None
    teacher_key_env: str | None = None
    judge: str | None = None
    judge_url: str | None = None
    judge_key_env: str | None = None
    rubric: str | None = None
    redact: bool | None = None

    @property
    def wants_teacher(self) -> bool:
        return any((self.generate, self.teacher, self.teacher_url, self.teacher_key_env))

    @property
    def wants_judge(self) -> bool:
        return any((self.judge, self.judge_url, self.judge_key_env, self.rubric))

    @property
    def kind(self) -> Kind | None:
        """Of the data that `--method` takes."""
        return next((kind for kind, methods in METHODS.items() if self.method in methods), None)

    @property
    def label_list(self) -> list[str]:
        labels = (label.strip() for label in (self.labels or "").split(","))
        return [*dict.fromkeys(filter(None, labels))]

    def check(self) -> None:
        if self.method and not self.kind:
            known = ", ".join(name for methods in METHODS.values() for name in methods)
            raise UsageError(f"--method {self.method}: the methods are {known}.")
        if self.generate not in (None, *GENERATED):
            raise UsageError(f"--generate {self.generate}: use {' or '.join(GENERATED)}.")
        if self.labels is not None and len(self.label_list) < 2:
            raise UsageError("--labels takes two or more, with commas between: refund,delivery.")
        if blank := [label for label in self.label_list if label in NO_ANSWER]:
            raise UsageError(f"--labels: {blank[0]} reads as a missing answer. Rename it.")
        if self.wants_teacher and self.kind not in (None, "conversation"):
            raise UsageError(
                f"A teacher writes conversations, which --method {self.method} does not train on. "
                f"Use {', '.join(METHODS['conversation'])}, or leave --method out."
            )
        if self.labels and (self.generate == "questions" or self.kind == "text"):
            raise UsageError("--labels is for the answers to prompts, and not for documents.")
        if self.rubric and not self.judge:
            raise UsageError("--rubric is for a judge. Name one with --judge.")
        if self.labels and self.wants_judge:
            raise UsageError("Labels are marked by exact match. Leave out --labels or the judge.")

    def command(self, data: str) -> str:
        """The one that writes the recipe again with these options."""
        words = ["xtrain", "init", bare(data)]
        for field, given in asdict(self).items():
            if isinstance(given, bool):
                words.append(f"--{field}" if given else f"--no-{field}")
            elif given:
                shown = bare(given) if field.endswith("_url") else given
                words += [f"--{field.replace('_', '-')}", shown]
        return shlex.join([*words, "--force"])
