"""What to tell a user whose model or data set the Hub did not give."""

from xtrain_dagster.errors import UsageError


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
