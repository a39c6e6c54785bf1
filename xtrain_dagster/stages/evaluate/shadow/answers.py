"""One model's answers to captured prompts, asked as it is served. None reaches the store."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from xtrain_dagster.inference.answering import Answering
from xtrain_dagster.inference.engine import Decoding, Tokens
from xtrain_dagster.models.weights import Weights
from xtrain_dagster.personal_data.redactor import Redactor
from xtrain_dagster.stages.asking.label_tokens import label_tree
from xtrain_dagster.stages.asking.reading import REASONING_TOKENS
from xtrain_dagster.stages.data.row import Message
from xtrain_dagster.stages.data.tokens.template import Tools
from xtrain_dagster.stages.data.values import BadRowError
from xtrain_dagster.stages.evaluate.replies import KeptEngine
from xtrain_dagster.stages.evaluate.shadow.sample import clients_turns
from xtrain_dagster.stages.evaluate.subject import Subject
from xtrain_dagster.traffic.captures import Capture

REFUSED, TOO_LONG = "its chat template refuses", "are too long for it"


@dataclass
class ServedModel:
    title: str
    weights: Weights
    answering: Answering
    max_model_len: int
    redactor: Redactor | None

    def request(self, capture: Capture) -> tuple[list[Message], Tools]:
        turns, tools = clients_turns(capture), capture.tools
        if self.redactor:
            turns, tools, _ = self.redactor.chat(turns, tools)
        if (system := self.answering.system_prompt) and not capture.has_own_system:
            turns = ({"role": "system", "content": system}, *turns)
        return [*turns], tools


@dataclass(frozen=True)
class Answered:
    texts: dict[str, str]
    """By each capture's `answer_id`."""
    unasked: dict[str, list[str]]
    """The ids of the others, by cause."""


def answer(
    subject: Subject,
    model: ServedModel,
    captures: Sequence[Capture],
    free_tokens: int,
    known: Mapping[str, str],
) -> Answered:
    """`free_tokens` end an answer that has no cap. What is `known` is not asked again."""
    answering = model.answering
    subject.cap, subject.room = answering.max_new_tokens, 0
    longest = _longest_prompt(subject, model, free_tokens)
    texts, unasked = {**known}, defaultdict[str, list[str]](list)
    asked: list[tuple[Capture, Tokens]] = []
    for capture in (each for each in captures if each.answer_id not in known):
        try:
            prompt = tuple(subject.encoder.prompt(*model.request(capture)))
        except BadRowError:  # Its message may quote the prompt.
            unasked[REFUSED].append(capture.id)
            continue
        if len(prompt) > longest:
            unasked[TOO_LONG].append(capture.id)
        else:
            asked.append((capture, prompt))
    assert isinstance(subject.engine, KeptEngine), "the gate's subjects keep their replies"
    with subject.engine.keeping_nothing():
        for has_tools in (False, True):
            if group := [each for each in asked if bool(each[0].tools) == has_tools]:
                replies = _replies(subject, answering, group, free_tokens)
                texts |= zip((capture.answer_id for capture, _ in group), replies, strict=True)
    return Answered(texts, unasked)


def _replies(
    subject: Subject, answering: Answering, group: list[tuple[Capture, Tokens]], free_tokens: int
) -> list[str]:
    prompts, tools = [prompt for _, prompt in group], [capture.tools for capture, _ in group]
    if answering.labels:
        return [label for label, _ in subject.labels(prompts, answering)]
    schema = None if any(tools) else answering.answer_schema  # It would forbid every call.
    decoding = Decoding(free_tokens, must_end=subject.chat, schema=schema)
    return [*subject.answers(prompts, decoding, subject.progress(len(prompts)), tools)]


def _longest_prompt(subject: Subject, model: ServedModel, free_tokens: int) -> int:
    """A server refuses a longer one, or the subject would cut its beginning."""
    answering = model.answering
    if answering.labels:
        depth = label_tree(subject.encoder, answering.labels, answering.spellings).depth
        return min(subject.context, model.max_model_len) - depth
    cap = answering.max_new_tokens or free_tokens + (REASONING_TOKENS if subject.thinks else 0)
    return min(subject.context - min(cap, subject.context * 3 // 4), model.max_model_len) - 1
