"""Labels that similar rows speak against."""

import random

import numpy as np
import pytest

from tests.stages.data.rig import Shards
from tests.stages.data.said import MIXED, NAME, entry, give
from tests.tiny import TOPICS, shared_data, topic_rows, write_jsonl
from xtrain_dagster.stages.data.wrong_labels import support, suspects
from xtrain_dagster.stages.data.wrong_labels.listing import read_suspects
from xtrain_dagster.stages.data.wrong_labels.support import support_for
from xtrain_dagster.stages.data.wrong_labels.vectors import text_vectors

ROWS = topic_rows(150)
EXAMPLES = [(row["prompt"], row["completion"]) for row in ROWS]
WRONG = dict(zip(TOPICS, [*TOPICS][1:] + [*TOPICS][:1], strict=True))
LABELLED = {"data.labels": "auto", "data.dedupe.minhash": False}


def planted(rows, lines):
    return [
        row | {"completion": WRONG[row["completion"]]} if line in lines else row
        for line, row in enumerate(rows, 1)
    ]


def doubted(examples):
    found = support_for(examples, examples)
    return {
        examples[n]: found.likeliest[n]
        for n in np.flatnonzero(found.is_judged & (found.odds < 0.3))
    }


def test_planted_labels_are_listed_and_nothing_is_changed(bench):
    write_jsonl(bench.data / "rows.jsonl", planted(ROWS, {3, 70, 141}))
    plain = Shards(bench, {"data.dedupe.minhash": False})
    shards = Shards(bench, LABELLED)
    found = read_suspects(shards.path)
    assert {(each.file, each.line, each.label, each.likelier) for each in found} == {
        ("rows.jsonl", n, WRONG[EXAMPLES[n - 1][1]], EXAMPLES[n - 1][1]) for n in (3, 70, 141)
    }
    assert found[0].score >= found[1].score >= found[2].score
    assert shards.metrics["suspected_labels"] == 3
    assert "3 rows may have the wrong label" in shards.notices
    assert "xtrain review tiny" in shards.notices
    assert ROWS[2]["prompt"] in (shards.path / "summary.md").read_text()
    assert "suspected_labels" not in plain.metrics
    assert not (plain.path / "suspects.parquet").exists()
    assert shards.files() == plain.files()

    prompt, label = ROWS[found[0].line - 1]["prompt"], found[0].label
    give(bench, entry("row-1", prompt, label, True, row=found[0].id))
    confirmed = Shards(bench, LABELLED)
    assert read_suspects(confirmed.path) == found[1:]
    identities = {e.stages["dataset_shards"].output.identity for e in (plain, shards, confirmed)}
    assert len(identities) == 1
    prompted = Shards(bench, LABELLED | {"data.system_prompt": "warm"})
    assert {each.line for each in read_suspects(prompted.path)} == {e.line for e in found[1:]}


def test_feedback_and_held_out_rows_are_looked_at_too(bench):
    write_jsonl(bench.data / "rows.jsonl", planted(ROWS, range(1, 150, 15)))
    give(bench, ("a", "soft loud tall otter", "animal", "tool"))
    suite = [{"name": "topics", "metric": "exact_match"}]
    shards = Shards(bench, LABELLED | MIXED | {"data.test_split": 0.4, "eval.suites": suite})
    found = read_suspects(shards.path)
    assert (NAME, 1) in {(each.file, each.line) for each in found}
    tested = {each.id for each in found if each.split == "test"}
    assert tested == {each.id for each in found} & {row.id for row in shards.test} != set()
    assert f"({len(tested)} in the test)" in shards.notices


def test_few_rows_are_passed_over_and_of_many_a_sample_is_taken(bench, monkeypatch):
    write_jsonl(bench.data / "rows.jsonl", planted(ROWS[:45], {3}))
    shards = Shards(bench, LABELLED)
    assert (read_suspects(shards.path), shards.notices) == ([], "")
    monkeypatch.setattr(suspects, "MOST_ROWS", 60)
    write_jsonl(bench.data / "rows.jsonl", ROWS)
    assert "in a sample of 60 of the 150 rows" in Shards(bench, LABELLED).notices


