"""The launchpad of `xtrain verify --rerun`."""

from xtrain_dagster.base.home import Home
from xtrain_dagster.core.invocation import Invocation
from xtrain_dagster.recipe.load import RecipeFile
from xtrain_dagster.releases.receipt import Receipt
from xtrain_dagster.resources.gpu import RocmGpu
from xtrain_dagster.resources.run_options import RunOptions
from xtrain_dagster.resources.store import StoreResource
from xtrain_dagster.stages.receipt.restore import replay_of


def replaying_launchpad(receipt: Receipt, home: Home) -> RunOptions:
    """`home` holds what the release builds on."""

    class Replaying(RunOptions):
        """Freezes a run as a receipt records it."""

        def invocation(self, file: RecipeFile, store: StoreResource, gpu: RocmGpu) -> Invocation:
            return replay_of(super().invocation(file, store, gpu), receipt, home)

    return Replaying()
