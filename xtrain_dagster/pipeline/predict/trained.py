"""How a release's own rows were read, whatever its recipe says today."""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from xtrain_dagster.base.errors import UsageError
from xtrain_dagster.pipeline.predict.tested import PromptParts, tested_parts
from xtrain_dagster.recipe.functions import Code, load_pinned, pin_function
from xtrain_dagster.recipe.load import RecipeFile
from xtrain_dagster.recipe.splits import parts_of
from xtrain_dagster.releases.receipt import StageRecord, read_receipt
from xtrain_dagster.releases.released import Released
from xtrain_dagster.stages.data.parse import Transform
from xtrain_dagster.stages.data.stages import SOURCE_ROWS
from xtrain_dagster.store.entry import MANIFEST, Manifest
from xtrain_dagster.store.store import Store

TRANSFORM = "data.transform"


@dataclass(frozen=True)
class TrainedOn:
    columns: dict[str, str]
    system_prompt: str | None = None
    """The one that it is served with, which need not be `data.system_prompt`."""
    transform: Transform | None = None
    split: str = "train"
    whole_documents: bool = False
    tested: PromptParts | None = None
    """None where the release keeps no question of the recipe's own."""


def trained_on(folder: Path, release: Released, file: RecipeFile, store: Store) -> TrainedOn:
    receipt, transform = read_receipt(folder), None
    data: dict[str, Any] = receipt.recipe["data"]
    if name := data.get("transform"):
        code = pin_function(name, TRANSFORM, file)
        if not _gave_these_rows(code, receipt.stages[SOURCE_ROWS.name], store):
            raise UsageError(
                f"{TRANSFORM}: {code.location}, or what it imports, has changed since the release "
                "was made, so its prompts may not be those that were tested. Restore it, or make "
                f"a release with it: xtrain run {file.name}"
            )
        transform = load_pinned(code, TRANSFORM)
    return TrainedOn(
        columns=data.get("columns") or {},
        system_prompt=release.answering.system_prompt,
        transform=transform,
        split=parts_of(data["split"])[0].name,
        whole_documents=data.get("sample_by") == "document",
        tested=tested_parts(folder, release.listing, release.answering.system_prompt),
    )


def _gave_these_rows(code: Code, rows: StageRecord, store: Store) -> bool:
    """An edit that changed no row makes no new release, so a later run's rows count too."""
    if rows.ingredients.pinned.get(TRANSFORM) == code.digest:
        return True
    for path in store.root.glob(f"{SOURCE_ROWS.name}/*/{MANIFEST}"):
        with suppress(OSError, ValueError):
            later = Manifest.read(path)
            digest = later.ingredients.pinned.get(TRANSFORM)
            if (digest, later.output.identity) == (code.digest, rows.identity):
                return True
    return False
