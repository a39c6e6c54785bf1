"""`xtrain data show`, `why` and `document`. None of them asks a teacher."""

import json
from contextlib import suppress
from difflib import get_close_matches
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from xtrain_dagster.base.errors import UsageError, XtrainError, error_for
from xtrain_dagster.base.home import Home
from xtrain_dagster.cli.options import Json, RecipeArgument, Set, open_recipe
from xtrain_dagster.cli.output import plain, print_json, print_lines, say, say_each
from xtrain_dagster.cli.row_view import print_sequence, short

if TYPE_CHECKING:
    from xtrain_dagster.recipe.load import RecipeFile
    from xtrain_dagster.stages.data.trace import Files, RowHistory

app = typer.Typer(help="Look at the rows.", rich_markup_mode=None)

Rows = Annotated[int, typer.Option("--rows", "-n", min=1, help="The most rows to print.")]
FATES = {
    "train": "kept for training",
    "validation": "held out for validation",
    "test": "held out for the gate",
    "read": "read; the last run stopped before deduplicating",
    "waiting": "waits for the teacher",
    "gone": "not in the data of the last run",
}


@app.command()
def show(
    recipe: RecipeArgument,
    rows: Rows = 3,
    row_id: Annotated[str, typer.Option("--id", help="A row's id, or its start.")] = "",
    validation: Annotated[bool, typer.Option("--validation", help="Show held-out rows.")] = False,
    assignments: Set = None,
    as_json: Json = False,
) -> None:
    """Print rows as the trainer sees them, building the data stages if they have changed.

    The trained tokens are green or, without colour, between ⟦ and ⟧.

    Example: xtrain data show demo -n 5
    """
    from xtrain_dagster.cli.progress import run_with_progress
    from xtrain_dagster.stages.data.shards import read_marks
    from xtrain_dagster.stages.data.stages import DATASET_SHARDS, TOKEN_SHARDS
    from xtrain_dagster.stages.data.tokens.view import view_rows

    if teacher := open_recipe(recipe, assignments).recipe.teacher:
        # The model is named again, since a name alone may have stood for the whole section.
        no_requests = [f"teacher.model={json.dumps(teacher.model)}", "teacher.max_requests=0"]
        assignments = [*(assignments or []), *no_requests]
    outcome = run_with_progress(recipe, assignments, to=TOKEN_SHARDS.name)
    shards = outcome.stages[TOKEN_SHARDS.name]
    if teacher and outcome.error and "teacher.max_requests" in outcome.error:
        raise UsageError(
            f"Some rows of {recipe} wait for the teacher, which this command never asks. To have "
            f"them written, run: xtrain run {recipe} --to token_shards"
        )
    if shards.path is None or (dataset := outcome.stages[DATASET_SHARDS.name].path) is None:
        raise error_for(outcome.exit_code, outcome.error or "The run was interrupted.")
    found = islice(view_rows(shards.path, "eval" if validation else "train", row_id), rows)
    shown = [sequence for row in found for sequence in row]
    if not shown and row_id:
        side = "validation" if validation else "training"
        raise UsageError(f"No {side} row has the id {row_id}. Try: xtrain data why {row_id}")
    if not shown:
        raise UsageError(f"{recipe} holds out no rows. Set data.eval_split or data.eval_path.")
    written = read_marks(dataset, "eval" if validation else "train").to_pylist()
    marks = {each["id"]: each for each in written}
    if as_json:
        listed = [each.model_dump() | marks.get(each.id, {}) for each in shown]
        print_json({"ok": True, "rows": listed})
        return
    say_each("note", shards.notices)
    for each in shown:
        print_sequence(each, teacher=marks.get(each.id, {}).get("teacher"))


