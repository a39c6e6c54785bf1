"""`xtrain data show`, `xtrain data why` and `xtrain gc --purge-excluded`."""

import shutil

import pytest

from tests.product import TRAIN, xtrain, xtrain_json
from tests.stages.data.rig import Shards, prose, qa
from tests.tiny import topic_rows, write_jsonl
from xtrain_dagster.base.home import Home
from xtrain_dagster.cli.main import main
from xtrain_dagster.stages.data.trace import trace_rows

ROWS = topic_rows(30)


def why(capsys, *words):
    code, printed = xtrain_json(capsys, "data", "why", *words)
    assert code == 0, printed
    return printed["rows"]


def test_show_builds_the_tokens_and_colours_those_that_are_trained_on(bench):
    write_jsonl(bench.data / "a.jsonl", [qa(f"[red]{n}\x1b[2J", "[b]ok") for n in range(10)])
    done = xtrain(
        "data", "show", bench.recipe(), "-n", "2", FORCE_COLOR="1", TERM="xterm", NO_COLOR=""
    )
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("\x1b[32m[b]ok<|im_end|>\x1b[0m") == 2
    assert "[red]" in done.stdout
    assert "\x1b[2J" not in done.stdout


def test_show_marks_both_sides_of_a_pair_without_colour(bench, capsys):
    pairs = [{"prompt": row["prompt"], "chosen": "yes", "rejected": "no"} for row in ROWS]
    write_jsonl(bench.data / "a.jsonl", pairs)
    changes = {"train.method": {"kind": "dpo"}}
    row = Shards(bench, changes, "token_shards").train[7]
    assert main(["data", "show", "tiny", "--id", row.id[:8]]) == 0
    printed = capsys.readouterr().out
    asked = f"<|im_start|>user\n{row.messages[0]['content']}<|im_end|>\n<|im_start|>assistant\n"
    assert printed.count(row.id) == 2
    assert f"chosen\n{asked}⟦yes<|im_end|>⟧\n" in printed
    assert f"rejected\n{asked}⟦no<|im_end|>⟧\n" in printed
    code, refused = xtrain_json(capsys, "data", "show", "tiny", "--validation")
    assert (code, "holds out no rows" in refused["error"]) == (2, True)


def test_why_tells_each_rows_fate(bench, capsys):
    text = f'Say "Café" {prose(1, 9)}'
    rows = [qa(text, "ok"), qa(text, "ok"), qa(f"{text}!", "ok"), {"title": "x"}]
    rows += [qa(prose(2, 90), "too long")]
    write_jsonl(
        bench.data / "a.jsonl", [row | {"n": f"T-{n}"} for n, row in enumerate(rows + ROWS)]
    )
    changes = {"data.dedupe.minhash": True, "data.id_column": "n", "data.seq_len": 128}
    Shards(bench, changes, "token_shards")

    kept, copy, near = why(capsys, 'say  "CAFÉ"')
    assert (kept["place"], kept["fate"], kept["stands_for"]) == ("a.jsonl:1", "train", [near["id"]])
    assert (copy["reason"], copy["in_favour_of"]["place"]) == ("exact_duplicate", "a.jsonl:1")
    assert (near["reason"], near["in_favour_of"]["id"]) == ("near_duplicate", kept["id"])
    assert why(capsys, "tiny", near["id"][:10]) == why(capsys, "T-2") == [near]
    assert "its columns: title" in why(capsys, "a.jsonl:4")[0]["detail"]
    assert why(capsys, "too long")[0]["reason"] == "nothing_to_learn"
    assert main(["data", "why", "T-2"]) == 0
    assert f"in favour of   a.jsonl:1 ({kept['id']})" in capsys.readouterr().out

    held = Shards(bench, changes | {"data.eval_split": 0.3}).eval[0]
    assert why(capsys, held.id)[0]["fate"] == "validation"


def test_why_names_the_releases_even_after_the_row_and_the_store_are_gone(released, capsys):
    text = TRAIN[0]["prompt"]
    (row,) = why(capsys, text)
    assert (row["place"], row["releases"]) == ("rows.jsonl:1", [1])

    write_jsonl(released.data / "rows.jsonl", [*TRAIN[1:], qa("brand new", "x")])
    released.build("dataset_shards")
    assert why(capsys, "brand new")[0]["releases"] == []
    assert why(capsys, text) == [row | {"fate": "gone"}]
    shutil.rmtree(released.folder / "home" / "store")
    assert why(capsys, row["id"])[0]["releases"] == [1]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["no such words"], "No row of tiny matches"),
        (["other", "red"], "other has not read its data"),
        (["not", "in", "quotes"], "Give the text in quotes"),
    ],
)
def test_why_says_when_it_has_no_answer(bench, capsys, words, message):
    Shards(bench)
    code, printed = xtrain_json(capsys, "data", "why", *words)
    assert (code, message in printed["error"]) == (2, True)


def test_gc_purges_the_rows_that_a_recipe_excludes(bench, capsys):
    row = Shards(bench).train[0]
    (bench.data.parent / "forget.txt").write_text(row.id)
    Shards(bench, {"data.exclude": "forget.txt"})
    for rows in (1, 0):
        code, printed = xtrain_json(capsys, "gc", "--purge-excluded")
        assert (code, printed["purged"]["rows"]) == (0, rows)
    assert why(capsys, row.id)[0]["reason"] == "excluded"
    (bench.data.parent / "broken.yaml").write_text("data: [")
    code, printed = xtrain_json(capsys, "gc", "--purge-excluded")
    assert (code, "broken.yaml" in printed["error"]) == (2, True)


def test_why_gives_a_rows_fate_when_the_last_run_made_a_release(released):
    (trace,) = trace_rows(Home.from_environment(), "tiny", "rows.jsonl:1")
    assert TRAIN[0]["prompt"] in trace.text
    assert (trace.fate, trace.releases) == ("train", (1,))
