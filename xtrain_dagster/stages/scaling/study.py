"""A study: a corpus, a budget in seconds, and perhaps the IsoFLOP curves to run."""

import math
from typing import Annotated, Literal

from pydantic import Field, field_validator

from xtrain_dagster.base.record import Record
from xtrain_dagster.recipe.data import Data, Location
from xtrain_dagster.recipe.section import Section
from xtrain_dagster.recipe.telemetry import Telemetry
from xtrain_dagster.stages.scaling.config import Count, Experiment, NotNegative, Numeric, Positive
from xtrain_dagster.stages.scaling.family import Family, SharedTraining

FEWEST_SIZES = 3
"""For a parabola, and for a minimum with a neighbour on each side."""
FIXED_DATA_FIELDS = ("seq_len", "packing", "overlong")

Flops = Annotated[float, Field(ge=1, le=1e40), Numeric]


class Planned(Record):
    compute_budget: float
    config: Experiment


class Study(Section):
    data: Data
    tokenizer: Location | None = None
    budget_seconds: NotNegative = 43_200.0
    device: Literal["auto", "cpu"] = "auto"
    telemetry: Telemetry = Telemetry()
    compute_budgets: tuple[Flops, ...] = ()
    sizes_per_budget: Annotated[Count, Field(ge=FEWEST_SIZES, le=100)] = 5
    tokens_per_parameter: Positive = 20.0
    size_ratio: Annotated[float, Field(gt=1), Numeric] = 8.0
    target_flops: Flops | None = None
    models: Family = Family()
    training: SharedTraining = SharedTraining()

    @field_validator("data", mode="before")
    @classmethod
    def _a_path_alone_means_files(cls, data: object) -> object:
        data = {"path": data} if isinstance(data, str) else data
        if not isinstance(data, dict):
            return data
        if fixed := [name for name in FIXED_DATA_FIELDS if name in data]:
            raise ValueError(f"remove {fixed[0]}: a study cuts its text into runs of 512 tokens")
        if data.get("generate"):
            raise ValueError("remove generate: a study trains on text as it is, with no teacher")
        return {"source": "local", **data} if "path" in data and "hf_id" not in data else data

    def lay_out(self) -> list[Planned]:
        """The cheapest curve first, so that a mistake shows early."""
        return [
            Planned(
                compute_budget=flops,
                config=self.training.experiment(self.models.member(heads), flops),
            )
            for flops in sorted({*self.compute_budgets})
            for heads in self._heads(flops)
        ]

    def _heads(self, flops: float) -> list[int]:
        """Distinct sizes, as near as the family allows to even steps in ln N."""
        middle, chosen = math.sqrt(flops / 6 / self.tokens_per_parameter), [0]
        for place in range(self.sizes_per_budget):
            wanted = middle * self.size_ratio ** (place / (self.sizes_per_budget - 1) - 0.5)
            chosen.append(max(chosen[-1] + 1, self.models.heads_near(wanted)))
        return chosen[1:]
