"""Builds `dataset_shards`: deduplicate, split, decontaminate, and account for every row."""

import hashlib
from collections import defaultdict

import numpy as np
import pyarrow as pa

from xtrain_dagster.base.errors import UsageError
from xtrain_dagster.core.stage import Reporter
from xtrain_dagster.stages.data.arrow_files import Positions
from xtrain_dagster.stages.data.dedupe.embedder import Embedder
from xtrain_dagster.stages.data.dedupe.exact import drop_exact, drop_superseded
from xtrain_dagster.stages.data.dedupe.near import drop_near
from xtrain_dagster.stages.data.dedupe.overruled import counting_entries, drop_overruled
from xtrain_dagster.stages.data.dedupe.semantic import drop_semantic
from xtrain_dagster.stages.data.document_ids import note_documents
from xtrain_dagster.stages.data.eval_sets.features import write_suite_features
from xtrain_dagster.stages.data.eval_sets.items import FEEDBACK_IDS, ITEMS, write_items
from xtrain_dagster.stages.data.held_out import hold_out, keep_out
from xtrain_dagster.stages.data.marks import document_ids, marked_rows, teachers_at
from xtrain_dagster.stages.data.metrics import DatasetMetrics, SourceMetrics, WrittenCounts
from xtrain_dagster.stages.data.pages import dataset_page
from xtrain_dagster.stages.data.refusals import CAUSES_SHOWN, MIN_TRAINING_ROWS, generating_advice
from xtrain_dagster.stages.data.row_table import DROPPED, RowTable
from xtrain_dagster.stages.data.shards import (
    DROPPED_FILE,
    FORMAT,
    MARKED_SCHEMA,
    SCHEMA,
    Split,
    write_parquet,
)
from xtrain_dagster.stages.data.split import apply_weights, overruled, sample_feedback, shuffled
from xtrain_dagster.stages.data.stages import DatasetJob
from xtrain_dagster.stages.data.unlisted_labels import drop_unlisted
from xtrain_dagster.stages.data.wording import answers
from xtrain_dagster.stages.data.wrong_labels.suspects import find_suspects
from xtrain_dagster.store.entry import PAGE, Output

CONFLICTS = pa.schema({"group": pa.int64(), "id": pa.string(), "place": pa.string()}, FORMAT)


def build(job: DatasetJob, reporter: Reporter) -> Output:
    table = RowTable(job.inputs.source_rows.path)
    note_documents(job.invocation.home, job.invocation.file.name, document_ids(table))
    data, seed = job.recipe.data, job.recipe.meta.seed
    own, mixed, given = (table.read_from(role=r) for r in ("own", "mixed", "validation"))
    notices = _deduplicate(table, own, mixed, given, job, reporter)
    if job.pins.feedback:
        sample_feedback(table, job.pins.feedback.max_samples)
        own, given = _with_corrected_validation(table, own, given)
    drop_exact(table, table.living(given))
    held, more = hold_out(table, table.living(own), table.living(given), job)
    notices += more
    validation, test = (shuffled(table, side, seed) for side in (held.validation, held.scored))
    own = np.setdiff1d(own, np.concatenate([validation, test]))
    train = np.concatenate([own, mixed])
    keep_out(table, train, held, reporter, thorough=data.decontaminate)
    notices += apply_weights(table, train, job.pins.weights, seed)
    train = shuffled(table, table.living(train), seed)
    _require_enough(table, len(train), len(validation) + len(test))

    identity = hashlib.sha256()
    sides: dict[Split, Positions] = {"train": train, "eval": validation}
    for split, positions in sides.items():
        identity.update(f"{split}:{''.join(table.ids[at] for at in positions.tolist())}".encode())
        _write_split(table, split, positions, job)
    _write_split(table, "test", test, job)
    write_items(job.out, held.items)
    identity.update((job.out / ITEMS).read_bytes())
    if listed := "\n".join(held.feedback_ids):
        (job.out / FEEDBACK_IDS).write_text(listed, "utf-8")
        identity.update(listed.encode())
    identity.update(write_suite_features(job.inputs.eval_items.path, job.out))
    if data.shard.num_shards > len(train):
        notices.append(f"data.shard.num_shards was lowered to {len(train):,}, one for each row.")
    write_parquet(job.out / DROPPED_FILE, DROPPED, [table.dropped_table()])
    conflicts = _conflicts(table, np.concatenate([train, validation, test]), job)
    if conflicts:
        example = " and ".join(table.place(position) for position in conflicts[0][:2])
        notices.append(
            f"{len(conflicts):,} prompts come with more than one answer, such as {example}. "
            "All are kept, and listed in conflicts.parquet."
        )
    written = _written(table, train, validation, test)
    wrong = find_suspects(table, {**sides, "test": test}, job)
    notices += wrong.notices
    page = dataset_page(
        table, train, len(validation), len(test), conflicts, written, wrong.sections
    )
    (job.out / PAGE).write_text(page, "utf-8")
    metrics = DatasetMetrics(
        rows_read=len(table.ids),
        rows_kept=len(train) + len(validation) + len(test),
        dropped=table.counts(),
        train_rows=len(train),
        eval_rows=len(validation),
        test_rows=len(test),
        conflicting_prompts=len(conflicts),
    )
    if written:
        metrics = metrics.model_copy(update={"written": written})
    if wrong.count is not None:
        metrics = metrics.model_copy(update={"suspected_labels": wrong.count})
    return Output(identity=identity.hexdigest(), metrics=metrics.as_json(), notices=tuple(notices))


