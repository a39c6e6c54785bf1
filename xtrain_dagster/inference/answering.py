"""How a model is asked, and what it is held to: the same in the gate and wherever it is used."""

from pydantic import Field, JsonValue

from xtrain_dagster.base.record import Stored
from xtrain_dagster.personal_data.redaction import Redaction

ANSWERING = "answering.json"


class Answering(Stored):
    system_prompt: str | None = None
    """For a question that has none of its own."""
    labels: tuple[str, ...] = ()
    """If there are any, every answer is one of them."""
    spellings: dict[str, str] = {}
    """How the rows write a label, where that is another text: with a space before it, say."""
    answer_schema: dict[str, JsonValue] | None = None
    """A JSON schema that every answer holds to."""
    max_new_tokens: int | None = None
    """The recipe's cap on an answer, less its stop token. A label is never cut, and has none."""
    redaction: Redaction | None = Field(default=None, exclude_if=lambda it: it is None)
    """What is replaced in a prompt before the model reads it, as it was in the rows."""
