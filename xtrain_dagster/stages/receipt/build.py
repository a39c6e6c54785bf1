"""Builds `receipt`: the signed record, the model card and the model signature."""

import json
from datetime import UTC, datetime
from pathlib import Path

from xtrain_dagster.base.errors import StageError
from xtrain_dagster.base.files import files_under
from xtrain_dagster.base.hashing import hash_file
from xtrain_dagster.base.markdown import table
from xtrain_dagster.core.stage import Reporter
from xtrain_dagster.inference.command import BUNDLE, Bundle
from xtrain_dagster.releases.envelope import Envelope
from xtrain_dagster.releases.receipt import Receipt
from xtrain_dagster.releases.release import RECEIPT
from xtrain_dagster.stages.data.trained_rows import write_trained_rows
from xtrain_dagster.stages.receipt.card import model_card
from xtrain_dagster.stages.receipt.contents import (
    CARD,
    MODEL_SIGNATURE,
    files_in,
    release_files,
    write_public_configs,
)
from xtrain_dagster.stages.receipt.items import Unmeasured, measure
from xtrain_dagster.stages.receipt.key_files import PUBLIC_KEY
from xtrain_dagster.stages.receipt.keys import signing_key
from xtrain_dagster.stages.receipt.lineage import base_record, parent_record
from xtrain_dagster.stages.receipt.listed_recipe import listed_recipe
from xtrain_dagster.stages.receipt.listed_stages import listed_tuning, stage_record
from xtrain_dagster.stages.receipt.locations import LOCAL_PATHS, local_paths
from xtrain_dagster.stages.receipt.model_signature import sign_model
from xtrain_dagster.stages.receipt.stages import ReceiptJob, ReceiptMetrics
from xtrain_dagster.stages.receipt.teachers import asked_record, teacher_records
from xtrain_dagster.stages.train.plan import TUNING
from xtrain_dagster.stages.train.stages import CHECKPOINT
from xtrain_dagster.store.entry import PAGE, Output


def build(job: ReceiptJob, reporter: Reporter) -> Output:
    key = signing_key(job.invocation.home)
    write_trained_rows(job.out, job.inputs, job.parent.trained_rows.parent if job.parent else None)
    receipt, stored = _describe(job, key.public.id), release_files(job.inputs)
    write_public_configs(stored, job.out)
    files = {name: file.sha256 for name, file in stored.items()} | _hashes(job.out)
    sign_model(files_in("model/", files), key.path, job.out / MODEL_SIGNATURE)
    (job.out / PUBLIC_KEY).write_bytes(key.public.pem)
    answering = Bundle.read(job.inputs.serving_bundle.path / BUNDLE).answering
    assert answering is not None, "only a bundle of format 1 has none"
    (job.out / CARD).write_text(model_card(receipt, answering), "utf-8", errors="replace")
    paths = local_paths(job.recipe.model_dump(mode="json"), receipt.recipe_as_written)
    if paths.paths:
        paths.write(job.out / LOCAL_PATHS)
    files |= _hashes(job.out)
    receipt = receipt.model_copy(update={"files": files})
    (job.out / RECEIPT).write_bytes(bytes(Envelope.around(receipt.as_statement(), key.sign)))
    (job.out / PAGE).write_text(_page(receipt), encoding="utf-8")
    metrics = ReceiptMetrics(files_signed=len(files), key_id=key.public.id)
    return Output(identity=job.key, metrics=metrics.as_json())


def _hashes(folder: Path) -> dict[str, str]:
    return {path.relative_to(folder).as_posix(): hash_file(path) for path in files_under(folder)}


def _describe(job: ReceiptJob, key_id: str) -> Receipt:
    stages = {
        name: stage_record(entry, job.input_metrics[name], job.recipe)
        for name, entry in job.inputs.entries.items()
    }
    if (trained := stages[CHECKPOINT.name].origin) is None:
        raise StageError("The checkpoint does not say what built it. Run with --force checkpoint.")
    items = {name: measure(name, job, trained) for name in job.recipe.receipt.include}
    tuning = job.inputs.checkpoint.path / TUNING
    trained_rows, teachers = teacher_records(job)
    return Receipt(
        recipe_name=job.invocation.file.name,
        recipe_sha256=job.invocation.file.sha256,
        created_at=datetime.now(UTC),
        key_id=key_id,
        weights=job.inputs.served.identity,
        base_model=base_record(job.invocation.base_model()),
        parent=parent_record(job),
        trained_rows=trained_rows,
        teachers=teachers,
        judge=asked_record(job.pins.judge) if job.pins.judge else None,
        override_reason=job.override_reason,
        measured={k: None if isinstance(v, Unmeasured) else v for k, v in items.items()},
        not_measured={k: v.reason for k, v in items.items() if isinstance(v, Unmeasured)},
        tuning=listed_tuning(json.loads(tuning.read_bytes())) if tuning.exists() else None,
        recipe=listed_recipe(job.recipe.model_dump(mode="json")),
        recipe_as_written=listed_recipe(job.recipe.model_dump(mode="json", exclude_unset=True)),
        stages=stages,
    )


def _page(receipt: Receipt) -> str:
    base, parent = receipt.base_model, receipt.parent
    facts = [("base model", f"{base.name} at {base.commit}" if base.commit else base.name)]
    if parent:
        facts.append(("parent", f"release {parent.release} of {parent.recipe}"))
    for teacher in receipt.teachers:
        facts.append((f"{teacher.rows:,} model-written rows", teacher.description))
    if receipt.judge:
        facts.append(("judge", receipt.judge.description))
    if trained := receipt.stages[CHECKPOINT.name].origin:
        facts.append(("trained on", trained.device.name))
    facts.append(("signed by", receipt.key_id))
    facts += [(name, f"not measured: {why}") for name, why in receipt.not_measured.items()]
    facts += [(name, record.identity[:16]) for name, record in receipt.stages.items()]
    return table(["Made from", ""], facts)
