"""An excluded row stays out, and a purge takes its text from everything."""

import json
import re
import tarfile

import pyarrow.parquet as pq
import pytest

from tests.paths import HOMES
from tests.product import (
    DEFAULT_GATE,
    TEST,
    TRAIN,
    built,
    gated_recipe,
    run_here,
    xtrain_json,
)
from tests.stages.data.rig import Shards, assistant, prose, qa, said, user
from tests.tiny import topic_rows, write_jsonl
from xtrain_dagster.base.files import files_under
from xtrain_dagster.base.home import Home
from xtrain_dagster.cli.main import main
from xtrain_dagster.releases.released import open_release
from xtrain_dagster.stages.data.excluded_hashes import lasting_id
from xtrain_dagster.stages.data.quotes import Quotes, openings_of, turns_of
from xtrain_dagster.stages.data.row import Row
from xtrain_dagster.stages.data.wording import fingerprint
from xtrain_dagster.stages.evaluate.report import Report

SECRET = "Zofia Quixberg of 12 Mill Lane asks why her card was swallowed on Friday"
LISTED = {"data.exclude": "forget.txt"}


def forget(bench, *entries):
    (bench.data.parent / "forget.txt").write_text("\n".join(entries))


def entry_for(row):
    return lasting_id(fingerprint(row["prompt"].lower()), fingerprint(row["completion"]))


def holders(word):
    """The files of the home that have it, in any case, with Parquet unpacked."""

    def content(path):
        unpacked = str(pq.read_table(path).to_pylist()) if path.suffix == ".parquet" else ""
        return path.read_bytes() + unpacked.encode()

    root, pattern = Home.from_environment().root, re.compile(word.encode(), re.I)
    return [str(p.relative_to(root)) for p in files_under(root) if pattern.search(content(p))]


@pytest.mark.parametrize(
    "edit",
    [
        {"data.system_prompt": "Be brief."},
        {"data.transform": "edit:shout"},
        {"train.method": {"kind": "grpo", "rewards": ["exact_match"]}},
    ],
    ids=["system prompt", "transform", "method"],
)
@pytest.mark.parametrize("run_between", [True, False])
def test_a_rows_id_keeps_it_out_whatever_else_changes(bench, edit, run_between):
    write_jsonl(bench.data / "a.jsonl", [qa(SECRET, "card"), *TRAIN[:20]])
    (bench.data.parent / "edit.py").write_text(
        "shout = lambda r: r | {'prompt': r['prompt'][::-1]}"
    )
    (row,) = (row for row in Shards(bench).train if SECRET in said(row))
    forget(bench, row.id)
    if run_between:
        Shards(bench, LISTED)
    shards = Shards(bench, LISTED | edit)
    assert shards.fates == {("a.jsonl", 1): "excluded"}
    assert "match no row" not in shards.notices


def test_near_copies_stay_out_even_after_the_row_has_left_the_data(bench):
    rows = [qa(SECRET, "card"), qa(SECRET.replace("Friday", "Fridays"), "card")]
    write_jsonl(bench.data / "a.jsonl", [*rows, *TRAIN[:20]])
    forget(bench, entry_for(rows[0]))
    assert Shards(bench, LISTED).fates == {("a.jsonl", 1): "excluded", ("a.jsonl", 2): "excluded"}
    write_jsonl(bench.data / "a.jsonl", [qa(f"Re: {SECRET}", "card"), *TRAIN[:20]])
    assert Shards(bench, LISTED).fates == {("a.jsonl", 1): "excluded"}
    assert holders("Quixberg") == []


def test_a_row_that_only_the_transform_can_read_stays_out_under_a_new_template(bench, capsys):
    rows = [{"body": text, "team": "card"} for text in (SECRET, *(prose(n, 9) for n in range(20)))]
    write_jsonl(bench.data / "a.jsonl", rows)
    code, changes = bench.data.parent / "edit.py", {"data.transform": "edit:f"}
    code.write_text("f = lambda r: {'prompt': 'Ticket: ' + r['body'], 'completion': r['team']}")
    Shards(bench, changes)
    forget(bench, xtrain_json(capsys, "data", "why", "Quixberg")[1]["rows"][0]["exclude_as"])
    code.write_text("f = lambda r: {'prompt': r['body'][::-1], 'completion': r['team']}")
    assert Shards(bench, changes | LISTED).fates == {("a.jsonl", 1): "excluded"}


def test_a_row_that_holds_the_excluded_prompt_goes_too(bench):
    turns = [user(SECRET), assistant("card"), user(prose(1)), assistant(prose(2))]
    rows = [qa(SECRET, "card"), qa(SECRET, prose(3)), {"messages": turns}]
    write_jsonl(bench.data / "a.jsonl", [*rows, *TRAIN[:20]])
    forget(bench, entry_for(rows[0]))
    assert [*Shards(bench, LISTED).fates] == [("a.jsonl", line) for line in (1, 2, 3)]


