"""Scripted judges, which read xtrain's prompt as a model would."""

import json
from collections import defaultdict
from types import SimpleNamespace

from tests.teacher import prompt_of
from tests.tiny import TOPICS


def shown(body):
    """What the prompt quotes."""
    lines = defaultdict(list)
    for line in prompt_of(body).partition("\n\n")[2].splitlines():
        name, _, text = line.partition(": ")
        lines[name].append(json.loads(text))
    (question,), (answer,) = lines["Question"], lines["Answer to mark"]
    return SimpleNamespace(question=question, answer=answer, references=lines["Reference"])


def judging(accepts):
    def script(body):
        is_acceptable = accepts(shown(body))
        return json.dumps({"acceptable": is_acceptable, "reason": f"It is {is_acceptable}."})

    return script


def by_reference(case):
    return any(case.answer.strip().endswith(each) for each in case.references)


def by_topic(case):
    """It knows the tiny task, so it needs no reference."""
    topic = next(name for name, nouns in TOPICS.items() if case.question.split()[-1] in nouns)
    return case.answer.strip().endswith(topic)


ALWAYS_RIGHT, ALWAYS_YES = judging(by_topic), judging(lambda _: True)
