"""How a model is asked, and what it is held to: the same in the gate and wherever it is used."""

from pydantic import JsonValue

from xtrain_dagster.base.record import Stored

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