def _written(table: RowTable, *sides: Positions) -> WrittenCounts | None:
    train, validation, test = (teachers_at(table, side) for side in sides)
    if not (teachers := train + validation + test):
        return None
    return WrittenCounts(
        teacher=" and ".join(sorted(teachers)),
        train_rows=train.total(),
        eval_rows=validation.total(),
        test_rows=test.total(),
    )


def _deduplicate(
    table: RowTable,
    own: Positions,
    mixed: Positions,
    given: Positions,
    job: DatasetJob,
    reporter: Reporter,
) -> list[str]:
    """Gives notices."""
    dedupe, store, notices = job.recipe.data.dedupe, job.invocation.store, list[str]()
    for source in dict.fromkeys(part.source for part in table.parts):
        drop_superseded(table, table.read_from(source=source))
    # Earlier rows win, and the recipe's own rows win over mixed ones.
    newest = dedupe.keep == "newest"
    ranked = np.concatenate([own[::-1], mixed[::-1]] if newest else [own, mixed])
    # Among its own, a person's row wins over a written one. Feedback that only repeats a row of
    # the files leaves it in place, with its slices.
    own = ranked[: len(own)]
    own[:] = own[np.lexsort((table.is_written[own], table.is_feedback[own]))]
    if rules := job.pins.feedback:
        files, entries = own[~table.is_feedback[own]], counting_entries(table)
        if rules.labels:
            entries, notices = drop_unlisted(table, entries, rules.labels)
        drop_exact(table, table.living(files))
        others = table.living(np.concatenate([files, mixed, given]))
        drop_overruled(table, others, entries, are_labels=bool(rules.labels))
    drop_exact(table, table.living(ranked))

    def compared() -> Positions:
        return ranked[table.alive[ranked] | np.isin(ranked, overruled(table))]

    if dedupe.minhash:
        drop_near(table, compared(), dedupe.minhash.threshold, store, reporter, corrects=newest)
    if dedupe.semdedup and job.pins.embedder:
        rows, threshold = compared(), dedupe.semdedup.threshold
        embedder = Embedder(job.pins.embedder, job.invocation.device)
        drop_semantic(table, rows, threshold, embedder, store, reporter, corrects=newest)
    return notices


def _with_corrected_validation(
    table: RowTable, own: Positions, given: Positions
) -> tuple[Positions, Positions]:
    """Feedback that has overruled a row of `data.eval_path` takes its place there."""
    prompts = table.numbers("prompt")
    corrected = prompts[np.intersect1d(given, overruled(table))]
    moves = table.is_feedback[own] & np.isin(prompts[own], corrected)
    return own[~moves], np.concatenate([given, own[moves]])


def _require_enough(table: RowTable, train: int, validation: int) -> None:
    if train >= MIN_TRAINING_ROWS:
        return
    counts = table.counts()
    fates = [f"{count:,} {reason}" for reason, count in counts.items()]
    if validation:
        fates.append(f"{validation:,} held out")
    causes = ""
    for reason in list(counts)[:CAUSES_SHOWN]:
        at, drop = min(pair for pair in table.drops.items() if pair[1].reason == reason)
        cause = drop.detail or f"it repeats {table.place(drop.twin or 0)}"
        causes += f"\n  {table.place(at)}: {reason}: {cause}"
    raise UsageError(
        f"Training needs at least {MIN_TRAINING_ROWS} rows, and {train} of the {len(table.ids):,} "
        f"read remain{' (' + ', '.join(fates) + ')' if fates else ''}. Add more data."
        f"{generating_advice(drop.detail or '' for drop in table.drops.values())}{causes}"
    )


def _write_split(table: RowTable, split: Split, positions: Positions, job: DatasetJob) -> None:
    if not (count := min(job.recipe.data.shard.num_shards, len(positions))):
        return
    for number, shard in enumerate(np.array_split(positions, count)):
        path = job.out / f"{split}-{number:05d}-of-{count:05d}.parquet"
        if table.table["teacher"].null_count < len(table.ids):
            write_parquet(path, MARKED_SCHEMA, marked_rows(table, shard))
        else:
            write_parquet(path, SCHEMA, map(table.contents.take, table.in_batches(shard, scale=8)))


def _conflicts(table: RowTable, kept: Positions, job: DatasetJob) -> list[list[int]]:
    """Groups of rows with one prompt. Pairs and feedback are meant to have several replies."""
    if SourceMetrics.of(job.inputs.source_rows).kind not in ("conversation", "prompt"):
        return []
    prompts, kept = table.numbers("prompt"), np.sort(kept)
    _, inverse, counts = np.unique(prompts[kept], return_inverse=True, return_counts=True)
    answered: defaultdict[int, dict[int, int]] = defaultdict(dict)
    for position, row in table.each_row(kept[counts[inverse] > 1]):
        answered[prompts[position]].setdefault(hash(answers(row)), position)
    groups = [list(group.values()) for group in answered.values() if len(group) > 1]
    listed = [
        {"group": number, "id": table.ids[position], "place": table.place(position)}
        for number, group in enumerate(groups)
        for position in group
    ]
    listing = pa.Table.from_pylist(listed, CONFLICTS)
    write_parquet(job.out / "conflicts.parquet", CONFLICTS, [listing])
    return groups
