"""Labels as the tokens that a model was trained to answer with."""

from collections.abc import Mapping, Sequence

from xtrain_dagster.base.errors import UsageError
from xtrain_dagster.inference.engine import Tokens
from xtrain_dagster.inference.labels import LabelTree
from xtrain_dagster.models.stopping import ASK
from xtrain_dagster.stages.data.tokens.encoder import Encoder
from xtrain_dagster.stages.data.values import BadRowError


def label_tree(
    encoder: Encoder, labels: Sequence[str], spellings: Mapping[str, str] = {}
) -> LabelTree:
    """Refuses labels that the model could not write, or could not tell apart."""
    found: dict[Tokens, str] = {}
    for label in labels:
        reply = {"role": "assistant", "content": spellings.get(label, label)}
        try:
            tokens = (*encoder.reply([ASK], [reply]),)
        except BadRowError as error:
            raise UsageError(f"data.labels: {label!r} cannot be an answer: {error}.") from None
        if tokens in found:
            raise UsageError(
                f"data.labels: {found[tokens]!r} and {label!r} are the same tokens to this model, "
                "so it cannot tell them apart. Rename one."
            )
        found[tokens] = label
    return LabelTree.of({label: tokens for tokens, label in found.items()})
