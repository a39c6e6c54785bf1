"""Refuses, before any data is read, an exporter that cannot work. Imports none of them."""

import netrc
import os
from urllib.parse import urlsplit

from xtrain_dagster.base.errors import UsageError
from xtrain_dagster.base.requirements import require_extra
from xtrain_dagster.recipe.telemetry import Otlp, Telemetry, Wandb


def check_exporters(section: Telemetry) -> None:
    for exporter in section.exporters:
        if isinstance(exporter, Otlp):
            otlp_address(exporter, "traces")
            otlp_address(exporter, "metrics")
            continue
        require_extra(exporter.kind, exporter.kind, f"{exporter.kind} in telemetry.exporters")
        if isinstance(exporter, Wandb) and exporter.mode == "online" and not _has_wandb_login():
            raise UsageError(
                "wandb in telemetry.exporters has mode online, and there is no key for it. "
                "Set WANDB_API_KEY, run `wandb login`, or use mode offline."
            )


def otlp_address(exporter: Otlp, signal: str) -> str:
    """There is no default: nothing is sent to an address that nobody named."""
    if not exporter.endpoint and (
        own := os.getenv(f"OTEL_EXPORTER_OTLP_{signal.upper()}_ENDPOINT")
    ):
        return own
    base = exporter.endpoint or os.getenv("OTEL_EXPORTER_OTLP_ENDPOINT")
    if not base:
        raise UsageError(
            f"otlp in telemetry.exporters has no address for its {signal}. "
            "Give it an endpoint, or set OTEL_EXPORTER_OTLP_ENDPOINT."
        )
    return f"{base.rstrip('/').removesuffix('/v1/traces').removesuffix('/v1/metrics')}/v1/{signal}"


def _has_wandb_login() -> bool:
    if os.getenv("WANDB_API_KEY") or os.getenv("WANDB_IDENTITY_TOKEN_FILE"):
        return True
    host = urlsplit(os.getenv("WANDB_BASE_URL", "")).netloc or "api.wandb.ai"
    try:
        return netrc.netrc(os.getenv("NETRC")).authenticators(host) is not None
    except (OSError, netrc.NetrcParseError):
        return False
