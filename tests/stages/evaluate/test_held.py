"""Labels as tokens, and the tests that are held to them."""

import math
import random

import pytest
from tokenizers.normalizers import Lowercase

from tests.families.build import family_tokenizer
from tests.stages.data.conversations import trained_runs
from tests.stages.data.rig import assistant, system, user
from tests.tiny import build_tokenizer
from xtrain_dagster.base.errors import UsageError
from xtrain_dagster.inference.answering import Answering
from xtrain_dagster.inference.engine import among
from xtrain_dagster.inference.labels import choose_labels
from xtrain_dagster.recipe.schema import Model
from xtrain_dagster.stages.asking.label_tokens import label_tree
from xtrain_dagster.stages.data.eval_sets import test_set
from xtrain_dagster.stages.data.eval_sets.items import Item
from xtrain_dagster.stages.data.tokens.encoder import Encoder
from xtrain_dagster.stages.evaluate.held import is_held
from xtrain_dagster.stages.evaluate.narrowing import AnswerLimits, no_longer_answered
from xtrain_dagster.stages.evaluate.replies import KeptEngine
from xtrain_dagster.stages.evaluate.suites import own_task
from xtrain_dagster.store.entry import Ingredients
from xtrain_dagster.store.store import Store

HARD = [
    "card",
    "card_lost",
    "Card",
    "1",
    "10",
    "退款",
    "<|im_end|>",
    *(f"n{n}" for n in range(300)),
]


class Dice:
    """Its chances are fixed by the prompt."""

    def __init__(self):
        self.prompts = set()

    def choose(self, choices):
        self.prompts.update(prompt[0] for prompt, _ in choices)
        return [among([random.Random(f"{p}{t}").random() for t in some]) for p, some in choices]


@pytest.fixture(scope="module")
def encoder():
    return Encoder(build_tokenizer(), Model(name="tiny"))


def suite(references, metric="exact_match", source="suite"):
    items = [Item(task="t", id=r, prompt="", text=r, reference=r) for r in references]
    task = own_task("t", source, metric, items)
    return test_set.TestSet(task=task, items=items, marking=test_set.Marking())


def test_every_label_can_be_reached_and_their_probabilities_sum_to_one(encoder):
    tree, total = label_tree(encoder, HARD), 0
    for label, tokens in tree.paths():
        node, forks = tree, []
        for token in tokens:
            if len(node.following) > 1:
                forks.append(token)
            node = node.following[token]
        (chosen,) = choose_labels(Dice(), [(1,)], tree, lambda _: None, lambda _, f=forks: f.pop(0))
        assert chosen.label == label
        total += chosen.probability
    assert sorted(label for label, _ in tree.paths()) == sorted(HARD)
    assert math.isclose(total, 1)


def test_a_label_has_the_tokens_of_the_rows_spelling(encoder):
    paths = dict(label_tree(encoder, ["fruit", "tool"], {"fruit": " fruit"}).paths())
    assert encoder.template.tokenizer.decode(paths["fruit"][:-1]) == " fruit"


@pytest.mark.parametrize("name", ["qwen3", "mistral"])
def test_a_label_has_the_tokens_that_end_a_trained_chat(name):
    """Qwen3 writes an empty think block first, and SentencePiece a space."""
    encoder = Encoder(family_tokenizer(name), Model(name=name))
    for label, tokens in label_tree(encoder, HARD[:7]).paths():
        chat = [system("Sort."), user("One."), assistant("1"), user("Two."), assistant(label)]
        *_, (_, trained) = trained_runs(encoder.sequences(chat))
        assert [*tokens] == trained


def test_labels_that_a_tokenizer_cannot_tell_apart_are_refused():
    tokenizer = build_tokenizer()
    tokenizer.backend_tokenizer.normalizer = Lowercase()
    with pytest.raises(UsageError, match="'Yes' and 'yes' are the same tokens"):
        label_tree(Encoder(tokenizer, Model(name="tiny")), ["Yes", "yes"])


