"""Labels as the tokens that a model was trained to answer with."""

from collections.abc import Sequence

from xtrain_dagster.inference.labels import LabelTree
from xtrain_dagster.models.stopping import ASK
from xtrain_dagster.stages.data.tokens.encoder import Encoder


def label_tree(encoder: Encoder, labels: Sequence[str]) -> LabelTree:
    replies = {label: [{"role": "assistant", "content": label}] for label in labels}
    return LabelTree.of({label: (*encoder.reply([ASK], replies[label]),) for label in labels})
