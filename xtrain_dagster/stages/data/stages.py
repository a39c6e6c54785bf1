"""The `source_rows`, `dataset_shards` and `token_shards` stages."""

from collections.abc import Mapping
from typing import Literal

from pydantic import JsonValue

from xtrain_dagster.base.hashing import hash_value
from xtrain_dagster.base.home import Home
from xtrain_dagster.base.record import Record
from xtrain_dagster.core.inputs import Inputs
from xtrain_dagster.core.invocation import Invocation
from xtrain_dagster.core.stage import Job, Pins, Stage
from xtrain_dagster.models.checks import check_loadable, check_template, require_tensors
from xtrain_dagster.models.weights import Weights
from xtrain_dagster.recipe.data import Data, Source
from xtrain_dagster.recipe.functions import pin_function
from xtrain_dagster.releases.release import Reference
from xtrain_dagster.stages.data.answer_schema import pin_answer_schema
from xtrain_dagster.stages.data.confirmed_labels import confirmed_rows
from xtrain_dagster.stages.data.exclude_file import read_exclusions
from xtrain_dagster.stages.data.kinds import kind_for
from xtrain_dagster.stages.data.metrics import DatasetMetrics, SourceMetrics, TokenMetrics
from xtrain_dagster.stages.data.quarantine_pins import with_quarantine
from xtrain_dagster.stages.data.row import Kind
from xtrain_dagster.stages.data.sources.feedback import as_released
from xtrain_dagster.stages.data.sources.pinned import Listing, PinnedSource, SourcePins, pin_name
from xtrain_dagster.stages.data.sources.table import SOURCES, address_field, sources_of, wanted_from
from xtrain_dagster.store.entry import Entry, Ingredients


class FeedbackRules(Record):
    labels: tuple[str, ...] | Literal["auto"] | None
    max_samples: dict[str, int]
    """By the source's field."""


class DatasetPins(Pins):
    embedder: Weights | None
    weights: tuple[float | Literal["all"], ...]
    shares_validation: bool
    """The gate scores validation rows, so it needs some that no checkpoint is picked on."""
    by_label: bool
    confirmed: dict[str, int] | None = None
    """With `data.labels`, the rows that are no suspects, as `confirmed_rows` gives them."""
    feedback: FeedbackRules | None = None

    def content(self) -> dict[str, JsonValue]:
        content: dict[str, JsonValue] = {
            "the embedding model": self.embedder.identity if self.embedder else None,
            "the weights of data.mix": list(self.weights),
            "whether the gate scores validation rows": self.shares_validation,
            "whether each label is held out": self.by_label,
        }
        if self.confirmed is not None:
            content["the labels that a review confirmed"] = hash_value(self.confirmed)
        if self.feedback:
            content["how feedback is taken"] = self.feedback.model_dump(mode="json")
        return content


class TokenPins(Pins):
    kind: Kind
    model: Weights

    def content(self) -> dict[str, JsonValue]:
        return {"the kind of data": self.kind, "the model's tokenizer": self.model.identity}


class SourceInputs(Inputs):
    written_rows: Entry | None


class DatasetInputs(Inputs):
    source_rows: Entry
    eval_items: Entry


class TokenInputs(Inputs):
    dataset_shards: Entry


class DataInputs(Inputs):
    """The three data stages, for a later stage that reads them all."""

    source_rows: Entry
    dataset_shards: Entry
    token_shards: Entry


DatasetJob = Job[DatasetPins, DatasetInputs]
TokenJob = Job[TokenPins, TokenInputs]


def pin_as_released(
    invocation: Invocation, then: Ingredients, recipe: str, home: Home
) -> SourcePins:
    """For a rerun: today's files, and the feedback in `home` that a release of `recipe` read."""
    logs = {
        field: as_released(spec, field, then.pinned[pin_name(field)], recipe, home)
        for field, _, spec in sources_of(invocation.recipe.data)
        if spec.source == "feedback"
    }
    return _pin_sources(invocation, logs)