def test_rows_that_differ_in_their_system_turn_alone_are_not_one_row(bench):
    rows = [qa("Which team?", row["completion"], system=row["prompt"]) for row in TRAIN[:40]]
    write_jsonl(bench.data / "a.jsonl", rows)
    forget(bench, Shards(bench).train[0].id)
    assert len(Shards(bench, LISTED).dropped) == 1


@pytest.mark.parametrize(("key", "line"), [("T-40", "T-40 #asked in May"), ("No #17", "No #17")])
def test_an_entry_may_have_a_comment_or_a_number_sign(bench, key, line):
    others = [row | {"id": n} for n, row in enumerate(TRAIN[:20])]
    write_jsonl(bench.data / "a.jsonl", [qa(SECRET, "card", id=key), *others])
    forget(bench, line)
    shards = Shards(bench, LISTED | {"data.id_column": "id"})
    assert (len(shards.dropped), "match no row" in shards.notices) == (1, False)


def test_an_opening_that_all_rows_share_is_no_quotation():
    def asked(text):
        lead = "Please classify the following support ticket: "
        return Row("id", "conversation", (user(lead + text),))

    others = [text for n in range(20) for text, _ in turns_of(asked(prose(n, 5)))]
    quotes = Quotes(openings_of(asked(SECRET), others))
    assert quotes.are_in(asked(SECRET).messages[0]["content"][:100])
    assert not quotes.are_in(asked(prose(1, 5)).messages[0]["content"])


def test_an_item_that_is_only_in_a_suite_is_erased_and_xtrains_own_words_are_not(released, capsys):
    write_jsonl(released.data / "more.jsonl", [qa("baseline", "tool")])
    gated_recipe(released, LISTED)
    (found,) = xtrain_json(capsys, "data", "why", TEST[0]["prompt"])[1]["rows"]
    forget(released, found["exclude_as"], entry_for(qa("baseline", "tool")))
    assert xtrain_json(capsys, "gc", "--purge-excluded")[0] == 0
    assert holders(TEST[0]["prompt"]) == []
    report = Report.read(
        released.folder / "home/releases/tiny/live/reports/eval_report/report.json"
    )
    assert report.tasks[0].against("baseline")


def test_rows_that_share_only_a_template_with_it_stay_in(bench):
    rows = [qa(f"{prose(0, 60)} {prose(n, 4)}", "ok") for n in range(1, 41)]
    write_jsonl(bench.data / "a.jsonl", rows)
    forget(bench, entry_for(rows[0]))
    assert Shards(bench, LISTED).fates == {("a.jsonl", 1): "excluded"}


def test_data_why_gives_an_entry_that_holds_in_any_home(bench, capsys):
    write_jsonl(bench.data / "a.jsonl", [qa(SECRET, "card"), *TRAIN[:20]])
    Shards(bench, {"data.system_prompt": "Be brief."})
    (found,) = xtrain_json(capsys, "data", "why", "Quixberg")[1]["rows"]
    assert found["exclude_as"] == entry_for(qa(SECRET, "card"))


@pytest.mark.parametrize("blank", [{"prompt": "", "completion": ""}, {"prompt": None}, {}])
def test_a_record_that_the_newest_export_blanks_is_gone(bench, blank):
    others = [row | {"id": n} for n, row in enumerate(TRAIN[:20])]
    write_jsonl(bench.data / "1.jsonl", [qa(SECRET, "card", id="T-1"), *others])
    write_jsonl(bench.data / "2.jsonl", [blank | {"id": "T-1"}])
    assert Shards(bench, {"data.id_column": "id"}).fates["1.jsonl", 1] == "superseded"


@pytest.mark.parametrize(
    "quoted",
    [
        json.dumps(json.dumps("Zażółć <it's>\nmy_card 4111-1111 & more of it here")),
        "| zażółć \\<it\\'s\\> my\\_card 4111\\-1111 \\& more of it h… |",
        "<td>Zażółć &lt;it&#39;s&gt;\nmy_card 4111-1111 &amp; more of it here</td>",
    ],
)
def test_a_quotation_is_found_however_it_is_escaped(quoted):
    turn = {"role": "user", "content": "Zażółć <it's>\nmy_card 4111-1111 & more of it here"}
    quotes = Quotes(openings_of(Row("id", "conversation", (turn,))))
    assert quotes.are_in(quoted)
    assert not quotes.are_in(quoted.replace("4111", "4112"))


