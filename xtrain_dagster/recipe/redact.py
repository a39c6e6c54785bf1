"""The recipe's `data.redact`."""

from typing import Literal, Self, get_args

from pydantic import field_validator, model_validator

from xtrain_dagster.recipe.section import Section

PersonalKind = Literal["email", "phone", "card", "iban", "ssn", "ip", "api_key"]
KINDS: tuple[PersonalKind, ...] = get_args(PersonalKind)


class Redact(Section):
    kinds: tuple[PersonalKind, ...] = KINDS
    """What is replaced with a placeholder."""
    names: bool = False
    """Replace people's names too, which takes a model."""
    names_model: str = "dslim/bert-base-NER"
    """The token classifier that finds them: a Hub id or a folder."""

    @field_validator("kinds")
    @classmethod
    def _in_one_order(cls, kinds: tuple[PersonalKind, ...]) -> tuple[PersonalKind, ...]:
        """They enter keys, to which their order must not matter."""
        return tuple(kind for kind in KINDS if kind in kinds)

    @model_validator(mode="after")
    def _has_an_effect(self) -> Self:
        if not self.kinds and not self.names:
            raise ValueError("with no kinds and no names it replaces nothing. Write redact: false")
        if not self.names and self.names_model != Redact.model_fields["names_model"].default:
            raise ValueError("names_model is used only with names: true")
        return self
