"""The variables that hold the ports' secrets. Only the process that listens has a use for them."""

import os
from collections.abc import Mapping

from xtrain_dagster.base.errors import UsageError

API_TOKEN = "XTRAIN_API_TOKEN"
"""The operator's, for the UI and the job API."""
API_KEY = "XTRAIN_API_KEY"
"""For those who call the model."""
SECRETS = (API_TOKEN, API_KEY)


def read_secret(variable: str) -> str | None:
    values = {name: os.environ.get(name, "").strip() for name in SECRETS}
    if values[API_KEY] and values[API_KEY] == values[API_TOKEN]:
        raise UsageError(
            f"{API_KEY} and {API_TOKEN} are the same, so whoever may call the model could launch "
            "runs too. Change one of them."
        )
    return values[variable] or None


def without_port_secrets(environment: Mapping[str, str]) -> dict[str, str]:
    return {name: value for name, value in environment.items() if name not in SECRETS}
