"""The `source_rows`, `dataset_shards` and `token_shards` stages."""

from pydantic import JsonValue

from xtrain_dagster.data.exclusions import read_exclusions
from xtrain_dagster.data.kinds import kind_for
from xtrain_dagster.data.row import Kind
from xtrain_dagster.data.sources.pinned import PinnedSource, SourcePins
from xtrain_dagster.data.sources.table import address_field, module_for, sources_of
from xtrain_dagster.data.transform import pin_transform
from xtrain_dagster.hashing import hash_value
from xtrain_dagster.models.weights import Weights
from xtrain_dagster.pipeline.launch import Launch
from xtrain_dagster.pipeline.stage import Pins, Stage
from xtrain_dagster.recipe.data import Source
from xtrain_dagster.releases.release import Reference


class DatasetPins(Pins):
    embedder: Weights | None
    weights: tuple[float, ...]
    shares_validation: bool
    """The gate scores validation rows, so it needs some that no checkpoint is picked on."""
    by_label: bool

    def content(self) -> dict[str, JsonValue]:
        return {
            "the embedding model": self.embedder.identity if self.embedder else None,
            "the weights of data.mix": list(self.weights),
            "whether the gate scores validation rows": self.shares_validation,
            "whether each label is held out": self.by_label,
        }


class TokenPins(Pins):
    kind: Kind
    model: Weights

    def content(self) -> dict[str, JsonValue]:
        return {"the kind of data": self.kind, "the model's tokenizer": self.model.identity}


def _pin_sources(launch: Launch) -> SourcePins:
    kind, sources = kind_for(launch.recipe), []
    for field, role, spec in sources_of(launch.recipe.data):
        listing = module_for(spec).pin(spec, address_field(field, role, spec), launch, kind)
        code = None
        if spec.transform:
            code = pin_transform(spec.transform, f"{field}.transform", launch.file)
        plain = Source(**spec.model_dump(include=set(Source.model_fields)))
        sources.append(
            PinnedSource(field=field, role=role, spec=plain, listing=listing, transform=code)
        )
    excluded, suites = sorted(read_exclusions(launch.file)), launch.recipe.eval.suites
    return SourcePins(
        kind=kind,
        sources=tuple(sources),
        excluded=tuple(excluded),
        excluded_digest=hash_value(excluded) if excluded else None,
        slices=tuple(sorted({name for suite in suites if not suite.path for name in suite.slices})),
    )


def _pin_dataset(launch: Launch) -> DatasetPins:
    data, embedder = launch.recipe.data, None
    if data.dedupe.semdedup:
        embedder = launch.model(data.dedupe.semdedup.model, "data.dedupe.semdedup.model")
    return DatasetPins(
        embedder=embedder,
        weights=tuple(each.weight for each in data.mix),
        shares_validation=launch.recipe.gates_on_validation
        and bool(data.eval_split or data.eval_path),
        by_label=bool(data.labels and data.test_split),
    )


def _test_of(live: Reference) -> JsonValue:
    """Its items stay out of training, whatever the recipe's test is today."""
    return [live.test_digest, bool(live.damage)]


def _pin_tokens(launch: Launch) -> TokenPins:
    return TokenPins(kind=kind_for(launch.recipe), model=launch.base_model())


SOURCE_ROWS = Stage(
    name="source_rows",
    description="The source's rows in one format, each with a content id, its file and its line.",
    version=2,
    build="xtrain_dagster.data.ingest:build",
    pin=_pin_sources,
    reads=(*(f"data.{name}" for name in Source.model_fields), "data.max_invalid_fraction"),
    ignores=("data.path", "data.hf_id", "data.cid", "data.gateway"),
    placement=lambda _: "worker",
)

DATASET_SHARDS = Stage(
    name="dataset_shards",
    description="Deduplicated, split and decontaminated rows, and every dropped row's reason.",
    version=2,
    build="xtrain_dagster.data.dataset:build",
    pin=_pin_dataset,
    inputs=("source_rows", "eval_items"),
    reads=(
        "meta.seed",
        "data.dedupe",
        "data.shard",
        "data.eval_split",
        "data.test_split",
        "data.decontaminate",
    ),
    ignores=("data.dedupe.semdedup.model",),
    placement=lambda recipe: "device" if recipe.data.dedupe.semdedup else "worker",
    consults=("live",),
    takes_from=_test_of,
)

TOKEN_SHARDS = Stage(
    name="token_shards",
    description="Token ids and loss masks, under the model's own chat template.",
    version=1,
    build="xtrain_dagster.data.tokens.build:build",
    pin=_pin_tokens,
    inputs=("dataset_shards",),
    reads=(
        "data.seq_len",
        "data.overlong",
        "model.chat_template",
        "model.chat_template_kwargs",
        "train.train_on_input",
    ),
    placement=lambda _: "worker",
)
