"""`source: feedback`: which entries become rows, and which of two on one prompt wins."""

import sqlite3

import pytest

from tests.product import xtrain_json
from tests.stages.data.rig import Shards, assistant, prose, qa, refusal, said, system, user
from tests.stages.data.said import MIXED, NAME, entry, give, log_of
from tests.tiny import write_jsonl
from xtrain_dagster.base.errors import StageError
from xtrain_dagster.core.stage import Silence, run_build
from xtrain_dagster.pipeline.graph import STAGES
from xtrain_dagster.pipeline.run import Run
from xtrain_dagster.stages.data.eval_sets.items import read_items
from xtrain_dagster.stages.evaluate.stages import read_answering
from xtrain_dagster.store.entry import PAGE


def ticket(number):
    return f"ticket {prose(number, 5)}"


ROWS = [qa(ticket(n), "ab"[n % 2], key=f"T{n}") for n in range(30)]
LABELS = MIXED | {"data.labels": "auto"}
ALONE = {"data.source": "feedback", "data.path": None}
TESTED = {"data.test_split": 0.3, "eval.suites": [{"name": "own", "metric": "exact_match"}]}


@pytest.fixture(autouse=True)
def _rows(bench):
    write_jsonl(bench.data / "rows.jsonl", ROWS)


def added(shards):
    return shards.said - {(row["prompt"], row["completion"]) for row in ROWS}


def test_the_latest_entry_for_an_id_is_a_row_unless_it_is_a_bad_rating(bench):
    assert "data.mix[0] has no feedback yet" in Shards(bench, MIXED).notices
    give(
        bench,
        ("c1", "one", "a", "b"),
        ("c1", "one", "a", "c"),
        ("c2", "two", "a", True),
        ("c3", "three", "a", True),
        ("c3", "three", "a", False),
        ("c4", [user("four"), user("twice")], "a", "b"),
    )
    shards = Shards(bench, MIXED)
    assert added(shards) == {("one", "c"), ("two", "a")}
    fates = {1: "superseded", 4: "superseded", 5: "rejected", 6: "invalid"}
    assert shards.fates == {(NAME, line): reason for line, reason in fates.items()}
    assert (
        "1 entries of feedback are invalid and were dropped, such as feedback:6" in shards.notices
    )


def test_each_method_takes_what_it_can_learn_from(bench):
    give(bench, *((f"c{n}", f"question {n}", "wrong", "right") for n in range(10)))
    give(bench, ("up", "liked", "fine", True), ("down", "disliked", "poor", False))
    give(bench, entry("cut", "long", "It beg", False, is_whole=False))

    def shards(kind, **more):
        return Shards(bench, ALONE | {"train.method": {"kind": kind, **more}})

    pairs = shards("dpo")
    assert [(r.chosen, r.rejected) for r in pairs.train] == 10 * [
        ((assistant("right"),), (assistant("wrong"),))
    ]
    fates = {11: "unpaired", 12: "rejected", 13: "rejected"}
    assert pairs.fates == {("feedback", line): reason for line, reason in fates.items()}
    judged = sorted((row.chosen[0]["content"], row.label) for row in shards("kto").train)
    assert judged == [
        ("fine", True),
        ("poor", False),
        *10 * [("right", True)],
        *10 * [("wrong", False)],
    ]
    capped = Shards(bench, ALONE | {"train.method": {"kind": "kto"}, "data.max_samples": 9})
    assert len(capped.said) == 9
    prompts = shards("grpo", rewards=[{"name": "exact_match"}])
    assert sorted(row.text for row in prompts.train) == ["fine", *10 * ["right"]]


def test_a_chats_earlier_replies_are_neither_learnt_nor_tested_nor_labels(bench):
    chats = [[user(f"hello {n}"), assistant("unrated"), user(f"so, {n}?")] for n in range(12)]
    give(bench, *((f"c{n}", chat, "a", "b") for n, chat in enumerate(chats)))
    shards = Shards(bench, LABELS | TESTED)
    rows = [row for row in shards.train + shards.test if len(row.messages) == 4]
    assert [row.messages[1] for row in rows] == 12 * [assistant("unrated", weight=0)]
    assert any(len(row.messages) == 4 for row in shards.test)
    items = [item for task in read_items(shards.path).values() for item in task]
    assert {item.reference for item in items} <= {"a", "b"}