@app.command()
def why(
    words: Annotated[list[str], typer.Argument(metavar="[RECIPE] TEXT_OR_ID")],
    rows: Rows = 5,
    as_json: Json = False,
) -> None:
    """Say where a row came from, what became of it, and which releases trained on it.

    Give some of its text or its passage's, its id, its value in data.id_column, a completion's id,
    FILE:LINE or DOCUMENT:PASSAGE. The answer is about the last run of RECIPE, or of every recipe.

    Example: xtrain data why demo "the VPN drops"
    """
    from xtrain_dagster.core.last_used import recipes_run
    from xtrain_dagster.recipe.catalog import name_of
    from xtrain_dagster.stages.data.trace import trace_rows

    home, query = Home.from_environment(), plain(words[-1]).strip()
    if len(words) > 2 or not query:
        raise UsageError('Give the text in quotes, as in: xtrain data why "the VPN drops"')
    known = recipes_run(home)
    recipes = [name_of(Path(words[0]))] if len(words) == 2 else known
    files = {name: _file_of(home, name, words[0] if len(words) == 2 else name) for name in recipes}
    today = {name: _for_teacher(home, file) for name, file in files.items()}
    if not recipes or not (recipes[0] in known or today[recipes[0]]):
        which = f"{recipes[0]} has not read its data" if recipes else "No recipe has read any data"
        raise UsageError(f"{which} in {home.root}. Run: xtrain run RECIPE --to token_shards")
    every = (trace for name in recipes for trace in trace_rows(home, name, query, today[name]))
    traces = list(islice(every, rows + 1))
    shown = query
    for name, file in files.items():
        if not traces and (redacted := _redacted(home, file, query)) != query:
            shown = redacted
            traces = list(islice(trace_rows(home, name, redacted, today[name]), rows + 1))
    if not traces:
        raise UsageError(
            f"No row of {', '.join(recipes)} matches {shown[:80]!r}. The text of an invalid, "
            "empty, filtered or excluded row is not stored: ask for it as FILE:LINE."
        )
    if as_json:
        listed = [each.model_dump() for each in traces[:rows]]
        print_json({"ok": True, "rows": listed, "more": len(traces) > rows})
        return
    print_lines("\n\n".join(map(_described, traces[:rows])))
    if len(traces) > rows:
        say("\nMore rows match. Give more of the text, or raise --rows.")


@app.command()
def document(
    recipe: RecipeArgument,
    name: Annotated[str, typer.Argument(metavar="DOCUMENT", help="Its path under data.path.")],
    as_json: Json = False,
) -> None:
    """Print the entries for data.exclude that erase a document, even one that is deleted.

    They are the ids of its passages, in every version that was read, and of the rows on them.

    Example: xtrain data document handbook leave.md
    """
    from xtrain_dagster.recipe.catalog import name_of
    from xtrain_dagster.stages.data.document_ids import read_documents

    documents = read_documents(Home.from_environment(), name_of(Path(recipe)))
    if name not in documents:
        alike = get_close_matches(name, documents, cutoff=0)
        known = f"The closest: {', '.join(alike)}." if alike else "It has read none in this home."
        raise UsageError(f"{recipe} has had no document called {name}. {known}")
    if as_json:
        print_json({"ok": True, "ids": list(documents[name])})
    else:
        print_lines(*documents[name])


def _file_of(home: Home, name: str, argument: str) -> "RecipeFile | None":
    with suppress(UsageError):  # What its last run did is known without it.
        return open_recipe(str(home.noted_path(name) or argument))
    return None


def _redacted(home: Home, file: "RecipeFile | None", text: str) -> str:
    """As the recipe's rows would have it."""
    from xtrain_dagster.core.redacting import pin_redaction
    from xtrain_dagster.personal_data.redactor import Redactor

    redaction = pin_redaction(file, home) if file else None
    return Redactor(redaction, home).text(text) if redaction else text


def _for_teacher(home: Home, file: "RecipeFile | None") -> "Files":
    """Today's files, if the recipe has a teacher."""
    from xtrain_dagster.stages.data.ingest import read_now

    if not file or not file.recipe.teacher:
        return []
    try:
        return [(each.item.name, each.table) for each in read_now(file, home)[1]]
    except XtrainError as error:
        say(f"note: what waits for the teacher of {file.name} is not known. {error}")
        return []


def _described(trace: "RowHistory") -> str:
    twin, releases = trace.in_favour_of, ", ".join(map(str, trace.releases))
    fate = FATES.get(trace.fate) or f"dropped as {trace.reason}"
    is_written = trace.teacher and trace.reason != "unwritten"
    facts = {
        "id": trace.id,
        "exclude as": trace.exclude_as,
        "text": short(trace.text),
        "teacher": f"{trace.teacher} (model-written)" if is_written else trace.teacher,
        "made from": trace.made_from != trace.id and trace.made_from,
        "passage": short(trace.passage),
        "fate": f"{fate}: {trace.detail}" if trace.detail else fate,
        "in favour of": twin and f"{twin.place} ({twin.id})",
        "which says": twin and twin.text != trace.text and short(twin.text),
        "similarity": twin and twin.similarity is not None and f"{twin.similarity:.3f}",
        "kept over": ", ".join(trace.stands_for),
        "trained on by": f"release {releases}" if releases else "no release",
    }
    lines = [f"  {name:14} {value}" for name, value in facts.items() if value]
    return "\n".join([f"{trace.recipe}  {trace.place or ''}".strip(), *lines])
