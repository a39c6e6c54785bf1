"""`data.transform`: the user's function, found without running it and loaded by its content."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from xtrain_dagster.base.errors import TransientError
from xtrain_dagster.recipe.functions import code_of, function_file, load_function
from xtrain_dagster.recipe.load import RecipeFile
from xtrain_dagster.stages.data.sources.pinned import Code


def pin_transform(reference: str, field: str, file: RecipeFile) -> Code:
    path = function_file(reference, file, field)
    return Code(
        reference=reference, location=str(path), digest=code_of(reference, path, field).digest
    )


def load_transform(code: Code, field: str) -> Callable[[dict[str, Any]], Any]:
    path = Path(code.location)
    found = code_of(code.reference, path, field)
    if found.digest != code.digest:
        raise TransientError(f"{path}, or what it imports, changed during the run. Run it again.")
    return load_function(code.reference, path, field, found)
