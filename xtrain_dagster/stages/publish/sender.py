"""Sending a release to each destination that lacks it."""

from dataclasses import dataclass, field

from xtrain_dagster.base.errors import StageError, error_for
from xtrain_dagster.core.stage import Reporter
from xtrain_dagster.recipe.schema import Recipe
from xtrain_dagster.releases.decision import Existing, decide
from xtrain_dagster.stages.publish.delivery_log import DeliveryLog
from xtrain_dagster.stages.publish.destinations.table import publishers_of
from xtrain_dagster.stages.publish.survey import Standing, standing_of, waited_for


@dataclass
class Round:
    standings: dict[str, Standing] = field(default_factory=dict)
    sent: list[str] = field(default_factory=list)
    notices: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Sender:
    reporter: Reporter

    def deliver(self, recipe: Recipe, ledger: DeliveryLog, *, again: bool) -> Round:
        """One destination's failure holds up only those that need its answer."""
        from xtrain_dagster.stages.publish.transfer import Transfer
        from xtrain_dagster.stages.publish.wire import SendError

        done, failures = Round(), dict[str, SendError]()
        for publisher in publishers_of(recipe):
            name, hindrance = publisher.name, None
            if waiting := waited_for(publisher, done.standings):
                hindrance = f"it waits for {' and '.join(waiting)}"
            else:  # A rollback may have come since the last destination.
                request = Existing(ledger.parcel().release, "send")
                objection = decide(request, ledger.registry.snapshot()).objection
                hindrance = objection.text if objection else None
            standing = standing_of(publisher, ledger.parcel(), hindrance, again=again)
            if standing.status == "due":
                if not done.sent and not failures:
                    _require_intact(ledger)
                self.reporter.log(f"Sending to {name}: {publisher.describe()}")
                try:
                    done.notices += Transfer(publisher, ledger, self.reporter).run().notices
                    done.sent.append(name)
                except SendError as error:
                    failures[name] = error
                standing = standing_of(publisher, ledger.parcel(), "it failed")
            done.standings[name] = standing
        if failures:
            lines = [
                f"  {name}: {failures.get(name) or each.reason or each.status}"
                for name, each in done.standings.items()
            ]
            raise error_for(
                StageError.exit_code,
                "\n".join(
                    [
                        f"Release {ledger.number} is made, and has not reached every destination.",
                        *lines,
                        "Running again sends only what is missing.",
                    ]
                ),
                transient=any(error.transient for error in failures.values()),
                retry_after=max(error.retry_after for error in failures.values()),
            )
        return done


def _require_intact(ledger: DeliveryLog) -> None:
    from xtrain_dagster.stages.receipt.keys import signing_key, trusted_keys
    from xtrain_dagster.stages.receipt.verify import verify_folder

    signing_key(ledger.home)  # An operator's own key is trusted once it has been seen.
    folder = ledger.registry.folder(ledger.number)
    if differences := verify_folder(folder, trusted_keys(ledger.home)).differences:
        listed = "".join(f"\n  {each}" for each in differences[:5])
        raise StageError(f"Nothing was sent, because {folder} is not as it was signed:{listed}")
