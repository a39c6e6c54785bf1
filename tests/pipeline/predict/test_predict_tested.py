"""A release's test tells what its prompts were made of."""

from types import SimpleNamespace

from xtrain_dagster.pipeline.predict.tested import PromptParts
from xtrain_dagster.pipeline.predict.tested import tested_parts as parts_in
from xtrain_dagster.stages.data.eval_sets import test_set
from xtrain_dagster.stages.data.eval_sets.accepted import Accepted
from xtrain_dagster.stages.data.eval_sets.items import Task, whole_item
from xtrain_dagster.stages.data.row import Row


def parts_of(folder, *questions):
    items = []
    for system, prompt in questions:
        turns = ({"role": "system", "content": system}, {"role": "user", "content": prompt})
        items.append(whole_item("t", Row("id", "prompt", turns, text="a")))
    task = Task(name="t", source="suite", metric="exact_match", items=len(items), fingerprint="")
    test = test_set.TestSet(task=task, items=tuple(items), marking=test_set.Marking())
    Accepted(system_prompt="Route.", tests=(test,)).write(folder / "accepted.json")
    return parts_in(folder, SimpleNamespace(accepted=True, test_name="accepted.json"), "Route.")


def test_the_shared_system_prompt_is_no_rows_own_and_no_question_tells_nothing(tmp_path):
    assert parts_of(tmp_path) is None
    assert parts_of(tmp_path, ("Route.", "a")) == PromptParts()
    assert parts_of(tmp_path, ("Route.", "a"), ("Own.", "a\n\nb")) == PromptParts(
        own_system_prompts=True, line_breaks=True, some_joined=True
    )
