"""Answers under a schema from a model that may reason first, as the servers let it."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace

from xtrain_dagster.inference.engine import UNENDED, Advance, Decoding, Tokens
from xtrain_dagster.inference.schemas.writing import AnswerWriter
from xtrain_dagster.stages.asking.reading import PROMPT_TOKENS
from xtrain_dagster.stages.data.tokens.responses import has_reasoning
from xtrain_dagster.stages.data.tokens.turns import TurnWriter

Generate = Callable[[list[Tokens], Decoding, Advance], list[str]]

EXACT_CAP = 64
"""Up to so many tokens, as in a probe, an answer gets just what a server would give it."""


def generate_json(
    generate: Generate,
    writer: TurnWriter,
    prompts: Sequence[Tokens],
    decoding: Decoding,
    advance: Advance,
) -> list[str]:
    """As `generate`, but the schema holds only from where the reasoning ends.

    An engine holds a text from its first token. So a model that may reason answers freely, and an
    answer that the schema would not have allowed is asked for again, after the same reasoning.
    """
    if decoding.schema is None or not has_reasoning(writer):
        return generate([*prompts], decoding, advance)
    tokenizer = writer.template.tokenizer
    ends = [tokenizer.decode(prompt[-PROMPT_TOKENS:]) for prompt in prompts]
    if all(map(writer.thinking.is_off, ends)):
        return generate([*prompts], decoding, advance)
    free = replace(decoding, schema=None, must_end=True, keeps_special=True)
    texts, answers = generate([*prompts], free, advance), AnswerWriter({**decoding.schema})
    again: dict[int, list[tuple[int, str, Tokens]]] = defaultdict(list)
    for n, (text, end) in enumerate(zip(texts, ends, strict=True)):
        said = text.removeprefix(UNENDED)
        texts[n] = decoding.answer(said, ended=said == text)
        lead = _lead(said, end, writer)
        if said == text and said.startswith(lead) and answers.allows(said.removeprefix(lead)):
            continue
        tokens = tokenizer.encode(lead, add_special_tokens=False)
        if (left := decoding.max_new_tokens - len(tokens)) > 0:
            again[rounded_cap(left)].append((n, lead, (*prompts[n], *tokens)))
    for cap, group in again.items():
        held = replace(decoding, max_new_tokens=cap, must_end=True)
        found = generate([prompt for _, _, prompt in group], held, lambda _: None)
        for (n, lead, _), text in zip(group, found, strict=True):
            said = text.removeprefix(UNENDED)
            texts[n] = decoding.answer(lead + said, ended=said == text)
    return texts


def _lead(text: str, prompt_end: str, writer: TurnWriter) -> str:
    """All that stands before the answer, with any reasoning closed as the template closes it."""
    thinking = writer.thinking
    if not (thinking.is_open(prompt_end) or text.lstrip().startswith(thinking.opening.strip())):
        return thinking.lead
    reasoning, mark, rest = text.partition(thinking.closing.strip())
    if not mark:
        return reasoning + thinking.closing
    return reasoning + mark + rest.removesuffix(rest.lstrip())


def rounded_cap(tokens: int) -> int:
    """Down by less than an eighth, so that answers after unequal reasoning share a batch."""
    step = 1 << (tokens.bit_length() - 4) if tokens > EXACT_CAP else 1
    return tokens // step * step
