"""Recording what became of a request, in the release's `listing.json`."""

from dataclasses import dataclass
from datetime import UTC, datetime

from xtrain_dagster.base.errors import StageError, UsageError
from xtrain_dagster.base.home import Home
from xtrain_dagster.releases.delivery import Delivery
from xtrain_dagster.releases.registry import Registry
from xtrain_dagster.releases.release import LISTING, Release
from xtrain_dagster.stages.publish.publisher import Parcel

CONFIRMABLE = ("mindx", "agenticplace")
"""The others can be asked, or sent to again without harm."""


@dataclass(frozen=True)
class DeliveryLog:
    home: Home
    registry: Registry
    number: int

    def parcel(self) -> Parcel:
        releases = {each.number: each for each in self.registry.snapshot().releases}
        release = releases.pop(self.number)
        return Parcel(release, self.registry.folder(self.number), tuple(releases.values()))

    def record(self, destination: str, delivery: Delivery) -> None:
        from xtrain_dagster.stages.receipt.keys import signing_key, trusted_keys
        from xtrain_dagster.stages.receipt.seal import sealed
        from xtrain_dagster.stages.receipt.verify import listing_problem

        key, folder = signing_key(self.home), self.registry.folder(self.number)

        def with_delivery(release: Release) -> Release:
            # Signing it anew would vouch for whatever has been done to it.
            if problem := listing_problem(folder, trusted_keys(self.home)):
                raise StageError(f"{folder / LISTING}: {problem}. Restore it from a backup.")
            destinations = {**release.destinations, destination: delivery}
            return sealed(release.model_copy(update={"destinations": destinations}), key)

        self.registry.amend(self.number, with_delivery)

    def confirm(self, destination: str, *, arrived: bool) -> None:
        """Take an operator's word on a request that got no clear answer."""
        sent = self.parcel().release.destinations.get(destination)
        if destination not in CONFIRMABLE:
            raise UsageError(f"Only {' and '.join(CONFIRMABLE)} need confirming. Run with --send.")
        if sent is None or sent.status == "published":
            raise UsageError(f"No request of release {self.number} to {destination} is in doubt.")
        word = f"An operator confirmed that it {'arrived' if arrived else 'was lost'}."
        changes = {
            "status": "published" if arrived else "failed",
            "at": datetime.now(UTC),
            "answer": word,
            "error": None,
            "http_status": None,
        }
        self.record(destination, sent.model_copy(update=changes))
