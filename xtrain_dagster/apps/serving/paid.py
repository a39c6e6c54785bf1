"""The public port when it charges: 402 until paid, then verify, generate, settle and answer."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass, field

from aiohttp import web
from x402.http import encode_payment_required_header, encode_payment_response_header
from x402.schemas import PaymentRequired, PaymentRequirements, ResourceInfo

from xtrain_dagster.apps.serving.billing.facilitator import Facilitator, FacilitatorError, connect
from xtrain_dagster.apps.serving.billing.meter import is_usage_alone, tokens_used
from xtrain_dagster.apps.serving.billing.payments import Payments
from xtrain_dagster.apps.serving.billing.pricing import PricedRequest, Pricer, UnpricedError
from xtrain_dagster.apps.serving.billing.proof import Proof, UnpaidError, read_proof
from xtrain_dagster.apps.serving.billing.terms import Terms
from xtrain_dagster.apps.serving.front import (
    EVENTS,
    Answerer,
    error_response,
    headers_of,
    renamed,
    renamed_line,
)
from xtrain_dagster.apps.serving.model_server import ModelServer
from xtrain_dagster.inference.process import Json
from xtrain_dagster.releases.released import Released


@asynccontextmanager
async def charging(
    terms: Terms, release: Released, say: Callable[[str], None]
) -> AsyncIterator[Answerer]:
    payments = Payments(terms.ledger)
    payments.open()
    async with connect(terms) as facilitator:
        routes = PaidRoutes(terms, facilitator, payments, say)
        await routes.pricer(release)
        say(f"Charging {terms}.")
        yield routes.sell


@dataclass
class PaidRoutes:
    terms: Terms
    facilitator: Facilitator
    payments: Payments
    say: Callable[[str], None]
    pricers: dict[int, Pricer] = field(default_factory=dict)
    """By release, for the last two."""

    async def pricer(self, release: Released) -> Pricer:
        number = release.listing.number
        if (pricer := self.pricers.get(number)) is None:
            pricer = self.pricers[number] = await asyncio.to_thread(Pricer, release)
            for old in list(self.pricers)[:-2]:
                del self.pricers[old]
        return pricer

    async def sell(
        self, request: web.Request, body: Json, server: ModelServer
    ) -> web.StreamResponse:
        pricer, limit = await self.pricer(server.release), self.terms.x402.default_max_tokens
        try:
            priced = await asyncio.to_thread(pricer.price, request.path, body, limit)
        except UnpricedError as error:
            return error_response(400, str(error))
        offers = self.facilitator.offers(self.terms.price(priced.most_tokens))
        try:
            proof = read_proof(request.headers.get("PAYMENT-SIGNATURE"), offers)
            if not self.payments.hold(proof.id, server.release.listing.recipe, self.terms.network):
                raise UnpaidError("This payment has been used.")
            try:
                return await self._serve(request.path, priced, proof, server)
            finally:
                self.payments.release(proof.id)
        except UnpaidError as error:
            return _payment_required(request, server, offers, str(error))
        except FacilitatorError as error:
            self.say(str(error))
            return error_response(502, error.for_buyer)

    async def _serve(
        self, route: str, priced: PricedRequest, proof: Proof, server: ModelServer
    ) -> web.Response:
        """The answer is held back until it is paid for, even a streamed one."""
        payer = await self.facilitator.verify(proof)
        async with server.post(route, priced.body) as reply:
            content, headers = await reply.read(), headers_of(reply, server)
        name, streamed = server.release.bundle.served_name, reply.content_type == EVENTS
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
        kept = (line for line in lines if priced.wants_usage or not is_usage_alone(line))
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
    request: web.Request, server: ModelServer, offers: list[PaymentRequirements], why: str
) -> web.Response:
    resource = ResourceInfo(
        url=str(request.url),
        description=f"A completion by {server.release.bundle.served_name}",
        mime_type="application/json",
    )
    response = error_response(402, why)
    required = PaymentRequired(error=why, resource=resource, accepts=offers)
    response.headers["PAYMENT-REQUIRED"] = encode_payment_required_header(required)
    return response
