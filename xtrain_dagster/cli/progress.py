"""A run's progress: bars on a terminal, and a line now and then anywhere else."""

import time
from typing import Self

from rich.progress import (
    BarColumn,
    Progress,
    SpinnerColumn,
    TaskProgressColumn,
    TextColumn,
    TimeElapsedColumn,
)

from xtrain_dagster.base.numbers import seconds_text
from xtrain_dagster.cli.output import console, plain
from xtrain_dagster.core.stage import Result
from xtrain_dagster.launching.outcome import OutcomeRecorder

LINE_EVERY_SECONDS = 15


class Display(OutcomeRecorder):
    def __init__(self) -> None:
        super().__init__()
        self.console = console(stderr=True)
        self.bars = Progress(
            SpinnerColumn(),
            TextColumn("{task.description}", markup=False),
            BarColumn(bar_width=20),
            TaskProgressColumn(),
            TimeElapsedColumn(),
            TextColumn("{task.fields[note]}", markup=False),
            console=self.console,
            transient=True,
            refresh_per_second=4,
            disable=not self.console.is_terminal,
        )
        self.task = self.bars.add_task("starting", total=None, note="")
        self.next_line = 0.0

    def __enter__(self) -> Self:
        if self.console.is_terminal:
            self.bars.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self.console.is_terminal:
            self.bars.stop()

    def started(self, stage: str) -> None:
        super().started(stage)
        self.bars.remove_task(self.task)
        self.task = self.bars.add_task(stage, total=None, note="")

    def log(self, stage: str, message: str) -> None:
        self.console.print(plain(f"{stage}: {message}"), style="dim")

    def progress(self, stage: str, done: int, total: int | None, note: str) -> None:
        self.bars.update(self.task, completed=done, total=total, note=plain(note))
        if not self.console.is_terminal and time.monotonic() >= self.next_line:
            self.next_line = time.monotonic() + LINE_EVERY_SECONDS
            self.log(stage, f"{done}/{total or '?'} {note}")

    def finished(self, stage: str, result: Result, seconds: float) -> None:
        super().finished(stage, result, seconds)
        if result.status == "built":
            self.console.print(f"{stage}: built in {seconds_text(seconds)} s", style="green")
