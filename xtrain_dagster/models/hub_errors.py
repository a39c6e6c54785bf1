"""Asking the Hub, and what to tell a user whose model or data set it did not give."""

from collections.abc import Callable
from dataclasses import replace
from typing import TypeVar

from xtrain_dagster.base.errors import UsageError
from xtrain_dagster.base.retrying import LOOKUP, Backoff, is_busy, is_transient, wait_asked

T = TypeVar("T")


def ask_hub(request: Callable[[], T], service: str, backoff: Backoff = LOOKUP) -> T:
    """Only a busy Hub is asked again: with no network, what was last seen serves at once."""
    return replace(backoff, when=is_busy).call(request, service)


class NotGivenError(UsageError):
    """With no answer, a mistyped folder and a Hub that is out of reach look the same."""


def not_given(error: Exception, message: str) -> NotGivenError:
    failure = NotGivenError(message)
    failure.transient, failure.retry_after = is_transient(error), wait_asked(error)
    return failure


def refusal(
    error: Exception, field: str, what: str, name: str, revision: str | None
) -> UsageError | None:
    """None if the Hub did not refuse, and was out of reach."""
    from huggingface_hub import errors

    unknown = f"{name} is neither a folder nor a {what} on the Hugging Face Hub. Check the spelling"
    # In this order, because a gated repository's error is also one of a missing repository.
    messages = {
        errors.HFValidationError: f"{unknown}.",
        errors.GatedRepoError: f"{name} is gated. Accept its terms and set HF_TOKEN.",
        errors.RevisionNotFoundError: f"{name} has no revision {revision}.",
        errors.RepositoryNotFoundError: f"{unknown}; a private one needs HF_TOKEN.",
        errors.EntryNotFoundError: f"{unknown}; a private one needs HF_TOKEN.",
    }
    message = next((text for kind, text in messages.items() if isinstance(error, kind)), None)
    return UsageError(f"{field}: {message}") if message else None
