"""Users' own functions, which a recipe names as `module:function`."""

import importlib.util
import sys
from collections.abc import Callable
from importlib.machinery import PathFinder
from pathlib import Path
from typing import Any

from xtrain_dagster.errors import UsageError
from xtrain_dagster.recipe.load import RecipeFile


def function_file(name: str, file: RecipeFile, place: str) -> Path:
    """The module's file, found without importing it, for it may import torch."""
    module = name.partition(":")[0]
    folders, spec = [str(file.path.parent), str(Path.cwd()), *sys.path], None
    PathFinder.invalidate_caches()
    for part in module.split("."):
        spec = PathFinder.find_spec(part, folders)
        folders = list(spec.submodule_search_locations or []) if spec else []
    if not spec or not spec.origin:
        raise UsageError(
            f"{place}: no module {module} is beside the recipe, in the working directory or "
            "installed."
        )
    return Path(spec.origin)


def load_function(
    name: str, path: Path, place: str, source: str | None = None
) -> Callable[..., Any]:
    """`source` stands in for what the file holds today."""
    module_name, _, function_name = name.partition(":")
    spec = importlib.util.spec_from_file_location(module_name, path)
    assert spec is not None, "function_file gives only files that can be imported"
    module = importlib.util.module_from_spec(spec)
    root = str(path.parents[module_name.count(".") + (path.stem == "__init__")])
    sys.path.append(root)
    sys.modules.setdefault(module_name, module)
    try:
        # From the source, since cached bytecode can outlive an edit within the same second.
        exec(compile(source or path.read_bytes(), path, "exec"), vars(module))
    except Exception as error:
        raise UsageError(f"{place}: {path} cannot be imported: {error!r}") from None
    finally:
        sys.path.remove(root)
    function: Callable[..., Any] | None = getattr(module, function_name, None)
    if not callable(function):
        raise UsageError(f"{place}: {path} has no function {function_name}.")
    return function