def test_a_prompts_scores_are_those_of_a_regression_fitted_without_it():
    from sklearn.linear_model import Ridge

    vectors = text_vectors([prompt for prompt, _ in EXAMPLES[:40]])
    labels = np.array([[*TOPICS].index(label) for _, label in EXAMPLES[:40]])
    scores = support._scores(vectors, np.stack([np.arange(40), labels], axis=1))
    dense, targets = vectors[:, np.unique(vectors.indices)].toarray(), np.eye(3)[labels]
    fit = Ridge(support.RIDGE, fit_intercept=False).fit(dense[1:], (targets - targets.mean(0))[1:])
    assert scores[0] == pytest.approx(fit.predict(dense[:1])[0], abs=1e-4)


def test_copies_do_not_vouch_for_each_other_and_order_makes_no_difference():
    copies = [(f"soft loud tall otter{'!' * n}", "tool") for n in range(30)]
    examples = EXAMPLES + copies
    assert doubted(examples) == dict.fromkeys(copies, "animal")
    forwards, backwards = (support_for(each, each) for each in (examples, examples[::-1]))
    assert forwards.odds.tolist() == backwards.odds[::-1].tolist()


def test_chinese_prompts_with_two_labels_are_told_apart():
    rng, words = random.Random(0), {"卡": ["卡片丢失", "挂失卡片"], "钱": ["转账失败", "汇款没到"]}
    fillers = "你好 请问 今天 昨天 帮忙 谢谢 着急 怎么办 为什么".split()  # noqa: SIM905
    examples = [
        ("".join([*rng.sample(fillers, 2), rng.choice(words[label]), rng.choice(fillers)]), label)
        for label in [*words] * 40
    ]
    assert doubted([*examples, ("麻烦转账失败了", "卡")]) == {("麻烦转账失败了", "卡"): "钱"}


def test_labels_that_prompts_say_nothing_of_and_rare_ones_are_no_suspects():
    rng = random.Random(0)
    assert not doubted([(prompt, rng.choice("aaaaaaaaab")) for prompt, _ in EXAMPLES])
    assert not doubted([*EXAMPLES, ("red otter", "pet"), ("shy goat", "pet")])
    assert not doubted([(prompt, prompt) for prompt, _ in EXAMPLES])


def test_more_labels_and_rows_than_one_fit_takes_are_all_judged(monkeypatch):
    monkeypatch.setattr(support, "LABELS_A_FIT", 5)
    monkeypatch.setattr(support, "MOST_FITTED", 40)
    examples = [(row["prompt"], row["prompt"].split()[-1]) for row in topic_rows(300)]
    wrong = {("big otter", "pear"): "otter", ("big lemon", "drill"): "lemon"}
    assert doubted([*examples, *wrong]) == wrong


def test_long_texts_are_compared_by_what_their_template_leaves():
    template = "Read this ticket with care and then name its topic. " * 100
    vectors = text_vectors([f"{template}{word} {template}" for word in ("otter", "otter", "saw")])
    assert (vectors @ vectors.T).toarray() == pytest.approx(
        np.array([[1, 1, 0], [1, 1, 0], [0, 0, 1]]), abs=1e-5
    )


@pytest.mark.slow
def test_nine_in_ten_planted_labels_of_banking77_are_found(capsys):
    from benchmarks.wrong_labels import main

    main(shared_data("banking77/train.csv"), range(3))
    mean = next(line for line in capsys.readouterr().out.splitlines() if line.startswith("Mean"))
    found, were_planted = (float(word[:-1]) for word in mean.split() if word.endswith("%"))
    assert (found >= 90, were_planted >= 70) == (True, True)