def test_the_served_system_prompt_follows_the_recipe_and_a_clients_stays(bench):
    give(
        bench,
        entry("c1", [system("Old."), user("one")], "a", True, has_default_system=True),
        entry("c2", [system("Mine."), user("two")], "a", True),
    )

    def prompts(changes):
        return {each for each in Shards(bench, MIXED | changes).said if "ticket" not in each[-2]}

    assert prompts({"data.system_prompt": "New."}) == {("New.", "one", "a"), ("Mine.", "two", "a")}
    assert prompts({}) == {("one", "a"), ("Mine.", "two", "a")}
    write_jsonl(bench.data / "rows.jsonl", [row | {"system": "Theirs."} for row in ROWS])
    assert prompts({}) == {("Theirs.", "one", "a"), ("Mine.", "two", "a")}
    run = Run(bench.invocation(MIXED), ["answering"])
    answering, _ = run.obtain(
        STAGES["answering"], lambda s, job: run_build(s.build, job, Silence())
    )
    assert read_answering(answering).system_prompt == "Theirs."


def test_of_labels_the_latest_on_a_prompt_wins_and_a_correction_beats_the_file(bench):
    give(
        bench,
        ("c1", "one", "x", "a"),
        ("c2", "One ", "x", "b"),
        ("c3", "two", "a", True),
        ("c4", "two", "a", False),
        ("c5", ticket(0), "x", "b"),
        ("c6", ticket(1), "x", "a"),
        ("c7", ticket(1), "b", True),
        ("c8", ticket(2), "a", False),
        ("c9", [system("Other."), user(ticket(3))], "x", "a"),
    )
    shards = Shards(bench, LABELS)
    other = ("Other.", ticket(3), "a")
    assert added(shards) == {("One ", "b"), (ticket(0), "b"), other}
    assert [place for place in shards.fates if place[0] != NAME] == [("rows.jsonl", 1)]
    free = Shards(bench, MIXED)
    assert {("one", "a"), ("One ", "b"), (ticket(0), "a")} <= free.said


POLICY = (
    "You can return any item bought online within {} days of delivery for a full refund, as long "
    "as it is unused and in its original packaging. Refunds go to the original payment method{}"
).format


@pytest.mark.parametrize("keep", ["first", "newest"])
def test_a_small_edit_is_a_correction_and_no_near_duplicate(bench, keep):
    asked = [f"refund {prose(n, 12)}" for n in range(100, 105)]
    files = [qa(asked[n], POLICY(30, ".")) for n in (0, 2)] + [qa(asked[3], "a")]
    files.append(qa(f"{asked[0]}?", POLICY(30, ".")))
    write_jsonl(bench.data / "rows.jsonl", ROWS + files)
    give(
        bench,
        ("c1", asked[0], POLICY(30, "!"), POLICY(14, ".")),
        ("c2", asked[1], "No.", POLICY(14, ".")),
        ("c3", asked[1], POLICY(14, "!"), POLICY(60, ".")),
        ("c4", asked[2], "No.", POLICY(14, ".")),
        ("c5", asked[3], "b", True),
        ("c6", asked[4], "No.", POLICY(14, ".")),
        ("c7", f"{asked[4]}?", "No.", POLICY(14, ".")),
    )
    shards = Shards(bench, MIXED | {"data.dedupe": {"minhash": True, "keep": keep}})
    rows = {(prompt.rstrip("?"), answer) for prompt, answer in added(shards)}
    days = ((0, 14), (1, 60), (2, 14), (2, 30), (4, 14))
    expected = {(asked[n], POLICY(d, ".")) for n, d in days} | {(asked[3], each) for each in "ab"}
    if keep == "newest":  # The copy is the row that is kept, and has another prompt.
        expected.add((asked[0], POLICY(30, ".")))
    assert (rows, len(added(shards))) == (expected, len(expected))
    assert "2 prompts come with more than one answer" in shards.notices


def test_a_small_edit_is_no_semantic_duplicate(bench, tiny_model):
    write_jsonl(bench.data / "rows.jsonl", [*ROWS, qa("refund?", POLICY(30, "."))])
    give(bench, ("c1", "refund?", "No.", POLICY(14, ".")), ("c2", "refund?", POLICY(30, "!"), True))
    semantic = {"model": str(tiny_model), "threshold": 0.98}
    fates = Shards(bench, MIXED | {"data.dedupe.semdedup": semantic}).fates
    assert [fates.get((NAME, line)) for line in (1, 2)] == [None, "semantic_duplicate"]


def test_a_refined_correction_still_overrules_and_a_rejected_one_does_not(bench):
    give(bench, ("c1", ticket(0), "a", "Bob"), ("c2", ticket(0), "Bob", "Bob Smith"))
    give(bench, ("c3", ticket(2), "a", "Bob"), ("c4", ticket(2), "Bob", False))
    give(bench, ("c5", ticket(4), "a", "Bob"), ("c6", ticket(4), "Bob", "a"))
    rows = {each for each in Shards(bench, MIXED).said if each[0] in map(ticket, (0, 2, 4))}
    assert rows == {(ticket(0), "Bob Smith"), (ticket(2), "a"), (ticket(4), "a")}


