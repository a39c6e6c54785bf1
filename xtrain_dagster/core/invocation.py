"""What is known when a run starts."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property

from xtrain_dagster.base.device import Device
from xtrain_dagster.base.home import Home
from xtrain_dagster.core.model_names import pin_model
from xtrain_dagster.core.redacted_recipe import redacted_recipe
from xtrain_dagster.core.redacting import pin_redaction
from xtrain_dagster.inference.endpoints import Endpoints
from xtrain_dagster.models.weights import Weights
from xtrain_dagster.personal_data.redaction import Redaction
from xtrain_dagster.personal_data.redactor import Redactor
from xtrain_dagster.recipe.load import RecipeFile
from xtrain_dagster.recipe.redact import Redact
from xtrain_dagster.recipe.schema import Recipe
from xtrain_dagster.releases.registry import Registry
from xtrain_dagster.store.store import Store


@dataclass(frozen=True)
class Invocation:
    file: RecipeFile
    home: Home
    store: Store
    device: Device
    send: bool = False
    allow_code_execution: bool = False
    override_reason: str | None = None
    """Given by `xtrain promote`: why the weights go live although the gate refused them."""
    accept_data: bool = False
    accept_test: str | None = None
    """Why today's test takes the place of what the live release was accepted on."""
    remembered: bool = False
    """The three above come from the launchpad, where they may have been left by an earlier run."""
    on_validation: Callable[[int, int, float], None] | None = None
    """Hears the step, the planned steps and the validation loss, which is NaN if training has
    diverged. It is pickled on its way to the worker, and may end training with a StageError."""
    endpoints: Endpoints = field(default_factory=Endpoints)
    _models: dict[tuple[str, str | None], Weights] = field(default_factory=dict, repr=False)
    _redactors: dict[Redact, Redactor] = field(default_factory=dict, repr=False)

    @cached_property
    def recipe(self) -> Recipe:
        return redacted_recipe(self.file.recipe)

    @property
    def redactor(self) -> Redactor | None:
        """For `data.redact`, whose model is resolved once for the whole run."""
        if (redact := self.file.recipe.data.redact) is None:
            return None
        if redact not in self._redactors and (pinned := pin_redaction(self.file, self.home)):
            self._redactors[redact] = Redactor(pinned, self.home)
        return self._redactors[redact]

    @property
    def redaction(self) -> Redaction | None:
        return self.redactor.redaction if self.redactor else None

    @property
    def registry(self) -> Registry:
        return Registry.of(self.home, self.file.name)

    def base_model(self) -> Weights:
        """The model that training starts from."""
        return self.model(self.recipe.model.name, "model.name", self.recipe.model.revision)

    def model(self, name: str, field: str, revision: str | None = None) -> Weights:
        """A model that the recipe names in `field`, resolved once for the whole run."""
        if (name, revision) not in self._models:
            pinned = pin_model(name, revision, field, self.file, self.home, self.store)
            self._models[name, revision] = pinned
        return self._models[name, revision]
