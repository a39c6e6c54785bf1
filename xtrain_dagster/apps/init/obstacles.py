"""All that a run would refuse, as far as it shows without the network, by the run's own checks."""

import math
from collections.abc import Callable, Iterator
from functools import partial

import pyarrow as pa
import pyarrow.compute as pc

from xtrain_dagster.base.errors import UsageError
from xtrain_dagster.core.invocation import Invocation
from xtrain_dagster.core.stage import Silence
from xtrain_dagster.models.checks import check_loadable, check_template
from xtrain_dagster.models.trainable import check_trainable
from xtrain_dagster.recipe.data import Source
from xtrain_dagster.recipe.methods import QLora
from xtrain_dagster.recipe.schema import Recipe
from xtrain_dagster.stages.data.excluded_hashes import Exclusions
from xtrain_dagster.stages.data.ingest import read_sources
from xtrain_dagster.stages.data.kinds import kind_for
from xtrain_dagster.stages.data.refusals import MIN_TRAINING_ROWS, check_rows, left_out_notice
from xtrain_dagster.stages.data.sources.pinned import PinnedSource, Role, SourcePins
from xtrain_dagster.stages.data.sources.table import SOURCES, address_field, sources_of
from xtrain_dagster.stages.data_check.losses import FAULTS, FEWEST_ROWS, MOST_LOST
from xtrain_dagster.stages.train.backends.checks import check_recipe, require_place
from xtrain_dagster.stages.train.backends.importing.sources import is_remote
from xtrain_dagster.stages.train.backends.trainers.table import BACKENDS
from xtrain_dagster.stages.train.checks import SETTING_CHECKS
from xtrain_dagster.stages.train.devices import check_devices
from xtrain_dagster.stages.train.rewards import pin_rewards
from xtrain_dagster.stages.train.targets import check_targets


def obstacles(invocation: Invocation) -> tuple[list[str], list[str]]:
    """And notices about the rows. A run stops at the first obstacle; here each has its turn."""
    found, notices = _check_data(invocation)
    for check in _checks(invocation):
        try:
            check()
        except UsageError as error:
            found.append(str(error))
    return list(dict.fromkeys(found)), notices


def unseen(invocation: Invocation) -> list[str]:
    """The model and the sources that only the network could tell about."""
    specs = [spec for _, _, spec in sources_of(invocation.recipe.data)]
    names = [spec.hf_id or "the files at a URL" for spec in specs if is_remote(spec.model_dump())]
    if not _has_model(invocation):
        names.insert(0, invocation.recipe.model.name)
    return list(dict.fromkeys(names))


def _checks(invocation: Invocation) -> Iterator[Callable[[], object]]:
    recipe, train = invocation.recipe, invocation.recipe.train
    yield partial(check_template, recipe.model.chat_template)
    if _has_model(invocation):
        yield lambda: check_loadable(invocation.base_model(), "model.name")
        quantizes = isinstance(train.method, QLora)
        yield lambda: check_trainable(invocation.base_model(), "model.name", quantizes)
        if adapter := train.adapter:
            yield lambda: check_targets(adapter, invocation.base_model())
    if train.backend in BACKENDS:
        yield partial(check_recipe, recipe, invocation.device)
        yield partial(require_place, train.backend)
    else:
        yield partial(check_devices, recipe, invocation.device)
    for check in SETTING_CHECKS:
        yield partial(check, train)
    yield partial(pin_rewards, invocation.file)


def _has_model(invocation: Invocation) -> bool:
    """An adapter's folder will not do, for its base may be on the Hub."""
    return (invocation.file.resolve(invocation.recipe.model.name) / "config.json").is_file()


def _check_data(invocation: Invocation) -> tuple[list[str], list[str]]:
    found, notices, training, is_whole = [], [], [], True
    for field, role, spec in sources_of(invocation.recipe.data):
        if is_remote(spec.model_dump()):
            is_whole = False
            continue
        try:
            tables, said = _read(invocation, field, role, spec)
        except UsageError as error:
            found.append(str(error))
            continue
        notices += said
        if role != "validation":
            training += [table.select(["id", "reason"]) for table in tables]
    if found or not is_whole:
        return found, notices
    rows = pa.concat_tables(training)
    kept = pc.count_distinct(rows.filter(rows["reason"].is_null())["id"]).as_py()
    lost = rows.filter(pc.field("reason").isin(FAULTS)).num_rows
    if kept < MIN_TRAINING_ROWS:
        found.append(f"Training needs at least {MIN_TRAINING_ROWS} rows, and the data has {kept}.")
    if lost >= FEWEST_ROWS and lost > MOST_LOST * (lost + kept):
        found.append(
            f"{lost:,} of {lost + kept:,} rows are empty or invalid, and a run stops at over "
            f"{MOST_LOST:.0%}. Mend or remove them."
        )
    return found, notices + _ends_early(invocation.recipe, kept)


def _ends_early(recipe: Recipe, rows: int) -> list[str]:
    """Both programs repeat the rows until `max_steps`, where a recipe's epochs have a limit."""
    schedule, batch = recipe.train.schedule, recipe.train.batch
    if not schedule.max_steps:
        return []
    most = schedule.epochs * math.ceil(rows / (batch.per_device * batch.grad_accum))
    if most >= schedule.max_steps:
        return []
    return [f"max_steps: training ends after {schedule.epochs} epochs, at most {most:,} steps."]


def _read(
    invocation: Invocation, field: str, role: Role, spec: Source
) -> tuple[list[pa.Table], list[str]]:
    """Each file's rows, and notices. What is parsed stays in the cache for the first run."""
    kind = kind_for(invocation.recipe)
    listing = SOURCES[spec.source].pin(spec, address_field(field, role, spec), invocation, kind)
    source = PinnedSource(field=field, role=role, spec=spec, listing=listing)
    none = Exclusions.of(invocation.home, invocation.file.name, ())
    files = read_sources(
        SourcePins(kind=kind, sources=(source,), redaction=invocation.redaction),
        invocation.store,
        none,
        Silence(),
    )
    tables = [(each.item.name, each.table) for each in files]
    notices = check_rows(tables, source, invocation.recipe) + left_out_notice(tables, source)
    return [each.table for each in files], notices
