"""Does a study predict a run of 3 times its largest budget to within 5%?

    python -m benchmarks.scaling TEXT [--out FOLDER]

TEXT is a folder of about 5.5 MB of English. The prediction is printed and written down before
the large run starts, and that run goes to a study of its own, so it never enters the fit.
"""

import argparse
import json
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

from xtrain_dagster.base.home import Home
from xtrain_dagster.stages.scaling.config import RESAMPLES
from xtrain_dagster.stages.scaling.fit import ALL_PARAMETERS, fit_points
from xtrain_dagster.stages.scaling.ledger import Ledger
from xtrain_dagster.stages.scaling.plot import draw
from xtrain_dagster.stages.scaling.runs import study_points
from xtrain_dagster.stages.scaling.status import Completed
from xtrain_dagster.stages.scaling.target import Target

STUDY = Path(__file__).with_name("novels.yaml")
CHECK = "novels_check"
TOLERANCE = 0.05


def scaling(*arguments: object) -> dict[str, Any]:
    command = [sys.executable, "-m", "xtrain_dagster.cli", "scaling", *map(str, arguments)]
    return json.loads(subprocess.run([*command, "--json"], stdout=subprocess.PIPE).stdout)


def large_run(text: Path, config: str, unique_id: str) -> float:
    """Its final loss. A second call reads the first one's, because no experiment runs twice."""
    ledger = Ledger(Home.from_environment(), CHECK)
    if not ((earlier := ledger.read().find(unique_id)) and earlier.has_ended):
        scaling("run", config, "--study", CHECK, "--data", text, "--resume")
    submission = ledger.read().find(unique_id)
    if not submission or not isinstance(submission.status, Completed):
        sys.exit("The large run did not complete.")
    return submission.status.val_losses[-1]


def plot(study: dict[str, Any], loss: float, path: Path) -> None:
    points, _ = study_points(Ledger(Home.from_environment(), study["study"]).read())
    target = Target.model_validate({**study["target"], "warnings": ()})
    figure = draw(fit_points(points, ALL_PARAMETERS, RESAMPLES), target)
    figure.axes[-1].plot(target.flops, loss, "kx", ms=8, label="measured afterwards")
    figure.axes[-1].legend(frameon=False, fontsize=8)
    figure.savefig(path, dpi=85)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("--out", type=Path, default=Path("out/novels-fit"))
    options, began = parser.parse_args(), time.monotonic()
    study = scaling("study", STUDY, "--data", options.text, "--out", options.out)
    if not study["ok"]:
        sys.exit(study["error"])
    ready, studied = study["target"]["ready"], time.monotonic() - began
    predicted, reach = ready["predicted_loss"], study["target"]["flops"]
    reach /= max(run["compute_budget"] for run in study["runs"])
    print(
        f"{len(study['runs'])} runs in {studied:.0f} s. At {reach:g} times their largest budget, "
        f"{ready['parameters']:,} parameters on {ready['tokens']:,} tokens should reach "
        f"{predicted:.4f} (95%: {ready['interval'][0]:.4f} to {ready['interval'][1]:.4f}).",
        flush=True,
    )
    loss = large_run(options.text, study["files"]["config"], ready["unique_id"])
    error = predicted / loss - 1
    plot(study, loss, options.out / "prediction.png")
    print(
        f"They reached {loss:.4f}, so the prediction is off by {error:+.2%}. "
        f"All of it took {time.monotonic() - began:.0f} s."
    )
    return int(abs(error) > TOLERANCE)


if __name__ == "__main__":
    sys.exit(main())
