"""Size and score of each scheme: python -m benchmarks.quantization DATA [SCHEME...]

DATA holds clinc-banking's train.jsonl and test.jsonl. SmolLM2-135M-Instruct is tuned by
recipes/clinc-banking.yaml, once, under XTRAIN_HOME. Every export is reloaded and gated.
"""

import argparse
import sys
from pathlib import Path

from xtrain_dagster import run
from xtrain_dagster.base.numbers import interval_text
from xtrain_dagster.releases.verdict import REPORT
from xtrain_dagster.stages.evaluate.report import Report

RECIPE = Path(__file__).resolve().parents[1] / "recipes" / "clinc-banking.yaml"
SCHEMES: dict[str, dict[str, object]] = {
    "ptpc": {"scheme": "quark_fp8", "ptpc": True},
    "fp8": {"scheme": "quark_fp8", "ptpc": False, "calibration_rows": 32},
    "mxfp4": {"scheme": "quark_mxfp4"},
    "gptq": {"scheme": "gptq_rocm", "calibration_rows": 64},
    "f16": {"scheme": "gguf_f16"},
    "q8_0": {"scheme": "gguf_q8_0"},
    "q4_k_m": {"scheme": "gguf_q4_k_m"},
}


def judged(data: Path, quantize: dict[str, object]) -> Report:
    overrides = {
        "data.path": str(data / "train.jsonl"),
        "eval.suites": [{"name": "intent", "path": str(data / "test.jsonl")}],
        "quantize": quantize,
    }
    outcome = run(RECIPE, to="quantized_weights", overrides=overrides)
    if (folder := outcome.stages["quantized_weights"].path) is None:
        sys.exit(outcome.error)
    return Report.read(folder / REPORT)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("schemes", nargs="*", help=f"of {', '.join(SCHEMES)}; by default all")
    arguments = parser.parse_args()
    for name in arguments.schemes or SCHEMES:
        report = judged(arguments.data.resolve(), SCHEMES[name])
        export, task = report.export, report.tasks[0]
        found = task.against("unquantized")
        if export is None or found is None:
            sys.exit("\n".join(report.reasons))
        print(
            f"{export.scheme}: {export.bytes / 1e6:.1f} MB "
            f"of {export.unquantized_bytes / 1e6:.1f}, "
            f"accuracy {task.score:.1f} against {found.score:.1f}, difference {found.delta:+.1f} "
            f"({interval_text(found.interval)}), {report.verdict}",
            flush=True,
        )


if __name__ == "__main__":
    main()
