"""The public port when it charges: 402 until paid, then verify, generate, settle and answer."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from aiohttp import web
from x402.http import encode_payment_required_header, encode_payment_response_header
from x402.schemas import PaymentRequired, PaymentRequirements, ResourceInfo

from xtrain_dagster.apps.serving.billing.facilitator import Facilitator, FacilitatorError
from xtrain_dagster.apps.serving.billing.meter import is_usage_alone, tokens_used
from xtrain_dagster.apps.serving.billing.payments import Payments
from xtrain_dagster.apps.serving.billing.pricing import PricedRequest, Pricer, UnpricedError
from xtrain_dagster.apps.serving.billing.proof import Proof, UnpaidError, read_proof
from xtrain_dagster.apps.serving.billing.terms import Terms
from xtrain_dagster.apps.serving.front import (
    EVENTS,
    Ask,
    error_response,
    headers_of,
    renamed,
    renamed_line,
)
from xtrain_dagster.apps.serving.model_server import ModelServer
from xtrain_dagster.releases.released import Released


@dataclass
class PaidRoutes:
    terms: Terms
    facilitator: Facilitator
    payments: Payments
    say: Callable[[str], None]
    pricers: dict[int, Pricer] = field(default_factory=dict)
    """By release."""

    @classmethod
    async def open(cls, terms: Terms, say: Callable[[str], None]) -> "PaidRoutes":
        payments = Payments(terms.ledger)
        payments.open()
        return cls(terms, await Facilitator.meet(terms), payments, say)

    async def close(self) -> None:
        await self.facilitator.client.aclose()

    async def pricer(self, release: Released) -> Pricer:
        number = release.listing.number
        if (pricer := self.pricers.get(number)) is None:
            pricer = await asyncio.to_thread(Pricer, release)
            self.pricers = {**dict([*self.pricers.items()][-1:]), number: pricer}
        return pricer

    async def sell(
        self, request: web.Request, body: dict[str, Any], engine: ModelServer, ask: Ask
    ) -> web.StreamResponse:
        pricer, limit = await self.pricer(engine.release), self.terms.x402.default_max_tokens
        try:
            order = await asyncio.to_thread(pricer.order, request.path, body, limit)
        except UnpricedError as error:
            return error_response(400, str(error))
        offers = self.facilitator.offers(self.terms.price(order.most_tokens))
        try:
            proof = read_proof(request.headers.get("PAYMENT-SIGNATURE"), offers)
            if not self.payments.hold(proof.id, engine.release.listing.recipe, self.terms.network):
                raise UnpaidError("This payment has been used.")
            try:
                return await self._serve(order, proof, engine, ask)
            finally:
                self.payments.release(proof.id)
        except UnpaidError as error:
            return _payment_required(request, engine, offers, str(error))
        except FacilitatorError as error:
            self.say(str(error))
            return error_response(502, error.for_buyer)

    async def _serve(
        self, order: PricedRequest, proof: Proof, engine: ModelServer, ask: Ask
    ) -> web.Response:
        """The answer is held back until it is paid for, even a streamed one."""
        payer = await self.facilitator.verify(proof)
        async with ask(order.body) as reply:
            content, headers = await reply.read(), headers_of(reply, engine)
        name, streamed = engine.release.bundle.served_name, reply.content_type == EVENTS
        if not reply.ok:
            return web.Response(status=reply.status, headers=headers, body=renamed(content, name))
        if (tokens := tokens_used(content, streamed=streamed)) is None:
            return error_response(502, "The generation failed, and nothing was charged.")
        agreed = int(proof.offer.amount)
        units = min(self.terms.price(tokens), agreed) if proof.offer.scheme == "upto" else agreed
        self.payments.settling(proof.id, payer, tokens, units)
        # A client that hangs up now must not keep the settlement out of the ledger.
        headers["PAYMENT-RESPONSE"] = await asyncio.shield(self._settle(proof, units))
        if not streamed:
            return web.Response(headers=headers, body=renamed(content, name))
        lines = content.splitlines(keepends=True)
        kept = (line for line in lines if order.wants_usage or not is_usage_alone(line))
        return web.Response(headers=headers, body=b"".join(renamed_line(e, name) for e in kept))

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
    request: web.Request, engine: ModelServer, offers: list[PaymentRequirements], why: str
) -> web.Response:
    resource = ResourceInfo(
        url=str(request.url),
        description=f"A completion by {engine.release.bundle.served_name}",
        mime_type="application/json",
    )
    response = error_response(402, why)
    required = PaymentRequired(error=why, resource=resource, accepts=offers)
    response.headers["PAYMENT-REQUIRED"] = encode_payment_required_header(required)
    return response
