"""The few questions whose answers a server is later checked against."""

from xtrain_dagster.inference.answering import Answering
from xtrain_dagster.inference.probes import Probe
from xtrain_dagster.personal_data.redactor import Redactor
from xtrain_dagster.stages.data.eval_sets.test_set import TestSet, system_prompt_of
from xtrain_dagster.stages.data.row import without_weights
from xtrain_dagster.stages.evaluate.held import is_held

PROBE_COUNT, PROBE_TOKENS, CALL_PROBE_TOKENS = 5, 24, 96


def is_clean(answer: str, redactor: Redactor | None) -> bool:
    return redactor is None or redactor.text(answer) == answer


def probe_questions(
    tests: list[TestSet], answering: Answering, redactor: Redactor | None = None
) -> list[Probe]:
    """From all over the first suite; failing that, from the validation set or lm-eval's tasks."""
    if not tests:
        return []
    tests = [test for test in tests if is_held(test, answering.labels)] or tests
    first = min(tests, key=lambda test: (test.task.source == "harness", test.task.metric == "loss"))
    tokens = CALL_PROBE_TOKENS if first.task.metric == "tool_call" else PROBE_TOKENS
    # With different answers, so that a server that always says the same fails.
    pool = list({item.reference or item.id: item for item in first.items}.values())
    count, probes = min(PROBE_COUNT, len(pool)), []
    for n in range(count):
        item = pool[n * len(pool) // count]
        turns = tuple(without_weights(item.messages))
        messages = turns or ({"role": "user", "content": item.prompt[:1000]},)
        if answering.system_prompt and system_prompt_of(messages) is None:
            messages = ({"role": "system", "content": answering.system_prompt}, *messages)
        if redactor:  # Those of lm-eval's tasks have not been.
            messages = tuple(redactor.turns(messages))
        probes.append(Probe(messages=messages, tools=item.tools, max_new_tokens=tokens, answer=""))
    return probes
