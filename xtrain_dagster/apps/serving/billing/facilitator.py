"""The facilitator, which verifies and settles payments, and what it lets this server offer."""

import re
import sys
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import aclosing, asynccontextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import httpx
from x402.http import CreateHeadersAuthProvider, FacilitatorConfig, HTTPFacilitatorClient
from x402.schemas import (
    PaymentRequirements,
    SettleResponse,
    SupportedKind,
    SupportedResponse,
    VerifyResponse,
)
from x402.server_base import is_retryable_settlement_pending

from xtrain_dagster.apps.serving.billing.payments import Payments
from xtrain_dagster.apps.serving.billing.proof import Proof, UnpaidError
from xtrain_dagster.apps.serving.billing.terms import Terms
from xtrain_dagster.base.errors import StageError, UsageError
from xtrain_dagster.base.redaction import text_without_secrets
from xtrain_dagster.base.retrying import LOOKUP, is_busy, is_safe_to_repeat

ALGORAND_USDC = "31566704"
VALID_SECONDS = 600
"""A payment is settled after the generation, and must still hold then."""
REFUSALS = (400, 402)
"""Some facilitators give a refusal one of these statuses."""
Settle = Callable[[], Awaitable[SettleResponse]]


class FacilitatorError(StageError):
    """It gave no verdict."""

    for_buyer = "The payment's facilitator did not answer."


class _Client(HTTPFacilitatorClient):
    """The SDK's own errors keep neither an answer's status nor its headers."""

    def __init__(self, url: str, key: str | None) -> None:
        self.headers = {"Authorization": f"Bearer {key}"} if key else {}
        headers = dict.fromkeys(("verify", "settle", "supported"), self.headers)
        self.http = httpx.AsyncClient(
            timeout=FacilitatorConfig.timeout,
            follow_redirects=True,
            event_hooks={"response": [_raise_for_error]},
        )
        auth = CreateHeadersAuthProvider(lambda: headers)
        super().__init__(FacilitatorConfig(url=url, http_client=self.http, auth_provider=auth))

    async def supported(self) -> SupportedResponse:
        response = await self.http.get(f"{self.url}/supported", headers=self.headers)
        return SupportedResponse.model_validate_json(response.content)

    async def aclose(self) -> None:
        await self.http.aclose()


@dataclass(frozen=True)
class Facilitator:
    terms: Terms
    client: HTTPFacilitatorClient
    schemes: tuple[PaymentRequirements, ...]
    """Without an amount. `upto` comes first, since it charges only what was used."""

    def offers(self, units: int) -> list[PaymentRequirements]:
        return [each.model_copy(update={"amount": str(units)}) for each in self.schemes]

    async def verify(self, proof: Proof) -> str | None:
        """Gives the payer."""
        try:
            verdict: VerifyResponse = await LOOKUP.call_async(
                lambda: self.client.verify(proof.payload, proof.offer), self.client.url
            )
        except Exception as error:
            raise _refusal(error) or _no_verdict(error, self.terms) from None
        if not verdict.is_valid:
            raise UnpaidError(f"The payment is not valid: {verdict.invalid_reason}")
        return verdict.payer

    async def settle(self, proof: Proof, units: int) -> SettleResponse:
        due = proof.offer.model_copy(update={"amount": str(units)})
        request = partial(self.client.settle, proof.payload, due)
        settlement = await self._settle_once(request)
        if is_retryable_settlement_pending(settlement):
            if not Payments(self.terms.ledger).broadcast(proof.id, settlement.transaction):
                raise UnpaidError("This payment has been used.")
            settlement = await self._await_transaction(request, settlement.transaction)
        if not settlement.success:
            raise UnpaidError(f"The payment was not settled: {settlement.error_reason}")
        return settlement

    async def _await_transaction(self, request: Settle, transaction: str) -> SettleResponse:
        """As the SDK does: given the same request again, it waits for what it has broadcast."""
        with suppress(UnpaidError, FacilitatorError):
            settlement = await self._settle_once(request)
            # A replica that knows nothing of the transaction refuses the payment as spent.
            is_about_it = settlement.success or settlement.transaction == transaction
            if is_about_it and not is_retryable_settlement_pending(settlement):
                return settlement
        error = FacilitatorError(f"The transaction {transaction} was sent, and is not confirmed.")
        error.for_buyer = (
            f"{error} It may still be charged, so look on the chain before paying again."
        )
        raise error

    async def _settle_once(self, request: Settle) -> SettleResponse:
        """One that may have been carried out is not repeated: it would be refused as spent."""
        try:
            return await replace(LOOKUP, when=is_safe_to_repeat).call_async(
                request, self.client.url
            )
        except Exception as error:
            if isinstance(error, httpx.HTTPStatusError):
                with suppress(ValueError):
                    settlement = SettleResponse.model_validate_json(error.response.content)
                    is_verdict = error.response.status_code in REFUSALS and not settlement.success
                    if is_verdict or is_retryable_settlement_pending(settlement):
                        return settlement
            raise _refusal(error) or _no_verdict(error, self.terms) from None