@pytest.mark.parametrize(("labels", "kind"), [("auto", "lora"), (["a", "b"], "kto")])
def test_feedback_with_a_label_that_is_gone_is_dropped_and_overrules_nothing(bench, labels, kind):
    give(bench, ("c1", "one", "a", True), ("c2", "one", "a", "old"), ("c3", ticket(0), "a", "old"))
    if kind == "kto":
        rated = [row | {"label": bool(n % 3 < 2)} for n, row in enumerate(ROWS)]
        write_jsonl(bench.data / "rows.jsonl", rated)
    shards = Shards(bench, MIXED | {"data.labels": labels, "train.method": {"kind": kind}})
    assert shards.fates == {(NAME, 2): "unlisted", (NAME, 3): "unlisted"}
    assert len(shards.train) == 31
    assert "their label: 'old'." in shards.notices
    rows = 4 if kind == "kto" else 2  # To KTO, a correction is a good row and a bad one.
    assert f"| unlisted | {rows} |" in (shards.path / PAGE).read_text()


def test_a_corrected_row_of_eval_path_stays_a_validation_row(bench):
    write_jsonl(bench.data.parent / "val.jsonl", [qa("one", "a"), qa("two", "a")])
    give(bench, entry("row-1", "one", "a", "b", row="1"))
    shards = Shards(bench, LABELS | {"data.eval_path": "val.jsonl"})
    assert sorted(map(said, shards.held)) == [("one", "b"), ("two", "a")]
    assert not added(shards)


def test_a_bad_rating_is_traced_and_excluded_like_a_row(bench, capsys):
    completion, prompt = "chatcmpl-" + "a1" * 16, "I live at Quix street"
    give(bench, (completion, prompt, "a", False), ("c2", prompt, "a", "b"))
    Shards(bench, MIXED)
    bad, _ = xtrain_json(capsys, "data", "why", "Quix street")[1]["rows"]
    assert (bad["place"], bad["reason"]) == (f"{NAME}:1", "rejected")
    for name in (completion, bad["exclude_as"]):
        (bench.data.parent / "out.txt").write_text(name)
        shards = Shards(bench, MIXED | {"data.exclude": "out.txt"})
        assert shards.fates == {(NAME, 1): "excluded", (NAME, 2): "excluded"}
        assert "match no row" not in shards.notices


def test_a_reviews_verdict_holds_until_the_files_row_is_changed(bench):
    ids = {said(row)[0]: row.id for row in Shards(bench, MIXED).train}
    prompts = [ticket(n) for n in (0, 2, 4)]
    verdicts = zip(prompts, ("mended", False, True), strict=True)
    give(bench, *(entry(f"row-{ids[p]}", p, "a", verdict, row=ids[p]) for p, verdict in verdicts))

    def answers():
        return sorted(each for each in Shards(bench, MIXED).said if each[0] in prompts)

    assert answers() == [(prompts[0], "mended"), (prompts[2], "a")]
    changed = [qa(prompts[0], "newer"), qa(prompts[1], "newer")]
    write_jsonl(bench.data / "rows.jsonl", [*ROWS[1::2], *ROWS[6::2], *changed])
    assert answers() == [(prompts[0], "newer"), (prompts[1], "newer")]


@pytest.mark.parametrize("naming", [{"data.id_column": "key"}, {"data.transform": "loud:shout"}])
def test_a_prompt_keeps_its_side_however_it_is_corrected(bench, naming):
    rows = [qa(ticket(n), "abcd"[n % 4], key=f"T{n}") for n in range(40)]
    write_jsonl(bench.data / "rows.jsonl", rows)
    code = "def shout(row):\n    return row | {'prompt': 'Sort: ' + row['prompt']}\n"
    (bench.data.parent / "loud.py").write_text(code)
    changes = LABELS | TESTED | naming | {"data.test_split": 0.1, "data.eval_split": 0.2}

    def sides():
        shards = Shards(bench, changes)
        return [{said(row)[0] for row in side} for side in (shards.train, shards.eval, shards.test)]

    before = sides()
    prompts = sorted(set().union(*before))
    assert len(prompts) == 40
    assert all(before)
    for label in "ab":
        give(bench, *((f"{label}{n}", prompt, "x", label) for n, prompt in enumerate(prompts)))
        assert sides() == before


