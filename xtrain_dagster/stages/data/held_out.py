"""The rows that are set aside, and keeping all that the gate scores out of training."""

import json
from contextlib import suppress
from dataclasses import dataclass

import numpy as np

from xtrain_dagster.base.errors import UsageError
from xtrain_dagster.core.stage import Reporter
from xtrain_dagster.recipe.evaluation import VALIDATION_LOSS
from xtrain_dagster.stages.data.arrow_files import Positions
from xtrain_dagster.stages.data.authors import draw_test, of_one_author
from xtrain_dagster.stages.data.dedupe import contamination
from xtrain_dagster.stages.data.dedupe.copies import near_copies
from xtrain_dagster.stages.data.eval_sets.accepted import MissingEvidenceError
from xtrain_dagster.stages.data.eval_sets.items import (
    HELD_OUT,
    REWORDED,
    TASKS,
    Item,
    Tasks,
    read_items,
    turn_items,
    whole_item,
)
from xtrain_dagster.stages.data.eval_sets.redacted import read_redacted
from xtrain_dagster.stages.data.row_table import Drop, RowTable
from xtrain_dagster.stages.data.split import gates_half, held_out
from xtrain_dagster.stages.data.stages import DatasetJob
from xtrain_dagster.stages.data.wording import answer_text, fingerprint, normalise, prompt_text


@dataclass(frozen=True)
class HeldOut:
    validation: Positions
    """The rows that checkpoints are picked on."""
    scored: Positions
    """The rows that only the gate sees."""
    items: list[Item]
    """What the gate asks that comes from the data."""
    own: list[Item]
    """Its items from elsewhere: the suites' files, and what the live release was accepted on."""
    public: list[Item]
    """Those of lm-eval's tasks."""
    feedback_ids: list[str]
    """Of the `validation` rows that only feedback has brought."""


def hold_out(
    table: RowTable, rows: Positions, validation: Positions, job: DatasetJob
) -> tuple[HeldOut, list[str]]:
    """`validation` is what `data.eval_path` gave."""
    data, notices, test = job.recipe.data, list[str](), rows[:0]
    if data.test_split:
        test, notices = draw_test(table, rows, data.test_split, by_label=job.pins.by_label)
        if not len(test):
            merged = " Rows that differ only in what data.redact replaces are one."
            raise UsageError(
                f"data.test_split held out none of the {len(rows):,} rows. Raise it, or add data."
                f"{merged if data.redact else ''}"
            )
    if data.eval_path and data.eval_split:
        notices.append("data.eval_split did not apply, because data.eval_path is set.")
    elif data.eval_split:
        drawn = held_out(table, table.living(rows), data.eval_split, job.recipe.meta.seed)
        validation = np.setdiff1d(drawn, test)
        if not len(validation):
            notices.append("data.eval_split held out no row, because there are too few prompts.")

    suites, public = _listed_items(job)
    reworded = _reworded(table, suites)
    own = [*suites, *reworded, *_accepted_items(job)]
    # A validation row that the gate asks anyway is no row to pick a checkpoint on.
    asked = np.concatenate([table.origins[test], _hashes(own)])
    is_asked = np.isin(table.numbers("prompt")[validation], asked)
    judged = validation[is_asked | np.isin(table.origins[validation], asked)]
    if job.pins.shares_validation:
        judged = np.union1d(judged, of_one_author(table, gates_half(table, validation)))
    feedback = _only_in_feedback(table)
    loss_items = _validation_items(table, of_one_author(table, judged), feedback)
    items = [*_test_items(table, test, feedback), *loss_items, *reworded]
    picked_on, scored = np.setdiff1d(validation, judged), np.concatenate([test, judged])
    feedback_ids = sorted(table.ids[at] for at in feedback.intersection(picked_on.tolist()))
    return HeldOut(picked_on, scored, items, own, public, feedback_ids), notices