def test_a_purge_leaves_the_text_nowhere_and_the_receipts_verify(bench, capsys):
    trained, tested = qa(SECRET, "fruit"), qa("Quixberg of Mill Lane wants a new red pear", "fruit")
    write_jsonl(bench.data / "rows.jsonl", [trained, trained, *TRAIN])
    write_jsonl(bench.data.parent / "test.jsonl", [*TEST, tested])
    forget(bench)
    whole = {"train.method.kind": "full", "train.optimizer.lr": 0.003, "train.schedule.epochs": 8}
    recipe = gated_recipe(bench, LISTED | whole | {"data.seq_len": 128})
    built(run_here(recipe))
    shifted = [row | {"completion": TRAIN[n - 1]["completion"]} for n, row in enumerate(TRAIN)]
    bad = write_jsonl(bench.data / "bad.jsonl", [tested, qa(SECRET, "tool"), *shifted])
    assert "quixberg" in run_here(recipe).error
    places = {path.split("/")[0] for path in holders("Quixberg")}
    assert places == {"dagster", "recipes", "releases", "store"}

    bad.unlink()
    forget(bench, entry_for(trained), entry_for(tested))
    assert xtrain_json(capsys, "gc", "--purge-excluded", "--dry-run")[0] == 0
    assert {path.split("/")[0] for path in holders("Quixberg")} == places
    assert [*Home.from_environment().store.rglob("replies.json")]
    assert xtrain_json(capsys, "gc", "--purge-excluded")[0] == 0
    assert holders("Quixberg") == []
    assert not [*Home.from_environment().store.rglob("replies.json")], "one is to the erased item"
    code, verified = xtrain_json(capsys, "verify", "tiny")
    assert (code, "reports/eval_report/accepted.json" in verified["erased"]) == (0, True)
    release = Home.from_environment().releases / "tiny" / "0001"
    assert open_release(release).probes.items

    outcome = run_here(recipe)
    assert outcome.stages["eval_report"].metrics["tasks"]["topics"]["items"] == 60
    assert "published_listing" in built(outcome)
    assert holders("Quixberg") == [], "the files still have the rows, and nothing stores them anew"

    (record,) = release.glob("erasures/*.json")
    record.write_bytes(record.read_bytes().replace(b'"payload": "e', b'"payload": "f'))
    code, verified = xtrain_json(capsys, "verify", "tiny", "--release", 1)
    assert {"erasures/0001.json", "reports/eval_report/accepted.json"} <= {
        each["file"] for each in verified["differences"]
    }


def test_with_too_few_accepted_items_left_the_live_release_stays(released):
    write_jsonl(released.data / "old-test.jsonl", TEST[:40])
    forget(released, *map(entry_for, TEST[:40]))
    outcome = run_here(gated_recipe(released, LISTED | {"train.optimizer.lr": 0.0051}))
    assert outcome.exit_code == 3
    assert re.search(r"4\d of the items that release 1 was accepted on are excluded", outcome.error)


def test_a_release_of_format_1_keeps_the_rest_of_its_test(tmp_path, capsys):
    with tarfile.open(HOMES / "0.1.0.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    recipe = tmp_path / "recipes/tiny.yaml"
    recipe.write_text(recipe.read_text().replace("data:\n", "data:\n  exclude: forget.txt\n", 1))
    write_jsonl(tmp_path / "recipes/data/leak.jsonl", TEST[:1])
    (tmp_path / "recipes/forget.txt").write_text(entry_for(TEST[0]))
    changes = {"model.name": str(tmp_path / "root" / "small")}
    assert main(["new-key"]) == 0
    assert run_here("tiny", overrides=changes, to="source_rows").ok
    assert holders(TEST[0]["prompt"])
    assert xtrain_json(capsys, "gc", "--purge-excluded")[0] == 0
    assert holders(TEST[0]["prompt"]) == []
    assert xtrain_json(capsys, "verify", "tiny")[0] == 0
    write_jsonl(tmp_path / "recipes/test.jsonl", topic_rows(9, seed=4))
    untrained = changes | DEFAULT_GATE | {"train.schedule.max_steps": 1}
    assert "(release 2) on 59 items" in run_here("tiny", overrides=untrained).error


@pytest.mark.slow
def test_a_reply_that_became_a_label_goes_once_its_release_is_pruned(released):
    bench, row = released, {"prompt": "which one is this", "completion": f"{SECRET} "}
    write_jsonl(bench.data / "notes.jsonl", [row])
    changes = {"data.labels": "auto", "eval.regression.release_threshold_pct": -100}
    built(run_here(gated_recipe(bench, changes)))
    assert "releases/tiny/0002/bundle/bundle.json" in holders("Quixberg")
    (found,) = (each for each in Shards(bench).train if SECRET in str(each.messages))
    forget(bench, found.id)
    built(run_here(gated_recipe(bench, changes | LISTED)))
    assert main(["gc", "--purge-excluded"]) == 0
    assert holders("Quixberg") == ["releases/tiny/0002/bundle/bundle.json"]
    # The release that the live one was compared with keeps its weights.
    built(run_here(gated_recipe(bench, changes | LISTED | {"meta.seed": 5})))
    assert main(["gc", "--keep", "1"]) == main(["gc", "--purge-excluded"]) == 0
    assert holders("Quixberg") == []
