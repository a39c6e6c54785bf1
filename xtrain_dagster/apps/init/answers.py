"""Telling prompts that lack their answers from documents, which need none."""

import re
from statistics import median

from xtrain_dagster.apps.init.columns import INPUTS, OUTPUTS, Values, useful_columns
from xtrain_dagster.base.errors import UsageError
from xtrain_dagster.recipe.data import Column
from xtrain_dagster.stages.data.columns import PROMPT, REPLY
from xtrain_dagster.stages.data.row import Row, with_reply
from xtrain_dagster.stages.data.values import column_name

ASKED = {*PROMPT, "input", "message", "q", "query", "request", "ticket", "user", "utterance"}
QUESTION = re.compile(r"[?\uff1f\u061f]\W*$")
REQUEST = re.compile(
    r"\W*(\d+[.)]\s*)?(who|what|where|why|how|which|can|could|is|are|do|does|please|help|tell|show|"
    r"give|write|explain|describe|list|name|create|generate|summari[sz]e|translate|classify|"
    r"compare|calculate|solve|suggest|my|i (need|want|would|can|cannot|have|am))\b",
    re.IGNORECASE,
)
LONGEST_PROMPT = 300
PLACEHOLDER = re.compile(r"\W*(n/?a|nan|none|null|tbd|todo|)\W*", re.IGNORECASE)


def no_answers(place: str, seen: str, remedy: str) -> UsageError:
    return UsageError(f"{place} has prompts without answers: {seen}. {remedy}")


def unanswered_columns(
    table: list[Values], blank: list[str], place: str, *, wanted: bool
) -> dict[Column, str] | None:
    """The prompts' column, and that of their answers if it is blank. None for any other table.

    `blank` are the columns that hold nothing. With `wanted`, a lone column holds prompts.
    """
    useful = useful_columns(table)
    unfilled = [name for name in blank if column_name(name) in REPLY]
    if not any(each.is_document or each.is_named(OUTPUTS) for each in useful):
        unfilled += [name for name in blank if Values(name, []).is_named(OUTPUTS)]
    if unfilled:
        return {"input": _prompts(useful, unfilled[0], place), "output": unfilled[0]}
    if len(useful) != 1:
        return None
    (lone,) = useful
    unfit = [each for each in table if each is not lone and OUTPUTS & {*each.words}]
    if unfit and not lone.is_document:
        if len(unfit[0].texts) <= len(lone.texts) / 2:  # Too few are answered to differ.
            return {"input": lone.name, "output": unfit[0].name}
        raise no_answers(
            place,
            f"{unfit[0].name!r} is an id, or the same in every row",
            "If it holds the answers, name the columns with --input and --output. If not, blank "
            "it, and a teacher will write them.",
        )
    if wanted or lone.is_named(ASKED) or _are_requests(lone.texts):
        return {"input": lone.name}
    return None


def _prompts(useful: list[Values], answers: str, place: str) -> str:
    likely = [each for each in useful if each.is_named(INPUTS)] or useful
    likely = [each for each in likely if each.is_named(set(PROMPT))] or likely
    if len(likely) != 1:
        remedy = "For a teacher to write them, name the columns with --input and --output."
        raise no_answers(place, f"the column {answers!r} is blank", remedy)
    return likely[0].name


def refuse_placeholders(rows: list[Row], place: str) -> None:
    replies = [with_reply(row)[-1] for row in rows if row.kind != "text"]
    if replies and not any("tool_calls" in reply for reply in replies):
        texts = {reply["content"].strip() for reply in replies}
        if len(texts) == 1 and PLACEHOLDER.fullmatch(text := texts.pop()):
            seen = f"every answer is {text!r}" if text else "no row has a reply"
            remedy = "A teacher writes those that are blank, for a method such as lora."
            raise no_answers(place, seen, remedy)


def _are_requests(texts: list[str]) -> bool:
    """By their share of the text, since the questions in a page of FAQs are the smaller part."""
    lines = [line.strip() for text in texts for line in text.splitlines() if line.strip()]
    asking = [line for line in lines if QUESTION.search(line) or REQUEST.match(line)]
    if median(map(len, lines)) > LONGEST_PROMPT:
        return False
    return sum(map(len, asking)) > 0.6 * sum(map(len, lines))
