"""What every quantizer's export has in common."""

from pathlib import Path

from xtrain_dagster.base.files import files_under
from xtrain_dagster.base.hashing import hash_value
from xtrain_dagster.stages.quantize.stages import ExportMetrics
from xtrain_dagster.store.entry import Output
from xtrain_dagster.store.hashed import hash_finished


def export_output(out: Path, sizes: ExportMetrics) -> Output:
    """An export is identified by the files in its `model/`."""
    digests = hash_finished(out, files_under(out / "model"))
    files = {path.relative_to(out).as_posix(): digest for path, digest in digests.items()}
    return Output(identity=hash_value(files), metrics=sizes.as_json())
