"""What a receipt may hold of each stage. Any other pin, metric or fact is left out."""

from typing import Any

from xtrain_dagster.recipe.data import Source
from xtrain_dagster.recipe.schema import Recipe
from xtrain_dagster.releases.receipt import StageRecord
from xtrain_dagster.stages.data.sources.pinned import pin_name
from xtrain_dagster.stages.data.sources.table import sources_of
from xtrain_dagster.stages.receipt.listed import (
    Rule,
    declared,
    each,
    fields,
    matching,
    plain,
    verbatim,
)
from xtrain_dagster.stages.receipt.listed_recipe import listed_settings
from xtrain_dagster.stages.receipt.locations import last_name
from xtrain_dagster.store.entry import Entry, Metrics

_DEVICE = fields("kind name arch memory_bytes rocm_version count")
PINS: dict[str, Rule] = {
    **dict.fromkeys(
        (
            "*.transform",
            "llama.cpp",
            "llama.cpp's converter",
            "scoring with the chat template",
            "the answers' schema",
            "the baseline model",
            "the batch over all devices",
            "the columns to slice by",
            "the dtype",
            "the embedding model",
            "the excluded rows",
            "the files in quarantine",
            "the kind of data",
            "the merged weights' type",
            "the model",
            "the model's tokenizer",
            "the number of devices",
            "the number of threads",
            "the quarantine",
            "the recipe's name",
            "the reward *",
            "the scoring device",
            "the served length",
            "the weights of data.mix",
            "validation loss counts",
            "whether each label is held out",
            "whether the answers are labels",
            "whether the gate scores validation rows",
        ),
        plain,
    ),
    "the device": _DEVICE,
    "what is redacted": fields("version kinds names", validators=each(plain)),
    "the library versions": each(plain),
    "the release it starts from": fields("release weights replay lr_scale"),
    # Numbers and hashes, the template's variables, and the reason given with --accept-test.
    "the live release": verbatim,
    "the champion release": verbatim,
}
listed_origin = fields(
    "container_digest", device=_DEVICE, versions=each(plain), commits=each(fields("sha dirty"))
)
listed_tuning = fields(
    "format micro_batch_tokens recompute_above threads kernels attention_backend tuned_gemms "
    "devices sharded"
)
_USAGE = fields("energy_joules energy_source no_energy_because peak_watts peak_memory_bytes")


def stage_record(entry: Entry, metrics: type[Metrics], recipe: Recipe) -> StageRecord:
    manifest, output = entry.manifest, entry.manifest.output.model_dump(mode="json")
    ingredients = manifest.ingredients
    pinned = matching(PINS)(ingredients.pinned)
    for field, _, spec in sources_of(recipe.data):
        pin = pin_name(field)
        if pin in ingredients.pinned:
            pinned[pin] = _read_files(ingredients.pinned[pin], spec)
    listed = {"settings": listed_settings(ingredients.settings), "pinned": pinned}
    return StageRecord(
        key=manifest.key,
        identity=entry.identity,
        ingredients=ingredients.model_copy(update=listed),
        metrics=declared(metrics)(entry.metrics),
        files={file: info.sha256 for file, info in manifest.files.items()},
        origin=listed_origin(output["origin"]),
        usage=_USAGE(output["usage"]),
    )


def _read_files(digests: Any, spec: Source) -> dict[str, Any]:
    """Hashes by name. A file at a URL may be named after all of it."""
    has_query = "://" in (spec.path or "") and "?" in (spec.path or "")
    names = {name: name.partition("?")[0] if has_query else name for name in digests}
    return {
        last_name(short) if "://" in short or short.startswith("/") else short: plain(digests[name])
        for name, short in names.items()
    }
