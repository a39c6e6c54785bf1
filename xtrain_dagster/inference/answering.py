"""How a model is asked, and what it is held to: the same in the gate and wherever it is used."""

from pydantic import JsonValue

from xtrain_dagster.base.record import Record


class Answering(Record):
    system_prompt: str | None = None
    """For a question that has none of its own."""
    labels: tuple[str, ...] = ()
    """If there are any, every answer is one of them."""
    answer_schema: dict[str, JsonValue] | None = None
    """A JSON schema that every answer holds to."""
    max_new_tokens: int | None = None
    """The recipe's cap on an answer, less its stop token."""
