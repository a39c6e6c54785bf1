import json
import shlex
import subprocess
import sys
from contextlib import suppress
from unittest.mock import Mock

import pytest
import typer

from xtrain_dagster.cli.main import app, main


def commands(group=None, words=()):
    """Each command that does something, by the words that name it."""
    for name, command in (group or typer.main.get_command(app)).commands.items():
        if hasattr(command, "commands"):
            yield from commands(command, (*words, name))
        else:
            yield (*words, name), command


@pytest.mark.parametrize(
    ("words", "command"), [*commands()], ids=[" ".join(w) for w, _ in commands()]
)
def test_each_command_has_an_example_that_its_own_parser_takes(words, command, capsys):
    assert main([*words, "--help"]) == 0
    assert "Example: " in capsys.readouterr().out
    example = command.help.partition("Example: ")[2].partition("\n")[0]
    typed = shlex.split(example.partition(" > ")[0].partition(" | ")[0])
    start = typed.index("xtrain") + 1
    assert tuple(typed[start : start + len(words)]) == words
    command.make_context(words[-1], typed[start + len(words) :])


def test_help_imports_nothing_heavy():
    script = "import sys; from xtrain_dagster.cli.main import main; main(['--help']); "
    script += "print(*sys.modules, file=sys.stderr)"
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert "init" in result.stdout
    assert not {"dagster", "numpy", "pydantic", "rich", "torch", "yaml"} & set(
        result.stderr.split()
    )


@pytest.mark.parametrize(
    ("typed", "offered"),
    [
        ("xtrain rel", ["releases"]),
        ("xtrain run ti", ["tiny"]),
        ("xtrain run tiny --to ch", ["checkpoint"]),
        ("xtrain run tiny --sen", ["--send"]),
    ],
)
def test_the_shell_completes_commands_recipes_and_stages(
    bench, monkeypatch, capsys, typed, offered
):
    bench.recipe()
    monkeypatch.setenv("_XTRAIN_COMPLETE", "complete_bash")
    monkeypatch.setenv("COMP_WORDS", typed)
    monkeypatch.setenv("COMP_CWORD", str(typed.count(" ")))
    with pytest.raises(SystemExit):
        main([])
    assert capsys.readouterr().out.split() == offered


def test_json_holds_one_object_after_a_surprise_and_after_ctrl_c(capsys, monkeypatch):
    for error, code in ((RuntimeError("odd"), 1), (KeyboardInterrupt(), 130)):
        monkeypatch.setattr("xtrain_dagster.apps.init.saving.name_from", Mock(side_effect=error))
        with suppress(RuntimeError):
            assert main(["init", "rows.csv", "--json"]) == 130
        assert json.loads(capsys.readouterr().out)["exit_code"] == code


@pytest.mark.parametrize("option", ["--api-host", "--allow-root", "--max-queue"])
def test_up_refuses_the_apis_options_without_the_api(capsys, option):
    assert main(["up", option, "1"]) == 2
    assert f"{option} is for the job API" in capsys.readouterr().err
