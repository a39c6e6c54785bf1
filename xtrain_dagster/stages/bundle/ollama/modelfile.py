"""What Ollama is told of a release besides its weights, and the same as a Modelfile."""

from xtrain_dagster.base.record import Stored
from xtrain_dagster.models.weights import GGUF
from xtrain_dagster.stages.bundle.ollama.layout import Layout

MODELFILE = "Modelfile"
OLLAMA_MODEL = "ollama.json"
_FROM_THE_BUNDLE = f"FROM ../model/{GGUF}\n"


class OllamaModel(Stored):
    template: str
    system: str | None
    """None also for a system prompt that only the template can hold."""
    parameters: dict[str, int | float]
    stops: tuple[str, ...]
    layout: Layout
    """What the template was written from, to check an Ollama against."""
    bos: str
    """The token that Ollama itself puts before a prompt, which the layout therefore lacks."""

    def as_modelfile(self) -> str:
        lines = [f"PARAMETER {name} {value}" for name, value in self.parameters.items()]
        lines += [f'PARAMETER stop """{stop}"""' for stop in self.stops]
        if self.system:
            lines.append(f'SYSTEM """{self.system}"""')
        return _FROM_THE_BUNDLE + "\n".join([*lines, f'TEMPLATE """{self.template}"""\n'])


def can_be_quoted(text: str) -> bool:
    """A Modelfile has no escapes, and its reader drops the characters that do not print."""
    return '"""' not in text and text.replace("\n", "").replace("\t", "").isprintable()


def beside_weights(modelfile: bytes) -> bytes:
    """The bundle's Modelfile, for a published copy."""
    return f"FROM ./{GGUF}\n".encode() + modelfile.removeprefix(_FROM_THE_BUNDLE.encode())
