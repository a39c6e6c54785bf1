"""Builds `answering`: the system prompt and the labels, from the recipe and its own rows."""

from collections import Counter
from collections.abc import Iterator, Sequence

import pyarrow as pa
import pyarrow.compute as pc

from xtrain_dagster.base.errors import UsageError, refusal_of
from xtrain_dagster.base.hashing import hash_file
from xtrain_dagster.base.numbers import first_few
from xtrain_dagster.core.stage import Job, Reporter
from xtrain_dagster.inference.answering import ANSWERING, Answering
from xtrain_dagster.stages.data.eval_sets.answers import final_answer, has_thoughts, plain_answer
from xtrain_dagster.stages.data.eval_sets.test_set import system_prompt_of
from xtrain_dagster.stages.data.row import Row, with_reply
from xtrain_dagster.stages.data.shards import Split, rows_in
from xtrain_dagster.stages.evaluate.own_rows import OwnRows
from xtrain_dagster.stages.evaluate.stages import AnsweringInputs, AnsweringPins, GateInputs
from xtrain_dagster.store.entry import Output

MOST_FOUND = 2000
LONGEST_ONE_OFF = 100
"""In characters. Longer answers are labels only if they recur, as canned replies do."""
SPLITS: tuple[Split, ...] = ("train", "eval", "test")
WITHOUT_LABELS = "Remove data.labels, and the model writes its answers freely"
DIFFERENT_PROMPTS = (
    "The rows do not all have the same system prompt, so a request without one is given none. "
    "To give it one, set data.system_prompt."
)
UNUSED_PROMPT = (
    "data.system_prompt did not apply, because all rows share another. The release is scored and "
    "served with theirs, which it was trained on."
)


def build(job: Job[AnsweringPins, AnsweringInputs], reporter: Reporter) -> Output:
    data, redactor = job.recipe.data, job.invocation.redactor
    default = data.system_prompt or None
    if default and redactor:  # The recipe still has the names in it.
        default = redactor.text(default)
    # A client's own system prompt, in feedback, must not take the files' from the release.
    main = own_groups(job.inputs, main_only=True)
    prompt, notices = usual_system_prompt(main, default)
    answering = Answering(
        system_prompt=prompt,
        answer_schema=job.pins.answer_schema,
        max_new_tokens=job.recipe.eval.max_new_tokens,
    )
    if data.labels:
        rows = (row for group in own_groups(job.inputs) for row in rows_in(group))
        written = Counter(text for row in rows for text in taught_answers(row))
        usual = usual_spellings(written)
        if data.labels == "auto":
            try:
                labels = found_labels([text.strip() for text in usual.values()], written.total())
            except UsageError as error:
                rows = (row for group in own_groups(job.inputs) for row in rows_in(group))
                one_offs = [r.id for r in rows if any(written[t] == 1 for t in taught_answers(r))]
                raise refusal_of(one_offs, str(error)) from None
        else:
            labels = listed_labels(data.labels)
            if unseen := [repr(each) for each in labels if plain_answer(each) not in usual]:
                notices.append(f"data.labels lists {first_few(unseen)}, which no row has.")
        spelt = {label: usual.get(plain_answer(label), label) for label in labels}
        spellings = {label: text for label, text in spelt.items() if text != label}
        answering = Answering(system_prompt=prompt, labels=labels, spellings=spellings)
    answering = answering.model_copy(update={"redaction": job.pins.redaction})
    answering.write(job.out / ANSWERING)
    return Output(identity=hash_file(job.out / ANSWERING), notices=tuple(notices))


def usual_spellings(answers: Counter[str]) -> dict[str, str]:
    """Of the texts that count as one answer, the model learns the commonest."""
    return {plain_answer(text): text for text in sorted(answers, key=lambda t: (answers[t], t))}


def own_groups(
    inputs: AnsweringInputs | GateInputs, *, main_only: bool = False
) -> Iterator[pa.Table]:
    """The main source's rows that are kept, to train on or held out."""
    return OwnRows(inputs.source_rows.path, inputs.dataset_shards.path).groups(
        *SPLITS, main_only=main_only
    )


def usual_system_prompt(
    groups: Iterator[pa.Table], default: str | None
) -> tuple[str | None, list[str]]:
    """The one that a question without its own is to get, and what to tell the user."""
    found: set[str | None] = set()
    for group in groups:
        if pc.any(pc.match_substring(group["row"], '"system"')).as_py():
            found.update(system_prompt_of(row.messages) for row in rows_in(group))
        else:  # Most data has none, and then need not be parsed.
            found.add(None)
        if len(found) > 1:
            return default, [] if default else [DIFFERENT_PROMPTS]
    shared = next(iter(found), None) or default
    if default and shared != default:
        return shared, [UNUSED_PROMPT]
    return shared, []


def taught_answers(row: Row) -> Iterator[str]:
    """The replies that the row teaches. A release that is held to labels can give no other."""
    if row.label is False:
        return
    for turn in with_reply(row)[1:]:
        if turn["role"] != "assistant" or turn.get("weight") == 0:
            continue
        if has_thoughts(turn):
            raise refusal_of(
                [row.id],
                f"data.labels: row {row.id} reasons before its answer, and a model that is held to "
                f"labels answers at once. {WITHOUT_LABELS}; or take the reasoning out of the rows.",
            )
        if turn.get("tool_calls"):
            raise refusal_of(
                [row.id],
                f"data.labels: row {row.id} teaches a tool call, and a model that is held to "
                f"labels makes none. {WITHOUT_LABELS}; or give such turns weight 0.",
            )
        if (text := final_answer(turn["content"])).strip():
            yield text


def found_labels(labels: Sequence[str], answers: int) -> tuple[str, ...]:
    if len(labels) < 2:
        raise UsageError(
            f"data.labels: auto needs two different answers, and the rows have {len(labels)}. "
            "List the labels, or remove data.labels."
        )
    longest = max(labels, key=len)
    if len(labels) > MOST_FOUND or (2 * len(labels) > answers and len(longest) > LONGEST_ONE_OFF):
        raise UsageError(
            f"data.labels: auto found {len(labels):,} different answers among {answers:,}, such as "
            f"{longest[:60]!r}, which is free text. {WITHOUT_LABELS}; or list the labels. In a "
            "chat, give weight 0 to the replies that are no labels."
        )
    return tuple(sorted(labels))


def listed_labels(listed: Sequence[str]) -> tuple[str, ...]:
    labels = {plain_answer(each): each.strip() for each in listed}
    if "" in labels or len(labels) < 2:
        raise UsageError("data.labels: list at least two different labels, and no empty one.")
    return tuple(sorted(labels.values()))