def _pin_sources(invocation: Invocation, listed: Mapping[str, Listing] = {}) -> SourcePins:
    kind, sources = kind_for(invocation.recipe), []
    for field, role, spec in sources_of(invocation.recipe.data):
        address, wanted = address_field(field, role, spec), wanted_from(invocation.recipe, role)
        listing = listed.get(field) or SOURCES[spec.source].pin(spec, address, invocation, wanted)
        code = None
        if spec.transform:
            code = pin_function(spec.transform, f"{field}.transform", invocation.file)
        plain = Source(**spec.model_dump(include=set(Source.model_fields)))
        sources.append(
            PinnedSource(field=field, role=role, spec=plain, listing=listing, transform=code)
        )
    excluded, suites = sorted(read_exclusions(invocation.file)), invocation.recipe.eval.suites
    pins = SourcePins(
        kind=kind,
        sources=tuple(sources),
        excluded=tuple(excluded),
        excluded_digest=hash_value(excluded) if excluded else None,
        slices=tuple(sorted({name for suite in suites if not suite.path for name in suite.slices})),
        answer_schema=pin_answer_schema(invocation.file),
        generate=invocation.recipe.data.generate,
        redaction=invocation.redaction,
        has_labels=bool(invocation.recipe.data.labels),
    )
    return with_quarantine(pins, invocation)


def _pin_dataset(invocation: Invocation) -> DatasetPins:
    data, embedder = invocation.recipe.data, None
    if data.dedupe.semdedup:
        field = "data.dedupe.semdedup.model"
        embedder = invocation.model(data.dedupe.semdedup.model, field)
        check_loadable(embedder, field)
        require_tensors(embedder, field)
    return DatasetPins(
        embedder=embedder,
        weights=tuple(each.weight for each in data.mix),
        shares_validation=invocation.recipe.gates_on_validation and data.has_validation,
        by_label=bool(data.labels and data.test_split),
        confirmed=confirmed_rows(invocation.home, invocation.file.name) if data.labels else None,
        feedback=_feedback_rules(data) if data.reads_feedback else None,
    )


def _feedback_rules(data: Data) -> FeedbackRules:
    specs = {"data": data} | {f"data.mix[{n}]": each for n, each in enumerate(data.mix)}
    caps = {field: spec.max_samples for field, spec in specs.items() if spec.source == "feedback"}
    return FeedbackRules(
        labels=data.labels or None, max_samples={field: n for field, n in caps.items() if n}
    )


def _test_of(live: Reference) -> JsonValue:
    """Its items stay out of training, whatever the recipe's test is today."""
    return [live.test_digest, bool(live.damage)]


def _pin_tokens(invocation: Invocation) -> TokenPins:
    check_loadable(invocation.base_model(), "model.name")
    check_template(invocation.recipe.model.chat_template)
    return TokenPins(kind=kind_for(invocation.recipe), model=invocation.base_model())


SOURCE_ROWS = Stage(
    name="source_rows",
    description="The source's rows in one format, each with a content id, its file and its line.",
    version=3,
    build="xtrain_dagster.stages.data.ingest:build",
    pin=_pin_sources,
    inputs=SourceInputs,
    metrics=SourceMetrics,
    reads=(
        # What `feedback_of` names is pinned by its content.
        *(f"data.{name}" for name in Source.model_fields if name != "feedback_of"),
        "data.max_invalid_fraction",
    ),
    ignores=("data.path", "data.hf_id", "data.cid", "data.gateway"),
    stale_after=(
        "data.path",
        "data.hf_id",
        "data.revision",
        "data.cid",
        "data.eval_path",
        "data.answer_schema",
        # Not the section, which would be a field of every recipe that lacks it.
        "data.redact.kinds",
        "data.redact.names",
        "data.redact.names_model",
    ),
    placement=lambda _: "worker",
    needs_torch=False,
    leads_to_training=True,
)

DATASET_SHARDS = Stage(
    name="dataset_shards",
    description="Deduplicated, split and decontaminated rows, and every dropped row's reason.",
    version=2,
    build="xtrain_dagster.stages.data.dataset:build",
    pin=_pin_dataset,
    inputs=DatasetInputs,
    metrics=DatasetMetrics,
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
    needs_torch=False,
    consults=("live",),
    takes_from=_test_of,
    quotes_rows=True,
)

TOKEN_SHARDS = Stage(
    name="token_shards",
    description="Token ids and loss masks, under the model's own chat template.",
    version=2,
    build="xtrain_dagster.stages.data.tokens.build:build",
    pin=_pin_tokens,
    inputs=TokenInputs,
    metrics=TokenMetrics,
    reads=(
        "data.seq_len",
        "data.overlong",
        "data.max_invalid_fraction",
        "model.chat_template",
        "model.chat_template_kwargs",
        "train.train_on_input",
    ),
    stale_after=("model.name", "model.revision"),
    placement=lambda _: "worker",
    leads_to_training=True,
)
