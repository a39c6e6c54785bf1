"""Which of a row's columns the model is shown.

A new file may well have a column `System` or `Question` that no training row had. So a column
counts if the recipe names it, if the transform made it, or if the release's test had such a part.
"""

from collections.abc import Collection, Mapping

from xtrain_dagster.pipeline.predict.stand_ins import NoColumnError, Values
from xtrain_dagster.pipeline.predict.tested import PromptParts
from xtrain_dagster.pipeline.predict.trained import TrainedOn
from xtrain_dagster.stages.data.columns import CONTEXT, MESSAGES, PROMPT, SYSTEM
from xtrain_dagster.stages.data.values import BadRowError, column_name, is_blank

ASKING = ("input", "prompt", "messages", "text")
"""Those of `data.columns` that hold a row's question."""
CHATS = (*MESSAGES, "contents", "segments")
QUESTIONS = (*CHATS, *PROMPT, *CONTEXT, "query", "problem", "text")
TOOLS = ("tools", "functions")


class UnclearColumnError(BadRowError):
    """The row has a column that training may or may not have put into its prompts."""


def unshown(
    given: Values, columns: Mapping[str, str], trained: TrainedOn, made: Collection[str]
) -> list[str]:
    """The columns that must stay out of the prompt. `made` are the transform's own."""
    spelt = {column_name(name): name for name in given}
    filled = {name for name in spelt if not is_blank(given[spelt[name]])}
    filled -= {*map(column_name, columns.values())}
    others = filled - {*map(column_name, made)}
    left_out = _other_questions(spelt, filled, others, columns, trained.tested)
    is_chat = "messages" in columns or bool(filled.intersection(CHATS) - left_out)

    systems = others.intersection(SYSTEM)
    if "input" in spelt or "input" in columns:  # OpenAI's name, where they stand beside an input
        systems |= others & {"instructions"}
    if "system" in columns or (trained.tested and not trained.tested.own_system_prompts):
        left_out |= systems
    elif not trained.tested:
        for name in sorted(systems):
            if given[spelt[name]] != trained.system_prompt:
                raise UnclearColumnError(
                    f"the release does not tell whether its rows had {spelt[name]} as their "
                    "system prompt. If so, give the row as messages"
                )
    if trained.tested and not is_chat:
        if not trained.tested.history:
            left_out |= others & {"history"}
        if not trained.tested.tools:
            left_out |= others.intersection(TOOLS)
    return [spelt[name] for name in sorted(left_out)]


def _other_questions(
    spelt: dict[str, str],
    filled: set[str],
    others: set[str],
    columns: Mapping[str, str],
    tested: PromptParts | None,
) -> set[str]:
    """Those of `others` that would be joined to the question, or be asked in its place."""
    mapped = {ours: name for ours, name in columns.items() if ours in ASKING}
    own = {ours: name for ours, name in mapped.items() if column_name(name) in spelt}
    if own:
        for ours, second_part in (("prompt", CONTEXT), ("input", PROMPT)):
            joining = sorted(others.intersection(second_part))
            if joining and [*own] == [ours] and (tested is None or tested.some_joined):
                raise _unclear(own[ours], spelt[joining[0]])
        return others.intersection(QUESTIONS)
    # A chat, a column named as xtrain names it, or a file's only column is no stray one.
    is_plain = len(spelt) == 1 or not spelt.keys().isdisjoint(("prompt", *CHATS))
    if mapped and not is_plain and others.intersection((*QUESTIONS, "instructions")):
        raise NoColumnError(f"it has no column {' or '.join(mapped.values())} (data.columns)")
    if filled.intersection(CHATS):
        return set()
    return _under_usual_names(spelt, filled, others, tested)


def _under_usual_names(
    spelt: dict[str, str], filled: set[str], others: set[str], tested: PromptParts | None
) -> set[str]:
    prompts, contexts = ([name for name in each if name in filled] for each in (PROMPT, CONTEXT))
    if len(prompts) > 1 and prompts[0] in others:
        raise _unclear(spelt[prompts[0]], spelt[prompts[1]])
    if not contexts or contexts[0] not in others or (tested and tested.all_joined):
        return set()
    is_never_joined = tested is not None and not tested.some_joined
    if not prompts:
        rival = next((name for name in (*PROMPT, "text") if name in spelt), None)
        if rival and rival != "instruction" and contexts == ["context"]:
            raise _unclear(spelt[rival], spelt["context"])
    elif is_never_joined and prompts[0] not in others:
        return {*contexts}
    elif is_never_joined or prompts != ["instruction"]:  # Only some of Alpaca's have an input.
        raise _unclear(spelt[prompts[0]], spelt[contexts[0]])
    return set()


def _unclear(first: str, second: str) -> UnclearColumnError:
    return UnclearColumnError(
        f"the release does not tell whether its prompts held {first}, {second} or both. For both, "
        "join them in one column, with a blank line between them"
    )
