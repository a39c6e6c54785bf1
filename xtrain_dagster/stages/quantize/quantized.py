"""Builds `quantized_weights`."""

from xtrain_dagster.core.stage import Reporter
from xtrain_dagster.models.weights import weights_in
from xtrain_dagster.stages.evaluate.build_report import judge
from xtrain_dagster.stages.quantize.stages import ExportMetrics, QuantizedMetrics, QuantizeJob
from xtrain_dagster.stages.quantize.table import EXPORTS, quantizer_of
from xtrain_dagster.stages.train.environment import keep_freed_memory
from xtrain_dagster.store.entry import Output
from xtrain_dagster.store.hashed import link_from


def build(job: QuantizeJob, reporter: Reporter) -> Output:
    if job.invocation.device.kind == "cpu":
        keep_freed_memory()
    settings = job.recipe.quantize
    exported, notices = EXPORTS[quantizer_of(settings)](job, reporter)
    link_from(exported, "model", job.out)
    # Only what was saved is scored: a model can be sound in memory and damaged on disk.
    weights = weights_in(job.out, "the quantized weights", exported.identity, job.pins.base)
    sizes = ExportMetrics.of(exported)
    report = judge(job, reporter, weights, sizes, job.inputs.eval_report)
    names: dict[str, str] = {"scheme": settings.scheme}
    if not settings.is_gguf:
        names["quark_scheme"] = sizes.scheme
    metrics = QuantizedMetrics.model_validate(sizes.as_json() | names | report.metrics().as_json())
    return Output(identity=exported.identity, metrics=metrics.as_json(), notices=tuple(notices))
