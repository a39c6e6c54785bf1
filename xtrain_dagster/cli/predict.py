"""`xtrain predict`."""

import os
import signal
import sys
from contextlib import redirect_stdout
from typing import Annotated

import typer

from xtrain_dagster.cli.options import Json, RecipeArgument
from xtrain_dagster.cli.output import console, finish, plain, print_lines, say_each
from xtrain_dagster.cli.releases import ReleaseNumber


def predict(
    recipe: RecipeArgument,
    file: Annotated[str, typer.Argument(metavar="FILE", help="A file, a folder or a quoted glob.")],
    output: Annotated[
        str,
        typer.Option(
            "--output", "-o", metavar="OUT", help="A .csv, .tsv, .jsonl, .json, .parquet or .xlsx."
        ),
    ],
    release: ReleaseNumber = None,
    input_column: Annotated[
        str | None,
        typer.Option(
            "--input", metavar="COLUMN", help="Holds the text, if not named as in training."
        ),
    ] = None,
    split: Annotated[
        str | None, typer.Option(metavar="NAME", help="The sheet or split, of a file with several.")
    ] = None,
    max_new_tokens: Annotated[
        int | None, typer.Option(min=1, help="The longest answer. The default is the release's.")
    ] = None,
    wait_minutes: Annotated[
        float, typer.Option(min=0, help="How long to wait for a card that is in use.")
    ] = 360,
    as_json: Json = False,
) -> None:
    """Write each row of a file with a release's answer. After a kill, run it again to go on.

    Example: xtrain predict demo tickets.csv --output routed.xlsx
    """
    os.environ.setdefault("TQDM_DISABLE", "1")  # Loading a model would draw a bar of its own.
    from xtrain_dagster.runtime import prediction

    bar = RowBar()
    # So that a server that was started is stopped too.
    previous = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        # Standard output is for the result alone, whatever a user's transform prints.
        with redirect_stdout(sys.stderr), bar.bars:
            predicted = prediction.predict(
                recipe,
                file,
                output,
                release=release,
                input_column=input_column,
                split=split,
                max_new_tokens=max_new_tokens,
                wait_minutes=wait_minutes,
                reporter=bar,
            )
    finally:
        signal.signal(signal.SIGTERM, previous)
    if not as_json:
        say_each("note", predicted.notices)
        print_lines(predicted.headline())
    finish(predicted.model_dump(mode="json"), [], as_json)


class RowBar:
    """A Reporter that draws on a terminal only."""

    def __init__(self) -> None:
        from rich.progress import MofNCompleteColumn, Progress

        self.console = console(stderr=True)
        self.bars = Progress(
            *Progress.get_default_columns(),
            MofNCompleteColumn(),
            console=self.console,
            transient=True,
            refresh_per_second=2,
            speed_estimate_period=600,
            disable=not self.console.is_terminal,
        )
        self.task = self.bars.add_task("reading", total=None)

    def log(self, message: str) -> None:
        self.console.print(plain(message))

    def progress(self, done: int, total: int | None, note: str = "") -> None:
        self.bars.update(self.task, completed=done, total=total, description=note)
