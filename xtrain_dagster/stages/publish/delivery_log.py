"""Recording what became of a request, in the release's `listing.json`."""

from dataclasses import dataclass
from datetime import UTC, datetime

from xtrain_dagster.base.errors import StageError, UsageError
from xtrain_dagster.base.home import Home
from xtrain_dagster.releases.registry import Registry
from xtrain_dagster.releases.release import LISTING, Delivery, Release
from xtrain_dagster.stages.publish.publisher import Outgoing
from xtrain_dagster.stages.receipt.keys import signing_key, trusted_keys
from xtrain_dagster.stages.receipt.verify import listing_problem, verify_folder

CONFIRMABLE = ("mindx", "agenticplace")
"""The others can be asked, or sent to again without harm."""


@dataclass(frozen=True)
class DeliveryLog:
    home: Home
    registry: Registry
    number: int

    def outgoing(self) -> Outgoing:
        return Outgoing.of(self.registry, self.number)

    def require_intact(self) -> None:
        signing_key(self.home)  # An operator's own key is trusted once it has been seen.
        folder = self.registry.folder(self.number)
        if differences := verify_folder(folder, trusted_keys(self.home)).differences:
            found = "".join(f"\n  {each}" for each in differences[:5])
            raise StageError(f"Nothing was sent, because {folder} is not as it was signed:{found}")

    def record(self, destination: str, delivery: Delivery) -> None:
        key, folder = signing_key(self.home), self.registry.folder(self.number)

        def with_delivery(release: Release) -> Release:
            # Signing it anew would vouch for whatever has been done to it.
            if problem := listing_problem(folder, trusted_keys(self.home)):
                raise StageError(f"{folder / LISTING}: {problem}. Restore it from a backup.")
            destinations = {**release.destinations, destination: delivery}
            return release.model_copy(update={"destinations": destinations}).signed(key.sign)

        self.registry.amend(self.number, with_delivery)

    def confirm(self, destination: str, *, arrived: bool) -> None:
        """Take an operator's word on a request that got no clear answer."""
        sent = self.outgoing().release.destinations.get(destination)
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
