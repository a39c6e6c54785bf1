"""What the model's own files say: its settings, and rows under its chat template."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pydantic import JsonValue

from xtrain_dagster.base.errors import XtrainError
from xtrain_dagster.core.invocation import Invocation
from xtrain_dagster.models.checks import check_loadable
from xtrain_dagster.models.config import read_config
from xtrain_dagster.models.weights import Weights
from xtrain_dagster.recipe.schema import Model
from xtrain_dagster.stages.data.eval_sets.features import features_of
from xtrain_dagster.stages.data.row import Row, dump_row
from xtrain_dagster.stages.data.tokens.view import Shown, view_example

ROWS_TRIED = 20


@dataclass(frozen=True)
class ModelFiles:
    weights: Weights
    config: dict[str, Any]
    tokenizer: Any

    @property
    def context(self) -> int | None:
        return self.config.get("max_position_embeddings") or self.config.get("n_positions")


@dataclass(frozen=True)
class Preview:
    sequences: tuple[Shown, ...] = ()
    """Of one row."""
    longest: int = 0
    """In tokens, without the longest hundredth of the rows."""
    problem: str | None = None
    template: str | None = None
    """As training would save it, with the fills that these rows need."""
    variables: dict[str, JsonValue] = field(default_factory=dict)


def open_model(invocation: Invocation) -> ModelFiles:
    """No weights are downloaded, and those of a whole model's folder are not read."""
    name = invocation.recipe.model.name
    if (Path(name).expanduser() / "config.json").is_file():
        weights = Weights(name=name, identity="", folder=Path(name).expanduser())
    else:
        weights = invocation.base_model()
    check_loadable(weights, "model.name")
    from xtrain_dagster.models.tokenizer import load_tokenizer

    return ModelFiles(
        weights, read_config(weights), load_tokenizer(weights, invocation.recipe.model)
    )


def preview(rows: list[Row], files: ModelFiles, model: Model) -> Preview:
    """Tries rows of every length, and shows the first of the data that the template takes."""
    from tokenizers import Tokenizer

    from xtrain_dagster.stages.data.tokens.encoder import Encoder
    from xtrain_dagster.stages.data.tokens.examples import Limits, example_of

    try:
        encoder = Encoder(files.tokenizer, model)
    except XtrainError as error:
        return Preview(problem=str(error))
    by_size = sorted(rows, key=lambda row: len(dump_row(row)))
    last = int(0.99 * (len(rows) - 1))
    tried = [rows[0], *by_size[last :: -(last // ROWS_TRIED + 1)]]
    limits = Limits(seq_len=1 << 24, truncate=True, train_on_input=False)
    examples = [example_of(row, encoder, limits) for row in tried]
    kept = [each for each in examples if not each.get("reason")]
    problem = None
    if causes := [each["detail"] for each in examples if each.get("reason")]:
        problem = f"{len(causes)} of {len(tried)} rows tried do not fit the model: {causes[0]}."
    if not kept:
        return Preview(problem=problem)
    shown = view_example(kept[0], Tokenizer.from_str(encoder.definition))
    features = {
        name
        for row in rows
        for name in features_of([*row.messages, *row.chosen, *row.rejected], row.tools)
    }
    template, longest = encoder.writer.template, max(each["length"] for each in kept)
    source = template.source(features)
    return Preview(tuple(shown), longest, problem, source, model.chat_template_kwargs)
