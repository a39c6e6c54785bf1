"""The `xtrain` command. Each command imports what it needs when it runs, so help is instant."""

import atexit
import gc
import io
import os
import sys
from pkgutil import resolve_name

import typer

from xtrain_dagster.base.errors import UsageError, XtrainError, as_expected, is_disk_full
from xtrain_dagster.base.version import VERSION
from xtrain_dagster.cli import backend, data, scaling
from xtrain_dagster.cli.output import print_failure, report_error
from xtrain_dagster.guard.variables import SECRETS

INTERRUPTED = 130

app = typer.Typer(
    help="One YAML recipe in, a gated and quantized language model out.\n\n"
    "Example: xtrain init tickets.csv && xtrain run tickets && xtrain serve tickets",
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
# In the order in which one needs them. A summary must fit on one line of `xtrain --help`.
for place, summary in (
    ("init:init", "Write a recipe for some data and this machine."),
    ("check:check", "Validate a recipe."),
    ("plan:plan", "Say which stages would run, and why."),
    ("run:run", "Build what has changed, and make a release."),
    ("chat:chat", "Talk to a release."),
    ("serve:serve", "Serve a release with OpenAI's API."),
    ("predict:predict", "Answer every row of a file."),
    ("review:review", "Write a sheet for a person to correct, or read it back."),
    ("verify:verify", "Check a release against its signed receipt."),
    ("up:up", "Start the Dagster UI, schedules and sensors."),
    ("status:status", "Show each recipe's live release and last run."),
    ("releases:releases", "List a recipe's releases with their scores."),
    ("releases:rollback", "Make an earlier release live."),
    ("run:promote", "Release a candidate that the gate refused."),
    ("releases:confirm", "Settle a publishing request that got no answer."),
    ("doctor:doctor", "Check this machine, and whether recipes can run on it."),
    ("gc:gc", "Free disk space."),
    ("new_key:new_key", "Start a new signing key after one is lost."),
    ("sweep:sweep", "Search for the best settings."),
    ("api:api", "Take fine-tuning jobs over HTTP."),
    ("k8s:k8s", "Write the Kubernetes manifests."),
    ("check:schema", "Print the recipe's JSON Schema, for editors."),
):
    app.command(short_help=summary)(resolve_name(f"xtrain_dagster.cli.{place}"))
app.add_typer(data.app, name="data", short_help="Show and trace rows.")
app.add_typer(backend.app, name="backend", short_help="Install other trainers and servers.")
app.add_typer(scaling.app, name="scaling", short_help="Predict a large run from small ones.")


@app.callback(invoke_without_command=True)
def _options(
    context: typer.Context,
    version: bool = typer.Option(False, "--version", help="Print the version."),
) -> None:
    if context.invoked_subcommand not in ("up", "api", "serve"):  # Workers would inherit them.
        for name in SECRETS:
            os.environ.pop(name, None)
    if version:
        print(f"xtrain {VERSION}")
        raise typer.Exit


def main(arguments: list[str] | None = None) -> int:
    # Loading Dagster makes many lasting objects, which the default would scan again and again,
    # and several times more as the interpreter ends.
    gc.set_threshold(20_000)
    atexit.register(gc.freeze)
    arguments = sys.argv[1:] if arguments is None else arguments
    if isinstance(sys.stdout, io.TextIOWrapper):  # A row may hold what the locale cannot print.
        sys.stdout.reconfigure(errors="backslashreplace")
    as_json = "--json" in arguments
    try:
        code: int = app(arguments or ["--help"], prog_name="xtrain", standalone_mode=False) or 0
    except XtrainError as error:
        return report_error(error, as_json=as_json)
    except typer.Abort:
        code = INTERRUPTED
    except typer.TyperException as error:
        return report_error(
            UsageError(f"{error.format_message()} See xtrain --help."), as_json=as_json
        )
    except Exception as error:
        code = report_error(as_expected(error), as_json=as_json)
        if not is_disk_full(error):
            raise
    if code == INTERRUPTED and as_json:
        print_failure(code, "Interrupted.")
    return code
