"""The store resource."""

from pathlib import Path

import dagster as dg
from pydantic import Field

from xtrain_dagster.base.home import Home
from xtrain_dagster.store.store import Store


class StoreResource(dg.ConfigurableResource["StoreResource"]):
    """The content-keyed store, and the releases beside it."""

    root: str = Field(description="XTRAIN_HOME.")

    @property
    def home(self) -> Home:
        return Home(Path(self.root))

    @property
    def store(self) -> Store:
        self.home.make_private()
        return Store(self.home.store)
