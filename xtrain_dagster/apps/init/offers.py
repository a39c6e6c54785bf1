"""What a teacher or a judge could do for a recipe that has none, with the command for it."""

from dataclasses import dataclass, replace
from typing import Any

from xtrain_dagster.apps.init.asked_models import how_to_name
from xtrain_dagster.apps.init.held_out import TestShare
from xtrain_dagster.apps.init.options import InitOptions
from xtrain_dagster.apps.init.survey import Survey
from xtrain_dagster.stages.data.readers.suffixes import is_document


@dataclass(frozen=True)
class Offer:
    reason: str
    command: str


def offers_for(
    found: Survey, test: TestShare, data: str, options: InitOptions, largest: str | None
) -> list[Offer]:
    """`largest` is the best model that this machine can run."""

    def offer(role: str, reason: str, changed: InitOptions) -> Offer:
        if largest is None:
            to_fill_in: dict[str, Any] = {role: "MODEL", f"{role}_url": "URL"}
            changed = replace(changed, **to_fill_in)
        return Offer(
            f"{reason} To name the {role}, use {how_to_name(role)}.", changed.command(data)
        )

    offers = []
    if found.waiting and not found.generate:
        reason = f"A teacher can write the answers that {found.total_waiting:,} rows lack."
        offers.append(offer("teacher", reason, replace(options, generate="answers")))
    if found.kind == "text" and not found.columns and any(map(is_document, found.files)):
        reason = (
            "cpt teaches a model to continue these documents. For one that answers questions "
            "about them, a teacher can write questions and answers on each passage."
        )
        changed = replace(options, generate="questions", method=None, input=None)
        offers.append(offer("teacher", reason, changed))
    elif found.has_unread_documents:
        reason = "A teacher can write questions and answers on the documents that were not read."
        changed = replace(
            options, generate="questions", method=None, input=None, output=None, labels=None
        )
        offers.append(offer("teacher", reason, changed))
    # Training never states the facts of a held-out question, so a judge would fail every model.
    is_unanswerable = found.generate == "questions" and test.by_teacher
    if test.metric == "loss" and found.kind != "text" and not is_unanswerable:
        reason = (
            "No string match can mark free text, and a loss does not say whether an answer is "
            "right. A judge can, once it has passed a test of its own."
        )
        offers.append(offer("judge", reason, replace(options, judge=largest)))
    return offers
