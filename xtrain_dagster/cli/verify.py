"""`xtrain verify`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from xtrain_dagster.base.errors import UsageError
from xtrain_dagster.base.home import Home
from xtrain_dagster.cli.options import AllowCode, Json
from xtrain_dagster.cli.output import print_json, print_lines
from xtrain_dagster.cli.releases import ReleaseNumber, release_folder

if TYPE_CHECKING:
    from xtrain_dagster.stages.receipt.keys import PublicKey
    from xtrain_dagster.stages.receipt.verify import Verification

Place = Annotated[
    str,
    typer.Argument(metavar="PATH", help="A release's folder, a downloaded copy, or a recipe."),
]
Keys = Annotated[
    list[Path] | None,
    typer.Option("--key", metavar="FILE", help="A public key to trust, in place of the local one."),
]
Rerun = Annotated[
    bool, typer.Option("--rerun", help="Also train it again from the receipt, and compare.")
]
Inputs = Annotated[
    Path | None,
    typer.Option(metavar="FOLDER", help="For --rerun: where the recipe's relative paths begin."),
]


def verify(
    path: Place,
    keys: Keys = None,
    release: ReleaseNumber = None,
    rerun: Rerun = False,
    inputs: Inputs = None,
    allow_code_execution: AllowCode = False,
    as_json: Json = False,
) -> None:
    """Check a release against its signed receipt, offline, and name what differs.

    Exit codes: 0 it is as signed; 1 it differs; 2 bad usage.

    Example: xtrain verify downloads/support --key signing.pub
    """
    from xtrain_dagster.stages.receipt.verify import verify_folder

    if inputs and not rerun:
        raise UsageError("--inputs is for --rerun.")
    folder = _folder(path, release)
    found = verify_folder(folder, _trusted(keys or []))
    if not as_json:
        _print(found, folder)
    ok, more = not found.differences, {}
    if rerun and ok and found.receipt:
        from xtrain_dagster.cli.rerun import print_comparison, rerun_receipt

        comparison = rerun_receipt(found.receipt, inputs, allow_code_execution)
        ok, more = comparison.reproduced, {"rerun": comparison.model_dump(mode="json")}
        if not as_json:
            print_comparison(comparison)
    if as_json:
        print_json({"ok": ok, "path": str(folder), **found.model_dump(mode="json"), **more})
    raise typer.Exit(0 if ok else 1)


def _folder(argument: str, release: int | None) -> Path:
    from xtrain_dagster.recipe.catalog import SUFFIXES, name_of
    from xtrain_dagster.releases.release import RECEIPT

    path = Path(argument).expanduser()
    if path.name == RECEIPT and path.is_file():
        path = path.parent
    signs = (RECEIPT, "model.sig", "config.json", "model")
    if release is None and any((path / name).exists() for name in signs):
        return path
    is_name = path.name == argument or path.suffix.lower() in SUFFIXES
    if is_name and (Home.from_environment().releases / name_of(path) / "state.json").exists():
        return release_folder(argument, release)
    if not path.is_dir():
        raise UsageError(f"{argument} is neither a folder nor a recipe that has a release.")
    if release is not None:
        raise UsageError(f"--release is for a recipe, and {argument} is a folder.")
    return path


def _trusted(files: list[Path]) -> "list[PublicKey]":
    from xtrain_dagster.stages.receipt.keys import read_public_key, trusted_keys

    keys = [read_public_key(file.expanduser()) for file in files]
    if keys := keys or trusted_keys(Home.from_environment()):
        return keys
    raise UsageError(
        "This machine has signed nothing, so it has no key to trust. Give the publisher's with "
        "--key FILE. The signing.pub inside a release can show only that its files belong together."
    )


def _print(found: "Verification", folder: Path) -> None:
    receipt = found.receipt
    if found.differences or not receipt:
        lines = [f"{folder} is not as it was signed:", *(f"  {each}" for each in found.differences)]
    else:
        base, parent = receipt.base_model, receipt.parent
        lines = [
            f"{folder} is as it was signed: {found.files_checked} files.",
            f"  key:     {receipt.key_id}",
            f"  recipe:  {receipt.recipe_name}, {receipt.created_at:%Y-%m-%d %H:%M} UTC",
            f"  base:    {base.name}{f' at {base.commit}' if base.commit else ''}",
        ]
        if parent:
            lines.append(f"  parent:  release {parent.release} of {parent.recipe}")
        for teacher in receipt.teachers:
            share = f"{teacher.rows:,} of the {receipt.trained_rows:,} trained rows"
            lines.append(f"  teacher: {teacher.description}, wrote {share}")
        if receipt.judge:
            lines.append(f"  judge:   {receipt.judge.description}")
        if receipt.override_reason:
            lines.append(f"  The gate refused it, and was overridden: {receipt.override_reason}")
        if found.erased:
            lines.append(f"  Excluded rows were erased from {len(found.erased)} files, as signed.")
        if found.ignored:
            lines.append(f"  ignored: {', '.join(found.ignored)}")
    print_lines(*lines)