def test_an_engine_with_few_slots_gives_the_same_labels_in_the_same_order(encoder):
    class Slotted(Dice):
        def slotted(self, longest):
            return self, 2

    tree, prompts = label_tree(encoder, HARD), [(1, 2, 3), (4,), (5, 6), (7,), (8, 9, 1, 2)]
    plain, slotted = (choose_labels(e, prompts, tree, lambda _: None) for e in (Dice(), Slotted()))
    assert plain == slotted
    assert len({each.probability for each in plain}) == len(prompts)


def test_a_grown_test_costs_its_new_items_and_other_labels_cost_all(encoder, tmp_path):
    def ask(prompts, labels):
        dice = Dice()
        engine = KeptEngine(lambda: dice, Store(tmp_path / "store"), Ingredients(version=1))
        return engine.labels(prompts, label_tree(encoder, labels), lambda _: None), dice.prompts

    first, _ = ask([(1,), (2,)], HARD)
    again, asked = ask([(1,), (2,), (3,)], HARD)
    assert (again[:2], asked) == (first, {3})
    assert next(tmp_path.glob("store/scores/*/replies.json")).stat().st_size < 500
    assert ask([(1,), (2,)], HARD[1:])[1] == {1, 2}


@pytest.mark.parametrize(
    ("references", "metric", "held"),
    [
        (["refund", "unheard of"], "exact_match", True),
        (["Paris", "Rome"], "exact_match", False),
        (["card"], "contains", True),
        (["refund|card_lost"] * 2, "mine:any_of", True),
        (["A long reply.", "Another."], "mine:overlap", False),
        (["refund"], "loss", False),
    ],
)
def test_a_suite_is_held_to_labels_if_they_can_answer_it(references, metric, held):
    assert is_held(suite(references, metric), ["refund", "card_lost"]) == held


@pytest.mark.parametrize(
    ("test", "before", "now", "lost"),
    [
        (suite(["Paris"]), [], ["a", "b"], True),
        (suite(["Paris"]), ["a", "c"], ["a", "b"], False),
        (suite(["c"]), ["a", "c"], ["a", "b"], True),
        (suite(["c"]), ["a", "c"], [], False),
        (suite(["a", "c"], "loss", "validation"), ["a", "c"], ["a", "b"], True),
        (suite(["a", "c"], "loss", "validation"), ["a", "b"], ["a", "b"], False),
        (suite(["a", "c"], "loss"), ["a", "c"], ["a", "b"], True),
        (suite(["a", "c"], "loss"), [], ["a", "b"], True),
        (suite(["a", ""], "loss"), [], ["a", "b"], False),
    ],
)
def test_labels_may_not_take_away_what_the_live_release_answers(test, before, now, lost):
    limits = (AnswerLimits(Answering(labels=each), len) for each in (before, now))
    assert any(no_longer_answered(test, "release 1", *limits)) == lost


@pytest.mark.parametrize(
    ("before", "now", "field"),
    [
        ({"max_new_tokens": 3}, {"max_new_tokens": 2}, "eval.max_new_tokens"),
        ({"labels": ["1", "100"]}, {"max_new_tokens": 2}, "eval.max_new_tokens"),
        ({}, {"max_new_tokens": 3}, None),
        ({"max_new_tokens": 2}, {"max_new_tokens": 1}, None),
        ({}, {"answer_schema": {"type": "integer", "maximum": 9}}, "data.answer_schema"),
        ({}, {"answer_schema": {"type": "integer"}}, None),
    ],
)
def test_nor_may_a_cap_or_a_schema_where_only_a_loss_is_taken(before, now, field):
    limits = (AnswerLimits(Answering(**each), len) for each in (before, now))
    said = [*no_longer_answered(suite(["1", "100"], "loss"), "release 1", *limits)]
    assert [each.partition("because of ")[2] for each in said] == (
        [f"{field}: '100'."] if field else []
    )