@asynccontextmanager
async def connect(terms: Terms) -> AsyncIterator[Facilitator]:
    url = terms.x402.facilitator_url
    assert url, "without one the SDK would turn to a public facilitator"
    async with aclosing(_Client(url, terms.facilitator_key)) as client:
        try:
            supported = await replace(LOOKUP, when=is_busy).call_async(client.supported, url)
        except Exception as error:
            raise _no_verdict(error, terms) from None
        kinds = {
            kind.scheme: kind
            for kind in supported.kinds
            if (kind.x402_version, kind.network) == (2, terms.network)
        }
        offers = (_offer(kinds[name], terms) for name in ("upto", "exact") if name in kinds)
        if not (schemes := tuple(filter(None, offers))):
            raise UsageError(
                "publish.billing.x402.facilitator_url: that facilitator settles nothing on "
                f"{terms.x402.network} ({terms.network}) by version 2 of x402. Choose another, or "
                "another network."
            )
        yield Facilitator(terms, client, schemes)


async def _raise_for_error(response: httpx.Response) -> None:
    if response.is_error:
        await response.aread()
        message = f"HTTP {response.status_code}: {response.text}"
        raise httpx.HTTPStatusError(message, request=response.request, response=response)


def _refusal(error: Exception) -> UnpaidError | None:
    if not isinstance(error, httpx.HTTPStatusError) or error.response.status_code not in REFUSALS:
        return None
    found = re.search(r'"(?:invalid|error)Reason":\s*"(\w+)"', error.response.text)
    return UnpaidError(f"The payment was refused: {found[1]}") if found else None


def _offer(kind: SupportedKind, terms: Terms) -> PaymentRequirements | None:
    extra = kind.extra or {}
    offer = PaymentRequirements(
        scheme=kind.scheme,
        network=kind.network,
        asset="",
        amount="0",
        pay_to=terms.x402.pay_to,
        max_timeout_seconds=VALID_SECONDS,
    )
    if terms.x402.network == "algorand":  # The SDK has no Algorand.
        fees = {name: value for name, value in extra.items() if name == "feePayer"}
        changes = {"asset": ALGORAND_USDC, "extra": fees}
        return offer.model_copy(update=changes) if kind.scheme == "exact" else None
    if kind.scheme == "upto" and not extra.get("facilitatorAddress"):
        return None
    return evm_scheme(kind.scheme).enhance_payment_requirements(offer, kind, [])


def evm_scheme(name: str) -> Any:
    limit = sys.getrecursionlimit()
    from x402.mechanisms.evm.exact.server import ExactEvmScheme
    from x402.mechanisms.evm.upto.server import UptoEvmScheme

    # Their imports raise it so far that a client's deeply nested JSON would crash the process.
    sys.setrecursionlimit(limit)
    return UptoEvmScheme() if name == "upto" else ExactEvmScheme()


def _no_verdict(error: Exception, terms: Terms) -> FacilitatorError:
    cause = text_without_secrets(str(error) or type(error).__name__, [terms.facilitator_key or ""])
    return FacilitatorError(f"The facilitator of publish.billing.x402 failed: {cause[:300]}")
