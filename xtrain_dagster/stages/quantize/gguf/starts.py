"""What this llama-server starts with. Asking takes a start, so what has passed is noted."""

from dataclasses import dataclass

from pydantic import JsonValue

from xtrain_dagster.base.files import write_atomically
from xtrain_dagster.base.hashing import hash_value
from xtrain_dagster.programs.llama_cpp import LlamaCpp, newer_build
from xtrain_dagster.store.store import Store

PLAIN_TEMPLATE = "{{ messages[-1].content }}"
LOADABLE = "llama"


@dataclass(frozen=True)
class Starts:
    llama: LlamaCpp
    store: Store

    def why_unreadable(self, template: str, variables: dict[str, JsonValue]) -> str | None:
        """llama.cpp has a Jinja of its own, and its server does not start if that fails."""
        if cause := self._failure("", template, variables, LOADABLE, ""):
            return f"llama-server does not start with this chat template: {cause}"
        return None

    def why_too_old(self, architecture: str | None, splitting: str) -> str | None:
        """For a file that the converter of a later version writes."""
        cause = None
        if architecture and architecture != LOADABLE:
            cause = self._failure("model architecture", PLAIN_TEMPLATE, {}, architecture, "")
        if splitting and not cause:
            cause = self._failure("unknown pre-tokenizer", PLAIN_TEMPLATE, {}, LOADABLE, splitting)
        if cause:
            return f"{self.llama.server} is too old for this model ({cause}), so {newer_build()}"
        return None

    def _failure(
        self,
        words: str,
        template: str,
        variables: dict[str, JsonValue],
        architecture: str,
        splitting: str,
    ) -> str | None:
        """Only one that has these `words` counts."""
        asked = hash_value([self.llama.version, template, variables, architecture, splitting])
        if (passed := self.store.cache_folder("llama-starts") / asked).exists():
            return None
        from xtrain_dagster.stages.quantize.gguf.template import why_no_start  # It loads numpy.

        cause = why_no_start(template, variables, architecture, splitting)
        if cause and words in cause:
            return cause
        write_atomically(passed, "")
        return None
