"""What all sections of a recipe have in common."""

from typing import Annotated

from pydantic import AfterValidator, BaseModel, ConfigDict


class Section(BaseModel):
    model_config = ConfigDict(
        frozen=True,
        extra="forbid",
        allow_inf_nan=False,
        protected_namespaces=(),
        use_attribute_docstrings=True,
    )


def _is_a_name(name: str) -> str:
    if not (name.isascii() and name.isidentifier()):
        raise ValueError(
            "give the name of a variable, and keep the secret or address in that variable"
        )
    return name


Variable = Annotated[str, AfterValidator(_is_a_name)]
"""The name of an environment variable that holds a secret."""