def keep_out(
    table: RowTable, train: Positions, held: HeldOut, reporter: Reporter, *, thorough: bool
) -> None:
    """The gate's own items and their near copies always go. `thorough` is `data.decontaminate`."""
    rows = np.concatenate([held.scored, held.validation]) if thorough else held.scored
    items = [
        contamination.HeldOutText(item.task, item.id, normalise(item.prompt), normalise(item.text))
        for item in ([*held.own, *held.public] if thorough else held.own)
    ]
    living = table.living(train)
    contamination.drop_contaminated(table, living, rows, items, reporter, by_runs=thorough)

    names = [f"the held-out row {table.place(position)}" for position in held.scored.tolist()]
    names += [f"item {item.id} of {item.task}" for item in held.own]
    origins = table.origins[held.scored].tolist() + [item.origin for item in held.own]
    named = dict(zip(origins, names, strict=True))
    living = table.living(train)
    for position in living[np.isin(table.origins[living], np.array([*named], np.int64))].tolist():
        detail = f"before data.transform it had the prompt of {named[table.origins[position]]}"
        table.drop(position, Drop("contaminated", detail))

    scored = table.each_row(held.scored)
    exchanges = [(prompt_text(row), normalise(answer_text(row))) for _, row in scored]
    exchanges += [(item.question, normalise(item.reference)) for item in held.own]
    for copy in near_copies(table, table.living(train), exchanges):
        if table.alive[copy.position]:
            detail = f"it has a near copy of {names[copy.number]}"
            table.drop(copy.position, Drop("contaminated", detail, similarity=copy.similarity))


def _listed_items(job: DatasetJob) -> tuple[list[Item], list[Item]]:
    folder = job.inputs.eval_items.path
    items, tasks = read_items(folder), Tasks.read(folder / TASKS).tasks
    suites = [item for task in tasks if task.source == "suite" for item in items[task.name]]
    return suites, [item for task in tasks if task.source != "suite" for item in items[task.name]]


def _accepted_items(job: DatasetJob) -> list[Item]:
    for live in job.references:
        with suppress(MissingEvidenceError):  # The gate refuses for that.
            tests = read_redacted(live, job.invocation).tests
            return [item for test in tests if test.task.source != "harness" for item in test.items]
    return []


def _reworded(table: RowTable, suites: list[Item]) -> list[Item]:
    """A suite's items that are rows of the data too, as `data.transform` has made those."""
    raw_prompts, raw_answers = table.numbers("raw_prompt"), table.numbers("raw_answer")
    twins = np.flatnonzero(
        np.isin(raw_prompts, _hashes(suites)) & (table.sizes > 0) & ~table.is_written
    )
    by_content = {(raw_prompts[at], raw_answers[at]): at for at in twins.tolist()}
    reworded = []
    for item in suites:
        twin = by_content.get(item.as_written)
        if twin is not None and (turns := [*turn_items(REWORDED, table.row(twin))]):
            same = {"id": item.id, "raw_prompt": item.origin, "slices": item.slices}
            reworded.append(turns[-1].model_copy(update=same))
    return reworded


def _only_in_feedback(table: RowTable) -> set[int]:
    """A corrected row of the files is as fair a sample as it was before."""
    if not table.is_feedback.any():
        return set()
    prompts = table.numbers("prompt")
    is_new = ~np.isin(prompts, prompts[~table.is_feedback])
    return set(np.flatnonzero(table.is_feedback & is_new).tolist())


def _test_items(table: RowTable, test: Positions, feedback: set[int]) -> list[Item]:
    """One row for each prompt, since the gate's statistics take the items to be independent."""
    prompts, items, seen = table.numbers("prompt"), [], set()
    slices = dict(zip(test.tolist(), table.table["slices"].take(test).to_pylist(), strict=True))
    for at, row in table.each_row(_by_id(table, test)):
        if prompts[at] not in seen and (turns := [*turn_items(HELD_OUT, row)]):
            seen.add(prompts[at])
            more = {"raw_prompt": int(table.origins[at]), "slices": json.loads(slices[at] or "{}")}
            more["from_feedback"] = at in feedback
            if table.is_written[at]:  # A chat's earlier replies are people's.
                turns, more = turns[-1:], more | _marks(table, at)
            items += [item.model_copy(update=more) for item in turns]
    return items


def _validation_items(table: RowTable, judged: Positions, feedback: set[int]) -> list[Item]:
    return [
        whole_item(VALIDATION_LOSS, row).model_copy(
            update={"raw_prompt": int(table.origins[at]), "from_feedback": at in feedback}
            | _marks(table, at)
        )
        for at, row in table.each_row(_by_id(table, judged))
    ]


def _marks(table: RowTable, at: int) -> dict[str, str | None]:
    is_question = table.table["passage"][at].is_valid
    passage = table.table["made_from"][at].as_py() if is_question else None
    return {"teacher": table.teachers[at], "made_from": passage}


def _by_id(table: RowTable, positions: Positions) -> Positions:
    return np.array(sorted(positions.tolist(), key=table.ids.__getitem__), np.int64)


def _hashes(items: list[Item]) -> Positions:
    hashes = [n for item in items for n in (item.origin, fingerprint(item.question))]
    return np.array(hashes, np.int64)
