"""Hugging Face data sets, by commit, and folders laid out as one."""

import re
from pathlib import Path
from typing import Any

from xtrain_dagster.base.errors import UsageError, cause_of, service_failure
from xtrain_dagster.base.hashing import hash_value
from xtrain_dagster.base.record import Stored
from xtrain_dagster.base.redaction import text_without_secrets
from xtrain_dagster.core.invocation import Invocation
from xtrain_dagster.models.hub_errors import NotGivenError, ask_hub, not_given, refusal
from xtrain_dagster.recipe.data import Source
from xtrain_dagster.recipe.load import RecipeFile
from xtrain_dagster.recipe.splits import SplitPart, parts_of
from xtrain_dagster.stages.data.readers.record import Hints, Records
from xtrain_dagster.stages.data.sources import local
from xtrain_dagster.stages.data.sources.pinned import Found, Listing, SourceFile, Wanted
from xtrain_dagster.stages.data.sources.slices import sliced
from xtrain_dagster.stages.data.values import BadFileError
from xtrain_dagster.store.store import Store

FIELDS = ("hf_id", "split", "hf_config", "revision", "streaming")
TIMEOUT = 10


class Resolved(Stored):
    commit: str
    bytes: int
    """Of the split or its slice, where the data set's card states it."""


def pin(spec: Source, field: str, invocation: Invocation, kind: Wanted) -> Listing:
    if (folder := invocation.file.resolve(spec.hf_id)).is_dir():
        files = local.with_digests(_folder_files(spec, field, invocation.file), invocation.store)
        digest = hash_value({each.name: each.digest for each in files})
        return Listing(items=(SourceFile(name=spec.split, location=str(folder), digest=digest),))
    question = hash_value([spec.hf_id, spec.revision, spec.hf_config, spec.split])
    memo = invocation.store.cache_folder("hub") / f"{question[:32]}.json"
    try:
        resolved = _resolve(spec, field)
        resolved.write(memo)
    except NotGivenError:  # What was read before is still in the store.
        if not memo.exists():
            raise
        resolved = Resolved.read(memo)
    name = f"{spec.hf_id}@{resolved.commit[:12]}"
    item = SourceFile(name=name, location=spec.hf_id, digest=resolved.commit, bytes=resolved.bytes)
    return Listing(items=(item,))


def stamp(spec: Source, field: str, file: RecipeFile, kind: Wanted) -> object:
    if file.resolve(spec.hf_id).is_dir():
        return [(each.name, each.stamp) for each in _folder_files(spec, field, file)]
    if re.fullmatch("[0-9a-f]{40}", spec.revision or ""):
        return spec.revision
    return _resolve(spec, field).commit


def records(item: SourceFile, spec: Source, hints: Hints, store: Store) -> Records:
    failure = f"Cannot read the split {spec.split} of {spec.hf_id}"
    try:
        splits = _Splits(item, spec)
        rows = sliced(splits.asked, splits.read, splits.size_of)
        yield from enumerate((row for _, row in rows), 1)
    except BadFileError as error:
        raise UsageError(error.at(failure)) from None
    except Exception as error:  # `datasets` passes on the errors of a dozen libraries.
        root = error.__cause__ or error
        # The Hub redirects to signed addresses, which its errors quote.
        cause = text_without_secrets(" ".join(str(root).split()))[:400] or cause_of(error)
        raise service_failure(
            error,
            f"{failure}: {cause.rstrip('.')}.",
            "Check data.hf_config and data.split (for xtrain init, --hf-config and --split).",
        ) from None


