"""Users' own functions, which a recipe names as `module:function`."""

import importlib
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import wraps
from importlib.abc import MetaPathFinder
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from importlib.util import spec_from_file_location
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

from xtrain_dagster.base.errors import TransientError, UsageError
from xtrain_dagster.base.record import Record
from xtrain_dagster.recipe.load import RecipeFile
from xtrain_dagster.recipe.user_code import UserCode, find_under, read_code, root_of


class Code(Record):
    """A user's function, and the file that defines it."""

    reference: str
    location: str
    digest: str


def pin_function(name: str, place: str, file: RecipeFile) -> Code:
    path = function_file(name, file, place)
    return Code(reference=name, location=str(path), digest=read_code(name, path, place).digest)


def load_pinned(code: Code, place: str) -> Callable[..., Any]:
    path = Path(code.location)
    found = read_code(code.reference, path, place)
    if found.digest != code.digest:
        raise TransientError(f"{path}, or what it imports, changed during the run. Run it again.")
    return load_function(code.reference, path, place, found)


def function_file(name: str, file: RecipeFile, place: str) -> Path:
    """The module's file, found without importing it, for it may import torch."""
    module = name.partition(":")[0]
    PathFinder.invalidate_caches()
    spec = find_under(module, [str(file.path.parent), str(Path.cwd()), *sys.path])
    if not spec or not spec.origin:
        raise UsageError(
            f"{place}: no module {module} is beside the recipe, in the working directory or "
            "installed."
        )
    return Path(spec.origin)


def load_function(
    name: str, path: Path, place: str, code: UserCode | None = None
) -> Callable[..., Any]:
    """It runs from `code`, by default what the files hold now, and from nothing imported before."""
    module, _, function_name = name.partition(":")
    modules = _Modules(code or read_code(name, path, place), root_of(module, path))
    try:
        with modules.in_place():
            function = getattr(importlib.import_module(module), function_name, None)
    except Exception as error:
        raise UsageError(f"{place}: {path} cannot be imported: {error!r}") from None
    if not callable(function):
        raise UsageError(f"{place}: {path} has no function {function_name}.")

    @wraps(function)
    def call(*arguments: Any, **named: Any) -> Any:
        with modules.in_place():  # It may import as it runs.
            return function(*arguments, **named)

    return call


class _TextLoader(SourceFileLoader):
    """Cached bytecode can outlive an edit within the same second, so there is none."""

    def __init__(self, name: str, path: str, text: str) -> None:
        super().__init__(name, path)
        self.text = text

    def get_code(self, fullname: str) -> CodeType:
        return compile(self.text, self.path, "exec")


class _Modules(MetaPathFinder):
    """One version of a user's modules. A release's metric and today's may differ in any of them."""

    def __init__(self, code: UserCode, root: Path) -> None:
        self.code, self.root, self.loaded = code, root, dict[str, ModuleType]()

    @contextmanager
    def in_place(self) -> Iterator[None]:
        others = self._taken_out()
        sys.modules.update(self.loaded)
        sys.meta_path.insert(0, self)
        sys.path.append(folder := str(self.root))
        try:
            yield
        finally:
            del sys.path[len(sys.path) - 1 - sys.path[::-1].index(folder)]
            sys.meta_path.remove(self)
            self.loaded = self._taken_out()
            sys.modules.update(others)

    def find_spec(self, name: str, *_: object, **__: object) -> ModuleSpec | None:
        if name not in self.code.sources:
            return None
        is_package = name in self.code.packages
        found = find_under(name, [str(self.root), *sys.path])
        usual = self.root.joinpath(*name.split("."), *(["__init__"] if is_package else []))
        file = Path(found.origin) if found and found.origin else usual.with_suffix(".py")
        loader = _TextLoader(name, str(file), self.code.sources[name])
        inside = [str(file.parent)] if is_package else None
        return spec_from_file_location(name, file, loader=loader, submodule_search_locations=inside)

    def _taken_out(self) -> dict[str, ModuleType]:
        return {name: sys.modules.pop(name) for name in self.code.sources if name in sys.modules}
