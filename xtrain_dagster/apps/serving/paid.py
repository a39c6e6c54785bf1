"""The public port when it charges: 402 until paid, then verify, generate, settle and answer."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field
from http import HTTPStatus

from aiohttp import web
from x402.http import encode_payment_required_header, encode_payment_response_header
from x402.schemas import PaymentRequired, PaymentRequirements, ResourceInfo

from xtrain_dagster.apps.serving.billing.facilitator import Facilitator, FacilitatorError, connect
from xtrain_dagster.apps.serving.billing.meter import tokens_used
from xtrain_dagster.apps.serving.billing.payments import LedgerError, Payments
from xtrain_dagster.apps.serving.billing.pricing import priced
from xtrain_dagster.apps.serving.billing.proof import Proof, UnpaidError, read_proof
from xtrain_dagster.apps.serving.billing.terms import Terms
from xtrain_dagster.apps.serving.errors import RequestError, error_response
from xtrain_dagster.apps.serving.front import Answerer, Note, headers_of, noted
from xtrain_dagster.apps.serving.replies import reply_bytes
from xtrain_dagster.apps.serving.request import ModelRequest
from xtrain_dagster.apps.serving.seldom import Seldom
from xtrain_dagster.apps.serving.served_model import ServedModel
from xtrain_dagster.base.errors import is_disk_full
from xtrain_dagster.inference.process import Json


@asynccontextmanager
async def charging(terms: Terms, say: Callable[[str], None]) -> AsyncIterator[Answerer]:
    payments = Payments(terms.ledger)
    payments.open()
    async with connect(terms) as facilitator:
        say(f"Charging {terms}.")
        yield PaidRoutes(terms, facilitator, payments, say).sell


@dataclass
class PaidRoutes:
    terms: Terms
    facilitator: Facilitator
    payments: Payments
    say: Callable[[str], None]
    warning: Seldom = field(default_factory=Seldom)

    async def sell(
        self, request: web.Request, asked: ModelRequest, served: ServedModel, note: Note
    ) -> web.StreamResponse:
        limit = self.terms.x402.default_max_tokens
        asked, most_tokens = await asyncio.to_thread(priced, asked, served, limit)
        offers = self.facilitator.offers(self.terms.price(most_tokens))
        try:
            proof = read_proof(request.headers.get("PAYMENT-SIGNATURE"), offers)
            if not self.payments.hold(proof.id, served.release.listing.recipe, self.terms.network):
                raise UnpaidError("This payment has been used.")
            try:
                return await self._serve(asked, proof, served, note)
            finally:
                with suppress(LedgerError):  # It stays held, and its buyer signs another.
                    self.payments.release(proof.id)
        except UnpaidError as error:
            return _payment_required(request, served, offers, str(error))
        except FacilitatorError as error:
            self.say(str(error))
            return error_response(502, error.for_buyer)
        except LedgerError as error:
            raise self._not_recorded(error) from None

    def _not_recorded(self, error: LedgerError) -> RequestError:
        outcome = "Nothing was charged. Try again later, with a new payment."
        if error.transaction is not None:
            outcome = f"It may have been charged, in the transaction {error.transaction!r}."
        if error.transaction is not None or self.warning.is_due():
            self.say(f"A payment could not be put in {self.payments.path}: {error}. {outcome}")
        is_full = is_disk_full(error)
        status = HTTPStatus.INSUFFICIENT_STORAGE if is_full else HTTPStatus.SERVICE_UNAVAILABLE
        reason = f"The payment could not be recorded, so there is no answer: {error}. {outcome}"
        return RequestError(reason, status=status, code="not_recorded")

    async def _serve(
        self, asked: ModelRequest, proof: Proof, served: ServedModel, note: Note
    ) -> web.Response:
        """The answer is held back until it is paid for, even a streamed one."""
        payer, parts = await self.facilitator.verify(proof), list[Json]()
        kept = noted(served.answer(asked), parts.append)
        name, headers = served.release.bundle.served_name, headers_of(asked, served)
        content = b"".join([piece async for piece in reply_bytes(asked, name, kept)])
        if (tokens := tokens_used(parts)) is None:
            return error_response(502, "The generation failed, and nothing was charged.")
        agreed = int(proof.offer.amount)
        units = min(self.terms.price(tokens), agreed) if proof.offer.scheme == "upto" else agreed
        self.payments.settling(proof.id, payer, tokens, units)
        # A client that hangs up now must not keep the settlement out of the ledger.
        headers["PAYMENT-RESPONSE"] = await asyncio.shield(self._settle(proof, units))
        for part in parts:
            note(part)
        return web.Response(headers=headers, body=content)

    async def _settle(self, proof: Proof, units: int) -> str:
        try:
            settlement = await self.facilitator.settle(proof, units)
            if not self.payments.settled(proof.id, settlement.transaction):
                raise UnpaidError("This payment has been used.")
        except UnpaidError:
            self.payments.refused(proof.id)
            raise
        return encode_payment_response_header(settlement)


def _payment_required(
    request: web.Request, served: ServedModel, offers: list[PaymentRequirements], why: str
) -> web.Response:
    resource = ResourceInfo(
        url=str(request.url),
        description=f"A completion by {served.release.bundle.served_name}",
        mime_type="application/json",
    )
    response = error_response(402, why)
    required = PaymentRequired(error=why, resource=resource, accepts=offers)
    response.headers["PAYMENT-REQUIRED"] = encode_payment_required_header(required)
    return response
