from tests.stages.data.rig import Shards, assistant, jaccard, pairs, prose, qa, said, user
from tests.tiny import topic_rows, write_jsonl

ROWS = topic_rows(600)
SPLIT = {"data.eval_split": 0.2}
SUITE = {"eval.suites": [{"name": "quiz", "path": "quiz.jsonl", "metric": "exact_match"}]}


def near(row, others):
    return any(jaccard(said(row)[0], said(other)[0]) >= 0.8 for other in others)


def test_a_row_never_changes_side_as_the_data_grows(bench):
    write_jsonl(bench.data / "b.jsonl", ROWS[:200])
    before = Shards(bench, SPLIT)
    write_jsonl(bench.data / "a.jsonl", ROWS[200:])
    after = Shards(bench, SPLIT)
    assert {row.id for row in before.eval} < {row.id for row in after.eval}
    assert {row.id for row in before.test} < {row.id for row in after.test}
    assert before.said - after.said <= {said(row) for row in before.train if near(row, after.test)}
    assert 90 < len(after.held) < 150


def test_rows_with_one_prompt_fall_on_one_side(bench):
    rows = [
        {"prompt": prompt, "chosen": "good", "rejected": f"bad {n}"}
        for row in ROWS[:50]
        for n, prompt in enumerate((row["prompt"], row["prompt"].upper()))
    ]
    write_jsonl(bench.data / "a.jsonl", rows)
    shards = Shards(bench, SPLIT | {"train.method": {"kind": "dpo"}})
    train, held = ({said(row)[0].lower() for row in side} for side in (shards.train, shards.eval))
    assert (len(train) + len(held), shards.dropped) == (50, [])
    assert held


def test_a_validation_set_of_its_own_replaces_the_split_and_is_kept_out_of_training(bench):
    write_jsonl(bench.data / "a.jsonl", ROWS[:30])
    write_jsonl(bench.data.parent / "held.jsonl", ROWS[28:35])
    shards = Shards(bench, SPLIT | {"data.eval_path": "held.jsonl"})
    assert (shards.said, {*map(said, shards.held)}) == (pairs(ROWS[:28]), pairs(ROWS[28:35]))
    assert shards.dropped[0]["detail"].endswith("held-out row data.eval_path:held.jsonl:1")
    assert "data.eval_split did not apply" in shards.notices


def test_rows_that_give_away_an_item_of_the_gate_are_dropped(bench):
    passage = prose(1).split()
    items = [qa("Where is my card?", "post"), qa(" ".join(passage), "x"), *ROWS[100:110]]
    write_jsonl(bench.data.parent / "quiz.jsonl", items)
    rows = [
        qa("WHERE is  my card", "another answer"),
        qa("Quote it.", f"So: {', '.join(passage[5:18])}."),
        {"messages": [user("Hi"), assistant("Yes?"), user(" ".join(passage)), assistant("y")]},
        qa("Quote less.", " ".join(passage[5:17])),
        qa("Where is my card reader?", "post"),
    ]
    write_jsonl(bench.data / "a.jsonl", rows + ROWS[:10])
    shards = Shards(bench, SUITE)
    assert shards.fates == {("a.jsonl", line): "contaminated" for line in (1, 2, 3)}
    assert all(each["detail"].endswith("of quiz") for each in shards.dropped)
    lenient = Shards(bench, SUITE | {"data.decontaminate": False})
    assert [*lenient.fates] == [("a.jsonl", 1), ("a.jsonl", 3)], "an item's own prompt always goes"


def test_boilerplate_that_all_rows_share_is_not_contamination(bench):
    def asked(number):
        return qa(f"{prose(0, 20)} {prose(number, 15)} {prose(-1, 20)}", "ok")

    write_jsonl(bench.data.parent / "quiz.jsonl", map(asked, range(1, 21)))
    leak = qa(f"Have you seen this? {prose(7, 15)}", "ok")
    write_jsonl(bench.data / "a.jsonl", [leak, *map(asked, range(100, 160))])
    assert Shards(bench, SUITE).fates == {("a.jsonl", 1): "contaminated"}
