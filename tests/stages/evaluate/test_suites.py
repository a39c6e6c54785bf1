import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.tiny import topic_rows, write_jsonl
from xtrain_dagster.base.errors import TransientError, UsageError
from xtrain_dagster.models.tokenizer import CHATML
from xtrain_dagster.stages.data.excluded_hashes import Exclusions
from xtrain_dagster.stages.evaluate.pins import pin_items
from xtrain_dagster.stages.evaluate.scores import SCORES, ModelScores
from xtrain_dagster.stages.evaluate.suite_scores import windows
from xtrain_dagster.stages.evaluate.suites import read_suite

CHAT = [
    {"role": "user", "content": "red apple"},
    {"role": "assistant", "content": "fruit"},
    {"role": "user", "content": "old saw"},
    {"role": "assistant", "content": "tool"},
]


def suite(bench, rows, metric="exact_match"):
    write_jsonl(bench.data.parent / "test.jsonl", rows)
    return {"eval.suites": [{"name": "own", "path": "test.jsonl", "metric": metric}]}


def read(bench, changes):
    invocation = bench.invocation(changes)
    return read_suite(
        pin_items(invocation).suites[0],
        invocation.recipe.data,
        Exclusions.of(invocation.home, "tiny", ()),
    )


def scores(bench, changes):
    path = bench.build("baseline_report", changes)["baseline_report"].path
    return ModelScores.read(path / SCORES).tasks["own"]


def test_each_assistant_turn_is_an_item_with_the_true_history(bench):
    changes = suite(bench, [{"messages": CHAT}]) | {"data.system_prompt": "Name it."}
    _, (first, second) = read(bench, changes)
    assert [turn["content"] for turn in first.messages] == ["Name it.", "red apple"]
    assert [turn["content"] for turn in second.messages[1:]] == ["red apple", "fruit", "old saw"]
    assert (second.prompt, second.reference, second.text) == ("old saw", "tool", "old saw\ntool")


def test_a_suite_may_have_the_training_datas_columns_or_the_usual_ones(bench):
    columns = {"data.columns": {"input": "q", "output": "a"}}
    named, _ = read(bench, suite(bench, [{"q": "old saw", "a": "tool"}]) | columns)
    usual, _ = read(bench, suite(bench, [{"messages": CHAT[2:]}]) | columns)
    assert named.fingerprint == usual.fingerprint


@pytest.mark.parametrize(
    ("rows", "metric", "words"),
    [
        ([{"text": "A document."}], "exact_match", "plain text"),
        ([{"messages": CHAT}], "json_match", "the answer to 'red apple' is not JSON"),
        ([{"prompt": "red apple"}], "contains", "no reference answer"),
        ([{"prompt": "red apple", "completion": "<think>So</think>"}], "contains", "no reference"),
        ([{"messages": CHAT}, {"neither": 1}], "exact_match", "2"),
        ([], "exact_match", ""),
    ],
)
def test_a_suite_that_cannot_be_scored_is_refused(bench, rows, metric, words):
    with pytest.raises(UsageError, match=rf"test\.jsonl.*{words}"):
        read(bench, suite(bench, rows, metric))


def test_an_item_that_the_template_refuses_is_named_with_the_templates_reason(bench):
    strict = "{{ raise_exception('No saws') if 'saw' in messages[-1].content }}" + CHATML
    with pytest.raises(UsageError, match=r"own: .* cannot be asked one of its items.*No saws"):
        scores(bench, suite(bench, [{"messages": CHAT}]) | {"model.chat_template": strict})


def test_answers_are_what_the_model_says_under_its_template(bench):
    model = AutoModelForCausalLM.from_pretrained(bench.model)
    tokenizer = AutoTokenizer.from_pretrained(bench.model)

    def answer(messages):
        inputs = tokenizer.apply_chat_template(
            messages, add_generation_prompt=True, return_tensors="pt"
        )
        tokens = model.generate(**inputs, max_new_tokens=6)[0, inputs["input_ids"].shape[1] :]
        return "[did not end] " + tokenizer.decode(tokens, skip_special_tokens=True)

    found = scores(bench, suite(bench, [{"messages": CHAT}]) | {"eval.max_new_tokens": 5})
    assert found.answers == (answer(CHAT[:1]), answer(CHAT[:3]))


def test_a_turns_loss_is_that_of_its_own_tokens(bench):
    model = AutoModelForCausalLM.from_pretrained(bench.model)
    tokenizer = AutoTokenizer.from_pretrained(bench.model)
    prompt = tokenizer.apply_chat_template(CHAT[:3], add_generation_prompt=True)["input_ids"]
    reply = tokenizer.encode("tool<|im_end|>")
    labels = torch.tensor([[-100] * len(prompt) + reply])
    expected = model(torch.tensor([prompt + reply]), labels=labels).loss.item()
    found = scores(bench, suite(bench, [{"messages": CHAT}], "loss"))
    assert found.weights[1] == len(reply)
    assert found.values[1] / len(reply) == pytest.approx(expected, rel=1e-5)


def test_validation_loss_is_the_trainers(bench):
    write_jsonl(bench.data / "rows.jsonl", topic_rows(80))
    on_the_same_rows = {"eval.regression.per_task": {"validation_loss": "report_only"}}
    stages = bench.build("eval_report", {"data.eval_split": 0.25} | on_the_same_rows)
    task = stages["eval_report"].output.metrics["tasks"]["validation_loss"]
    assert task["score"] == pytest.approx(
        stages["checkpoint"].output.metrics["eval_loss"], rel=1e-3
    )
    assert task["delta"] == pytest.approx(100 * (1 - task["score"] / task["baseline"]))


@pytest.mark.parametrize("length", [0, 1, 2, 8, 9, 12, 13, 50])
def test_a_long_row_is_scored_in_windows_with_no_token_lost_or_repeated(length):
    passages = list(windows(range(length), [True] * length, 8))
    assert [each.tokens[n] for each in passages for n in each.targets] == list(range(1, length))
    assert all(len(each.tokens) <= 8 for each in passages)
    assert all(each.targets[0] >= 4 for each in passages[1:])


def test_a_suite_that_changes_during_the_run_is_not_kept_under_its_old_hash(bench):
    invocation = bench.invocation(suite(bench, topic_rows(5)))
    pin = pin_items(invocation).suites[0]
    suite(bench, topic_rows(6))
    with pytest.raises(TransientError, match="changed during the run"):
        read_suite(pin, invocation.recipe.data, Exclusions.of(invocation.home, "tiny", ()))
