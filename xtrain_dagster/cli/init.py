"""`xtrain init`."""

import os
from pathlib import Path
from typing import Annotated

import typer

from xtrain_dagster.base.errors import UsageError
from xtrain_dagster.base.home import Home, recipes_folder
from xtrain_dagster.cli.options import Json
from xtrain_dagster.cli.output import print_json, print_lines, say_each
from xtrain_dagster.cli.row_view import print_sequence

LONGEST_PIECE = 800
Data = Annotated[
    str | None,
    typer.Argument(metavar="DATA", help="A file, folder, glob or bucket URL, or hf:OWNER/NAME."),
]
Config = Annotated[
    Path | None,
    typer.Option("--from", metavar="CONFIG", help="Import an Axolotl or LLaMA-Factory config."),
]
Input = Annotated[
    str | None, typer.Option("--input", metavar="COLUMN", help="What the model is asked.")
]
Output = Annotated[
    str | None, typer.Option("--output", metavar="COLUMN", help="What it should answer.")
]
Generate = Annotated[
    str | None,
    typer.Option(metavar="WHAT", help="Have a teacher write answers, or questions on documents."),
]
Labels = Annotated[
    str | None, typer.Option(metavar="A,B,C", help="The only answers that may be given.")
]
Teacher = Annotated[
    str | None,
    typer.Option(metavar="MODEL", help="It writes the rows. The default fits this machine."),
]
Judge = Annotated[str | None, typer.Option(metavar="MODEL", help="It marks free-text answers.")]
Url = Annotated[
    str | None, typer.Option(metavar="URL", help="Its OpenAI-compatible endpoint. Rows go there.")
]
KeyEnv = Annotated[
    str | None, typer.Option(metavar="VARIABLE", help="The variable with that endpoint's key.")
]
Redacts = Annotated[
    bool | None,
    typer.Option("--redact/--no-redact", help="Replace personal data. The default suits the data."),
]


def init(
    data: Data = None,
    name: Annotated[str | None, typer.Option(help="The default comes from the file.")] = None,
    model: Annotated[str | None, typer.Option(help="The default fits this machine.")] = None,
    method: Annotated[str | None, typer.Option(help="The default suits the data.")] = None,
    asked: Input = None,
    answered: Output = None,
    split: Annotated[str | None, typer.Option(help="Of a Hub data set: train.")] = None,
    hf_config: Annotated[str | None, typer.Option(help="Of a Hub data set with several.")] = None,
    generate: Generate = None,
    labels: Labels = None,
    teacher: Teacher = None,
    teacher_url: Url = None,
    teacher_key_env: KeyEnv = None,
    judge: Judge = None,
    judge_url: Url = None,
    judge_key_env: KeyEnv = None,
    rubric: Annotated[str | None, typer.Option(help="What the judge counts as good.")] = None,
    redact: Redacts = None,
    config: Config = None,
    force: Annotated[bool, typer.Option("--force", help="Replace a recipe of that name.")] = False,
    as_json: Json = False,
) -> None:
    """Write a recipe for this data and this machine, with a test for the gate.

    Example: xtrain init tickets.csv
    """
    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")  # It fetches small files only.
    from xtrain_dagster.apps.init.draft import draft_for_data
    from xtrain_dagster.apps.init.options import InitOptions
    from xtrain_dagster.apps.init.saving import name_from, place_for, save

    options = InitOptions(
        name=name,
        model=model,
        method=method,
        input=asked,
        output=answered,
        split=split,
        hf_config=hf_config,
        generate=generate,
        labels=labels,
        teacher=teacher,
        teacher_url=teacher_url,
        teacher_key_env=teacher_key_env,
        judge=judge,
        judge_url=judge_url,
        judge_key_env=judge_key_env,
        rubric=rubric,
        redact=redact,
    )
    if bool(data) == bool(config) or (config and options != InitOptions(name=name)):
        raise UsageError("Give DATA, or else --from CONFIG with no option but --name and --force.")
    path = place_for(name or name_from(str(data or config)), recipes_folder(), replace=force)
    if config:
        from xtrain_dagster.apps.init.imported import draft_of_import

        draft = draft_of_import(config, path, Home.from_environment())
    else:
        from xtrain_dagster.runtime.detection import best_device

        draft = draft_for_data(str(data), path, options, best_device(), Home.from_environment())
    save(draft, path)
    say_each("note", draft.notices)
    if as_json:
        print_json({"recipe": path.stem, "ok": True, "path": str(path), **draft.findings})
        return
    shown = os.path.relpath(path) if path.is_relative_to(Path.cwd()) else path
    print_lines(f"Wrote {shown}.\n{draft.summary}\n")
    if draft.passage:
        print_lines(f"One passage as the teacher will get it:\n{draft.passage}\n")
    if draft.row:
        print("One row as the model will see it, with the trained part green or in ⟦ ⟧:")
    for sequence in draft.row:
        print_sequence(sequence, LONGEST_PIECE)
    for offer in draft.offers:
        print_lines(f"{offer.reason}\n  {offer.command}\n")
    if draft.findings.get("obstacles"):
        print(f"Next:\n  mend those, then: xtrain run {path.stem}")
        return
    print("Next:")
    if draft.findings.get("teacher") or draft.findings.get("judge"):
        print(f"  xtrain plan {path.stem}")
    print(f"  xtrain run {path.stem}\n  xtrain serve {path.stem}")
