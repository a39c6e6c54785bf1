"""The teachers and the judge, as a receipt records them."""

from xtrain_dagster.releases.receipt import AskedRecord, TeacherRecord, read_receipt
from xtrain_dagster.stages.asking.pins import PinnedModel
from xtrain_dagster.stages.data.trained_rows import count_written
from xtrain_dagster.stages.receipt.lineage import base_record
from xtrain_dagster.stages.receipt.locations import public_location
from xtrain_dagster.stages.receipt.stages import ReceiptJob


def asked_record(model: PinnedModel) -> AskedRecord:
    weights = base_record(model.local.weights) if model.local else None
    return AskedRecord(name=public_location(model.name), weights=weights)


def teacher_records(job: ReceiptJob) -> tuple[int, tuple[TeacherRecord, ...]]:
    """With the number of all the trained rows, whose list must be in `job.out` already."""
    total, todays, inherited = count_written(job.out, job.inputs)
    records = []
    if job.pins.teacher:
        own = dict(asked_record(job.pins.teacher))
        records.append(TeacherRecord(**own, rows=todays.total(), inherited_rows=0))
    if job.parent and inherited:
        earlier = read_receipt(job.parent.trained_rows.parent).teachers
        for name, count in sorted(inherited.items()):
            teacher = next(each for each in earlier if each.name == public_location(name))
            rows = count
            if records and (records[0].name, records[0].weights) == (teacher.name, teacher.weights):
                rows += records.pop(0).rows
            records.append(teacher.model_copy(update={"rows": rows, "inherited_rows": count}))
    return total, tuple(records)
