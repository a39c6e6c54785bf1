"""`xtrain review`."""

import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import Annotated

import typer

from xtrain_dagster.base.errors import UsageError
from xtrain_dagster.base.home import Home
from xtrain_dagster.cli.options import Json, RecipeArgument, open_recipe
from xtrain_dagster.cli.output import finish, print_lines, say_each

OUTPUT, ROWS, MOST_ROWS = "review.xlsx", 100, 2000


def review(
    recipe: RecipeArgument,
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", metavar="OUT", help=f"The sheet. The default is {OUTPUT}."),
    ] = None,
    rows: Annotated[
        int | None,
        typer.Option("--rows", "-n", min=1, max=MOST_ROWS, help=f"The default is {ROWS}."),
    ] = None,
    predictions: Annotated[
        Path | None,
        typer.Option("--from", metavar="FILE", help="Choose among the answers of xtrain predict."),
    ] = None,
    read: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Hand back a sheet, or a corrected file from predict."),
    ] = None,
    input_column: Annotated[
        str | None,
        typer.Option("--input", metavar="COLUMN", help="As predict got it, if that is not noted."),
    ] = None,
    overrule: Annotated[
        bool, typer.Option("--overrule", help="With --read: win over newer feedback too.")
    ] = False,
    as_json: Json = False,
) -> None:
    """Write the rows most worth a person's time as a sheet, or read one back as feedback.

    Example: xtrain review demo --read review.xlsx
    """
    if read and (output or rows or predictions):
        raise UsageError("--read writes no sheet, so it takes no --output, --rows or --from.")
    if not read and (overrule or (input_column and not predictions)):
        raise UsageError("--overrule is for --read, and --input for --read or --from.")
    from xtrain_dagster.apps.review.context import ReviewContext
    from xtrain_dagster.apps.review.reading import HandedBack, read_back
    from xtrain_dagster.apps.review.writing import Reviewed, write_review

    result: HandedBack | Reviewed
    # Standard output is for the result alone, whatever a user's transform prints.
    with redirect_stdout(sys.stderr):
        context = ReviewContext(open_recipe(recipe), Home.from_environment())
        if read:
            result = read_back(context, _absolute(read), input_column, overrule=overrule)
        else:
            sheet, source = (
                _absolute(output or Path(OUTPUT)),
                predictions and _absolute(predictions),
            )
            result = write_review(context, sheet, rows or ROWS, source, input_column)
    if not as_json:
        say_each("note", result.notices)
        print_lines(result.headline)
    finish(result.model_dump(mode="json", exclude={"headline"}), [], as_json)


def _absolute(path: Path) -> Path:
    return path.expanduser().absolute()