def test_feedback_is_capped_only_by_a_weight_a_sample_or_a_window(bench):
    give(bench, *((f"c{n}", f"question {n}", "a", "b", n) for n in range(70)))

    def taken(**fields):
        return added(Shards(bench, {"data.mix": [{"source": "feedback", **fields}]}))

    assert len(taken()) == 70
    assert len(taken(weight=0.5)) == 15
    assert taken(window_days=2.5) == {(f"question {n}", "b") for n in range(3)}
    sample = {prompt for prompt, _ in taken(max_samples=5)}
    give(bench, *((f"again{n}", f"question {n}", "b", "c") for n in range(70)))
    assert len(sample) == 5
    assert taken(max_samples=5) == {(prompt, "c") for prompt in sample}


def test_feedback_that_changes_no_row_leaves_the_shards_as_they_were(bench):
    give(bench, ("c1", "one", "a", "b"))
    first = Shards(bench, LABELS | TESTED)
    assert Shards(bench, LABELS | TESTED).status("source_rows") == "reused"
    give(bench, ("c2", "one", "b", True), ("c3", ticket(0), "a", True))
    give(bench, ("c4", "other", "a", False))
    again = Shards(bench, LABELS | TESTED)
    assert again.stages["dataset_shards"].output.identity == (
        first.stages["dataset_shards"].output.identity
    )


def test_another_recipe_names_the_one_that_is_served(bench):
    empty = refusal(bench, ALONE)
    bench.recipe(name="served")
    give(bench, ("c1", "one", "a", "b"), recipe="served")
    mix = [{"source": "feedback", "feedback_of": "served"}]
    assert added(Shards(bench, {"data.mix": mix})) == {("one", "b")}
    give(bench, ("c2", "two", "a", "b"), recipe="served")
    until = [mix[0] | {"feedback_of": "served@1"}]
    assert added(Shards(bench, {"data.mix": until})) == {("one", "b")}
    give(bench, ("old", "one", "x", "c", 300), recipe="served")
    give(bench, ("new", "one", "x", "a"))
    both = LABELS | {"data.mix": [{"source": "feedback"}, *mix], "data.labels": ["a", "b", "c"]}
    assert added(Shards(bench, both)) == {("one", "a"), ("two", "b")}
    assert "no recipe called servd. Did you mean served?" in refusal(
        bench, {"data.mix": [mix[0] | {"feedback_of": "servd"}]}
    )
    assert "tiny has no feedback yet" in empty


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"data.mix": [{"source": "feedback", "transform": "a:b"}]}, "as the model saw them"),
        (ALONE | {"data.columns": {"input": "text"}}, "data.columns: Feedback holds prompts"),
        (ALONE | {"data.id_column": "key"}, "goes by its completion's id"),
        ({"data.feedback_of": "served"}, "feedback_of needs source: feedback"),
        (MIXED | {"train.train_on_input": True}, "which nobody rated"),
        (ALONE | {"train.method": {"kind": "cpt"}}, "cpt trains on plain text"),
    ],
)
def test_what_does_not_apply_to_feedback_is_refused(bench, changes, cause):
    assert cause in refusal(bench, changes)


def _execute(statement):
    def damage(bench, path):
        with sqlite3.connect(path) as connection:
            connection.execute(statement)
        connection.close()

    return damage


def _begin_anew(bench, path):
    path.unlink()
    give(bench, *((f"new{n}", "other", "a", "b") for n in range(5)))


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda bench, path: path.unlink(), "no longer has the 3 entries"),
        (lambda bench, path: path.write_bytes(b""), "no longer has the 3 entries"),
        (_begin_anew, "no longer has the 3 entries"),
        (lambda bench, path: path.write_bytes(b"rubbish" * 999), "not a database"),
        (_execute("DELETE FROM feedback WHERE number = 2"), "damaged at entry 2"),
        (_execute("UPDATE feedback SET record = replace(record, 'q0', 'q9')"), "at entry 1"),
    ],
)
def test_a_damaged_or_vanished_log_stops_the_run(bench, damage, cause):
    give(bench, *((f"c{n}", f"q{n}", "a", "b") for n in range(3)))
    bench.build("source_rows", MIXED)
    damage(bench, log_of(bench).database.path)
    assert cause in refusal(bench, MIXED, error=StageError)


def test_a_redacted_correction_is_found_by_the_text_that_was_typed(bench, capsys):
    give(bench, ("c1", "write to zofia@quixberg.org today", "a", "b"))
    bench.build("dataset_shards", MIXED | {"data.redact": True})
    _, found = xtrain_json(capsys, "data", "why", "to zofia@quixberg.org today")
    assert [(row["place"], row["fate"]) for row in found["rows"]] == [(f"{NAME}:1", "train")]
    _, missing = xtrain_json(capsys, "data", "why", "ask zofia@quixberg.org")
    assert "'ask [EMAIL]'" in missing["error"]
