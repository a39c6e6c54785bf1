"""What lm-eval's task files define, read without importing lm-eval, which takes seconds."""

import difflib
import json
from collections.abc import Iterator
from functools import cache
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import yaml

from xtrain_dagster.base.errors import UsageError
from xtrain_dagster.base.files import write_atomically
from xtrain_dagster.base.record import Record

FIELD = "eval.harness.tasks"

Catalog = dict[str, dict[str, Any]]
"""The fields of each name's Definition, left unparsed because there are over ten thousand."""


class Definition(Record):
    """A task, a group or a tag."""

    file: str | None = None
    """Relative to lm-eval's `tasks` folder for a stock task."""
    members: tuple[str, ...] = ()
    runs_code: bool = False
    dataset: str | None = None
    data_files: tuple[str, ...] = ()

    @property
    def is_own(self) -> bool:
        return Path(self.file or "").is_absolute()


class _TaskLoader(getattr(yaml, "CSafeLoader", yaml.SafeLoader)):  # type: ignore[misc]
    pass


_TaskLoader.add_constructor("!function", lambda loader, node: loader.construct_scalar(node))


def stock_folder() -> Path:
    spec = find_spec("lm_eval")
    assert spec and spec.origin, "lm-eval is a dependency"  # noqa: PT018
    return Path(spec.origin).parent / "tasks"


def stock_catalog(cache_folder: Path) -> Catalog:
    path = cache_folder / f"v1-lm-eval-{version('lm_eval')}.json"
    try:
        catalog: Catalog = json.loads(path.read_bytes())
    except (OSError, ValueError):
        catalog = _read_stock_catalog()
        write_atomically(path, json.dumps(catalog))
    return catalog


@cache
def _read_stock_catalog() -> Catalog:
    return read_catalog(stock_folder())


def read_catalog(folder: Path) -> Catalog:
    is_stock = folder == stock_folder()
    catalog: Catalog = {}
    parsed: dict[Path, dict[str, Any]] = {}
    for path in sorted(folder.rglob("*.yaml"), key=Path.as_posix):
        try:
            config = _config(path, parsed)
        except (OSError, TypeError, yaml.YAMLError, RecursionError) as error:
            if is_stock:  # lm-eval skips these too
                continue
            cause = " ".join(str(error).split())
            raise UsageError(f"eval.harness.include_path: cannot read {path}: {cause}") from None
        is_group = "group" in config and "class" not in config
        name = config.get("group" if is_group else "task")
        if not isinstance(name, str) or name in catalog:
            continue
        catalog[name] = Definition(
            file=str(path.relative_to(folder) if is_stock else path),
            members=tuple(_member_names(config.get("task"))) if is_group else (),
            runs_code=bool(config.get("unsafe_code")),
            dataset=None if "custom_dataset" in config else config.get("dataset_path"),
            data_files=tuple(strings_in((config.get("dataset_kwargs") or {}).get("data_files"))),
        ).model_dump(mode="json", exclude_defaults=True)
        if not is_group:
            for tag in strings_in(config.get("tag")):
                catalog.setdefault(tag, {}).setdefault("members", []).append(name)
    return catalog


def definitions(name: str, catalog: Catalog) -> list[Definition]:
    """The definition of `name`, and of all that it holds."""
    if name not in catalog:
        nearest = difflib.get_close_matches(name, catalog, n=1)
        hint = f"Did you mean {nearest[0]}?" if nearest else "`lm_eval ls tasks` lists them."
        raise UsageError(f"{FIELD}: lm-eval has no task {name}. {hint}")
    names = [name]
    for each in names:
        members = catalog[each].get("members", ())
        names += [member for member in members if member in catalog and member not in names]
    return [Definition.model_validate(catalog[each]) for each in names]


def strings_in(value: object) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, list | dict):
        for each in value.values() if isinstance(value, dict) else value:
            yield from strings_in(each)


def _member_names(members: object) -> Iterator[str]:
    for member in members if isinstance(members, list) else [members]:
        if isinstance(member, dict):
            yield from strings_in(member.get("group"))
            yield from _member_names(member.get("task"))
        elif isinstance(member, str):
            yield member


def _config(path: Path, parsed: dict[Path, dict[str, Any]]) -> dict[str, Any]:
    if path not in parsed:
        own = yaml.load(path.read_bytes(), _TaskLoader)
        if not isinstance(own, dict):
            raise TypeError("it is not a YAML mapping")
        config: dict[str, Any] = {}
        for included in strings_in(own.get("include")):
            config |= _config(path.parent / included, parsed)
        parsed[path] = config | own
    return parsed[path]
