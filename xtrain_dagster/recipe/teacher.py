"""The recipe's `teacher` and `eval.judge`: the other models that a run asks."""

import re
from pathlib import Path
from typing import Self
from urllib.parse import parse_qsl, urlsplit

from pydantic import Field, JsonValue, field_validator, model_validator

from xtrain_dagster.recipe.section import Section, Variable

OWN_FIELDS = (
    *("model", "messages", "tools", "response_format", "stream", "n"),
    *("max_tokens", "max_completion_tokens"),
)
"""Of a request. The caps and the reading of replies depend on them."""


class Price(Section):
    input: float = Field(ge=0)
    """Of a million prompt tokens."""
    output: float = Field(ge=0)
    """Of a million tokens of reply."""

    def of(self, prompt_tokens: float, completion_tokens: float) -> float:
        return (prompt_tokens * self.input + completion_tokens * self.output) / 1e6


class AskedModel(Section):
    model: str = Field(min_length=1)
    """With `url`, its name there. Without, a model that xtrain runs, named as in `model.name`."""
    url: str | None = None
    """An OpenAI-compatible endpoint, such as `https://api.openai.com/v1`. Rows are sent to it."""
    api_key_env: Variable | None = None
    """The variable that holds the endpoint's key. Without it, none is sent."""
    max_tokens: int = Field(default=1024, ge=1)
    """The longest reply. One that is cut off is not used."""
    concurrency: int = Field(default=8, ge=1, le=1024)
    """Requests that the endpoint works on at once."""
    extra_body: dict[str, JsonValue] = {}
    """More fields for each request to the endpoint, such as `reasoning_effort` or `temperature`."""
    price: Price | None = None
    """What the endpoint charges, in your currency."""
    max_cost: float | None = Field(default=None, ge=0)
    """The most that one run may spend, by `price`."""
    max_requests: int | None = Field(default=None, ge=0)
    """The most requests that one run may make."""

    @property
    def host(self) -> str:
        """With its port. It names the endpoint in messages, since a path may hold a secret."""
        return urlsplit(self.url or "").netloc

    @field_validator("url")
    @classmethod
    def _is_a_base_without_secrets(cls, url: str | None) -> str | None:
        if url is None:
            return None
        parts = urlsplit(url)  # No message repeats it, since it may hold a secret.
        names = {name for name, _ in parse_qsl(parts.query, keep_blank_values=True)}
        if "@" in parts.netloc or names - {"api-version"}:
            raise ValueError(
                "it may hold no login, and no query but api-version. Keep the key in a variable, "
                "and name that in api_key_env"
            )
        if not re.fullmatch(r"https?://[^\s/:?#]\S*", url) or parts.port == 0:
            raise ValueError("give an address such as http://localhost:8000/v1")
        path = parts.path.rstrip("/").removesuffix("/chat/completions")
        return parts._replace(path=path, fragment="").geturl()

    @field_validator("extra_body")
    @classmethod
    def _adds_fields_only(cls, fields: dict[str, JsonValue]) -> dict[str, JsonValue]:
        for name in OWN_FIELDS:
            if name in fields:
                advice = "Give max_tokens beside url" if name.startswith("max_") else "Remove it"
                raise ValueError(f"xtrain sets {name} itself. {advice}")
        return fields

    @model_validator(mode="before")
    @classmethod
    def _a_name_alone_is_the_model(cls, fields: object) -> object:
        return {"model": fields} if isinstance(fields, str) else fields

    @model_validator(mode="after")
    def _its_fields_apply(self) -> Self:
        if self.max_cost is not None and self.price is None:
            raise ValueError(
                "max_cost needs a price, with the input and output of a million tokens"
            )
        for name in ("api_key_env", "concurrency", "extra_body"):
            if not self.url and getattr(self, name) != AskedModel.model_fields[name].default:
                raise ValueError(f"{name} is for an endpoint. Give its url, or remove {name}")
        return self


class Teacher(AskedModel):
    examples: int | None = Field(default=None, ge=0)
    """Answered rows that it is shown for each label. By default 1, and none for a release."""


class Judge(AskedModel):
    verdicts: Path | None = None
    """A file of answers that people have marked. The judge is measured against them."""
