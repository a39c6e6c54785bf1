"""What a GGUF export needs of the model and the machine, refused before any data is read."""

from pydantic import JsonValue

from xtrain_dagster.core.invocation import Invocation
from xtrain_dagster.programs.llama_cpp import require_llama_cpp


def check(invocation: Invocation) -> dict[str, JsonValue]:
    needed_by = f"quantize.scheme {invocation.recipe.quantize.scheme}"
    llama = require_llama_cpp(needed_by, converts=True)
    return {"llama.cpp": llama.version, "llama.cpp's converter": llama.converter_digest}
