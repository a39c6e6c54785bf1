"""The recipe's `data.redact`."""

from typing import Literal, get_args

from xtrain_dagster.recipe.section import Section

PersonalKind = Literal["email", "phone", "card", "iban", "ssn", "ip", "api_key"]


class Redact(Section):
    kinds: tuple[PersonalKind, ...] = get_args(PersonalKind)
    """What is replaced with a placeholder."""
    names: bool = False
    """Replace people's names too, which takes a model."""
    names_model: str = "dslim/bert-base-NER"
    """The token classifier that finds them: a Hub id or a folder."""
