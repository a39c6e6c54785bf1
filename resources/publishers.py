"""The publishers resource: the only way by which a release leaves the machine."""

import dagster as dg

from xtrain_dagster.core.stage import Reporter
from xtrain_dagster.stages.publish.sender import Sender


class Publishers(dg.ConfigurableResource["Publishers"]):
    """Sends releases to the destinations that their recipes name, in runs that may send."""

    def sender(self, reporter: Reporter) -> Sender:
        return Sender(reporter)
