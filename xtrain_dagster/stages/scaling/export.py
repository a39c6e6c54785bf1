"""The files that a fit leaves for its user."""

import io
import json
from pathlib import Path
from typing import Any

from xtrain_dagster.base.errors import UsageError, is_disk_full
from xtrain_dagster.base.files import write_atomically
from xtrain_dagster.stages.scaling.fit import FIT, Fit
from xtrain_dagster.stages.scaling.plot import draw
from xtrain_dagster.stages.scaling.target import Target

FORMAT = 1
PLOT, CONFIG = "fit.png", "target-config.json"


def facts_of(fit: Fit, target: Target | None) -> dict[str, Any]:
    """Without the bootstrap's draws, which the intervals sum up."""
    draws = {"draws"}
    hidden = {"parametric": draws, "isoflop": {"min_point": draws, "parabola": draws}}
    return {
        **fit.model_dump(mode="json", exclude=hidden),  # type: ignore[arg-type]
        "target": target and target.model_dump(mode="json", exclude={"warnings"}),
        "warnings": [*fit.warnings, *(target.warnings if target else ())],
    }


def export_fit(fit: Fit, target: Target | None, folder: Path) -> dict[str, Path]:
    png = io.BytesIO()
    draw(fit, target).savefig(png, format="png", dpi=100)
    facts = json.dumps({"format": FORMAT, **facts_of(fit, target)}, indent=2) + "\n"
    contents: dict[str, tuple[str, str | bytes]] = {"fit": (FIT, facts)}
    contents["plot"] = PLOT, png.getvalue()
    if target and target.ready:
        contents["config"] = CONFIG, target.ready.config.model_dump_json(indent=2) + "\n"
    try:
        for name, content in contents.values():
            write_atomically(folder / name, content)
    except OSError as error:
        if is_disk_full(error):
            raise
        raise UsageError(f"Cannot write in {folder}: {error.strerror}. Set --out.") from None
    return {kind: folder / name for kind, (name, _) in contents.items()}
