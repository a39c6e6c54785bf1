"""All the code behind a user's function: its module, what that imports, and packages' versions."""

import ast
import importlib.util
import os
import pkgutil
import sys
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import cache
from importlib import metadata
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path

from xtrain_dagster.base.errors import UsageError, cause_of
from xtrain_dagster.base.hashing import hash_file, hash_text, hash_value
from xtrain_dagster.base.record import Record

INSTALLED = {"site-packages", "dist-packages"}
BY_NAME = ("import_module", "__import__")


class UserCode(Record):
    module: str
    sources: dict[str, str]
    """The text of that module and of each local one that it imports, at any depth, by name."""
    packages: tuple[str, ...] = ()
    """Those among them that have modules inside."""
    installed: tuple[str, ...] = ()
    """The top names of what else they import, but for the standard library."""
    hashed: dict[str, str] = {}
    """The hash of each local module that has no source, or that is not on Python's path."""

    @property
    def digest(self) -> str:
        """With the versions that are installed now. For a lone module, the hash of its text."""
        if len(self.sources) == 1 and not self.installed and not self.hashed:
            return hash_text(self.sources[self.module])
        versions = {name: _versions(name) for name in self.installed}
        return hash_value([self.sources, versions, self.hashed])


def read_code(function: str, path: Path, place: str) -> UserCode:
    """`function` is a `module:function`. Imports nothing, for the module may import torch."""
    module = function.partition(":")[0]
    root, files = root_of(module, path), dict[str, Path | None]({module: path})
    sources, installed, hashed = dict[str, str](), set[str](), dict[str, str]()
    packages = {module} if path.stem == "__init__" else set()
    waiting = [module, *_parents(module)]
    while waiting:
        if (name := waiting.pop()) in sources or name in hashed:
            continue
        top = name.partition(".")[0]
        if name not in files:
            spec = _find(name, root, is_own=top == module.partition(".")[0])
            if spec is None:
                hashed |= _nearby(name, root)
                continue
            if top == __package__.partition(".")[0] or _is_installed(spec):
                installed.add(top)
                continue
            files[name] = Path(spec.origin) if spec.origin else None
            if spec.submodule_search_locations is not None:
                packages.add(name)
        if (file := files[name]) and file.suffix != ".py":
            hashed[name] = hash_file(file)
            continue
        try:
            sources[name] = importlib.util.decode_source(file.read_bytes()) if file else ""
            package = name if name in packages else name.rpartition(".")[0]
            imported = [*_imports(ast.parse(sources[name], str(file)), package)]
        except (OSError, SyntaxError, ValueError) as error:
            cause = f"{type(error).__name__}: {cause_of(error)}"
            raise UsageError(f"{place}: {file} cannot be imported: {cause}") from None
        imported += [each for one in imported if one.endswith(".*") for each in _inside(one, root)]
        waiting += [each for one in imported for each in (one, *_parents(one))]
    return UserCode(
        module=module,
        sources=dict(sorted(sources.items())),
        packages=tuple(sorted(packages)),
        installed=tuple(sorted(installed)),
        hashed=hashed,
    )


def root_of(module: str, path: Path) -> Path:
    """The folder that the module's name starts from."""
    return path.parents[module.count(".") + (path.stem == "__init__")]


def find_under(name: str, folders: list[str]) -> ModuleSpec | None:
    spec = None
    for part in name.split("."):
        spec = PathFinder.find_spec(part, folders)
        folders = _locations(spec, part, folders)
    return spec


def _locations(spec: ModuleSpec | None, part: str, folders: list[str]) -> list[str]:
    if spec and spec.origin is None:  # A namespace package works its folders out from sys.path.
        return [str(Path(each) / part) for each in folders if (Path(each) / part).is_dir()]
    return list(spec.submodule_search_locations or []) if spec else []


def _find(name: str, root: Path, *, is_own: bool) -> ModuleSpec | None:
    """As Python would with `root` at the end of its path. None for the standard library's."""
    top = name.partition(".")[0]
    if is_own:
        return find_under(name, [str(root)])
    if top in sys.stdlib_module_names:
        return None
    folders = [*sys.path, str(root)]
    if PathFinder.find_spec(top, folders) is None:
        with suppress(ValueError):  # An editable install has a finder of its own.
            if (spec := importlib.util.find_spec(top)) and spec.origin:
                folders = [str(root_of(top, Path(spec.origin)))]
    return find_under(name, folders)


def _nearby(name: str, root: Path) -> dict[str, str]:
    """Code may add a folder to `sys.path`. All that lies with a module of this name counts."""
    if "." in name or name in sys.stdlib_module_names:
        return {}
    files: list[Path] = []
    for near in ("", "../", "[!.]*/"):
        for path in (*root.glob(f"{near}[!.]*/{name}.py"), *root.glob(f"{near}[!.]*/{name}")):
            if path.suffix or any(path.glob("*.py")):
                files += [*path.parent.glob("*.py"), *path.parent.glob(f"{name}/**/*.py")]
    return {os.path.relpath(file, root): hash_file(file) for file in sorted({*files})}


def _inside(star: str, root: Path) -> list[str]:
    """`from package import *` takes the modules that its `__all__` names."""
    package = star.removesuffix(".*")
    spec = find_under(package, [str(root)])
    if not spec or not spec.origin:
        return []
    modules = pkgutil.iter_modules(spec.submodule_search_locations or [])
    return [f"{package}.{each.name}" for each in modules]


def _is_installed(spec: ModuleSpec) -> bool:
    if spec.origin:
        return bool(INSTALLED & {*Path(spec.origin).parts})
    folders = (Path(each) for each in sys.path if INSTALLED & {*Path(each).parts})
    return any((folder / spec.name).is_dir() for folder in folders)


def _imports(tree: ast.AST, package: str) -> Iterator[str]:
    """Those inside functions too. What follows `from a import` may or may not be a module."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            with suppress(ImportError):
                base = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
                yield from (base, *(f"{base}.{alias.name}" for alias in node.names))
        elif isinstance(node, ast.Call) and ast.unparse(node.func).endswith(BY_NAME):
            name = getattr(next(iter(node.args), None), "value", None)
            if isinstance(name, str):
                with suppress(ImportError):
                    yield importlib.util.resolve_name(name, package)


def _parents(name: str) -> list[str]:
    return [name.rsplit(".", depth)[0] for depth in range(1, name.count(".") + 1)]


def _versions(top: str) -> list[str]:
    try:
        return [metadata.version(top)]
    except metadata.PackageNotFoundError:  # It is installed under another name, as yaml is.
        return sorted({metadata.version(name) for name in _distributions().get(top, ())})


@cache
def _distributions() -> Mapping[str, list[str]]:
    return metadata.packages_distributions()