class _Splits:
    """A data set's splits, each whole. `datasets` slices only those that it does not stream."""

    def __init__(self, item: SourceFile, spec: Source) -> None:
        import datasets

        # Either would contact a host other than the Hub that the user chose.
        datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = datasets.config.USE_PARQUET_EXPORT = False
        revision = None if Path(item.location).is_absolute() else item.digest
        config = spec.hf_config or _usual_config(item.location, revision)
        self.spec = spec
        self.splits = datasets.load_dataset(
            item.location, config, revision=revision, streaming=spec.streaming
        )
        names = [*map(str, self.splits)]
        self.asked = "+".join(names) if spec.split == "all" else spec.split
        for part in parts_of(self.asked):
            if part.name not in names:
                raise ValueError(f"it has no {part.name}, only {names}")

    def size_of(self, name: str) -> int | None:
        """Of a stream, what the card states: counting would download all of it."""
        rows = self.splits[name]
        if not self.spec.streaming:
            return len(rows)
        stated = (rows.info.splits or {}).get(name)
        return stated and stated.num_examples

    def read(self, name: str) -> Records:
        import datasets

        from xtrain_dagster.stages.data.readers.columnar import without_nulls

        rows, line = self.splits[name], 0
        rows = rows if self.spec.streaming else rows.to_iterable_dataset()
        features = rows.features or {}
        classes = {
            column: dict(enumerate(feature.names))
            for column, feature in features.items()
            if isinstance(feature, datasets.ClassLabel)
        }
        # Rows with images or audio are refused, so decode none.
        for line, row in enumerate(rows.decode(False) if features else rows, 1):
            named = {column: labels.get(row[column]) for column, labels in classes.items()}
            yield line, without_nulls(row | named)
        was_trusted = any(part.needs_size for part in parts_of(self.asked) if part.name == name)
        if was_trusted and (stated := self.size_of(name)) and stated != line:
            raise BadFileError(
                f"its card states {stated:,} rows for {name}, which has {line:,}. Give the slice "
                "in rows from the start, or mend the card."
            )


def _usual_config(location: str, revision: str | None) -> str | None:
    import datasets

    names = datasets.get_dataset_config_names(location, revision=revision)
    return next((name for name in ("default", "main") if name in names), None)


def _folder_files(spec: Source, field: str, file: RecipeFile) -> list[Found]:
    """The folder's files, and those outside it that its card points to."""
    folder = file.resolve(spec.hf_id)
    paths = [str(folder)]
    if (card := folder / "README.md").is_file():
        text = card.read_text(errors="replace", encoding="utf-8")
        outside = re.findall(r"""\.\./[^\s"',\]]+""", text)
        paths += [str(folder / path) for path in outside if any(folder.glob(path))]
    return [found for path in paths for found in local.scan(path, field, file)]


def _resolve(spec: Source, field: str) -> Resolved:
    from huggingface_hub import HfApi

    name, api = spec.hf_id, HfApi()

    def look_up() -> Any:
        info = api.dataset_info(name, revision=spec.revision, timeout=TIMEOUT)
        if info.gated:
            api.auth_check(name, repo_type="dataset")
        return info

    try:
        info = ask_hub(look_up, f"{api.endpoint}/datasets/{name}")
    except Exception as error:  # Transport errors share no base class with the Hub's own.
        if refused := refusal(error, field, "data set", name, spec.revision):
            raise refused from None
        raise not_given(
            error,
            f"{field}: {name} is not a folder, and the Hub did not give it ({cause_of(error)}). "
            "Check the spelling and the network.",
        ) from None
    return Resolved(commit=str(info.sha), bytes=_stated_size(info.card_data, spec))


def _stated_size(card: Any, spec: Source) -> int:
    stated = (card.get("dataset_info") if card else None) or []
    wanted = (spec.hf_config,) if spec.hf_config else ("default", "main")
    splits = {
        split.get("name"): split
        for config in (stated if isinstance(stated, list) else [stated])
        if config.get("config_name", "default") in wanted
        for split in config.get("splits") or ()
    }
    total = 0
    for part in parts_of(spec.split):
        split = splits.get(part.name, {})
        size, rows = int(split.get("num_bytes") or 0), int(split.get("num_examples") or 0)
        if rows:
            total += size * len(part.among(rows)) // rows
        elif part == SplitPart(part.name):
            total += size
    return total
