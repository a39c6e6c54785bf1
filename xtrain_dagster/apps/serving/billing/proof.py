"""Reading a client's `PAYMENT-SIGNATURE`. The facilitator checks the signature and the funds."""

import base64
import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from x402.http import decode_payment_signature_header
from x402.schemas import PaymentPayload, PaymentRequirements

from xtrain_dagster.base.hashing import hash_value

TERMS = {"scheme", "network", "asset", "amount", "pay_to"}


class UnpaidError(Exception):
    """The message is for the client, with a 402."""


@dataclass(frozen=True)
class Proof:
    id: str
    """Of what the chain lets be spent once, however it is spelt."""
    payload: PaymentPayload
    offer: PaymentRequirements
    """This server's own, never the client's copy."""


def read_proof(header: str | None, offers: Sequence[PaymentRequirements]) -> Proof:
    if not header:
        raise UnpaidError("Payment is required.")
    try:
        payload = decode_payment_signature_header(header)
        if not isinstance(payload, PaymentPayload):
            raise UnpaidError("Only version 2 of x402 is taken.")
        accepted = payload.accepted.model_dump(include=TERMS)
        offer = next((each for each in offers if each.model_dump(include=TERMS) == accepted), None)
        if offer is None:
            raise UnpaidError("The payment is not on the terms of this request.")
        read = _on_algorand if offer.network.startswith("algorand:") else _on_ethereum
        return Proof(hash_value([offer.network, read(payload.payload, offer)]), payload, offer)
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        raise UnpaidError("The PAYMENT-SIGNATURE header is not an x402 payment.") from None


def _on_ethereum(payload: dict[str, Any], offer: PaymentRequirements) -> list[object]:
    if "authorization" in payload and "permit2Authorization" in payload:
        raise ValueError("the facilitator might read the other one")
    if offer.scheme == "upto":
        signed = payload["permit2Authorization"]
        units, to, nonce = signed["permitted"]["amount"], signed["witness"]["to"], signed["nonce"]
        nonce = int(nonce, 16 if nonce.lower().startswith("0x") else 10)
    else:
        signed = payload["authorization"]
        units, to, nonce = signed["value"], signed["to"], int(signed["nonce"], 16)
    if int(units) < int(offer.amount) or int(to, 16) != int(offer.pay_to, 16):
        raise UnpaidError("The payment is for less than the price, or to someone else.")
    return [offer.scheme, int(signed["from"], 16), nonce]


def _on_algorand(payload: dict[str, Any], _: PaymentRequirements) -> list[object]:
    transaction = base64.b64decode(payload["paymentGroup"][payload["paymentIndex"]])
    return [hashlib.sha256(transaction).hexdigest()]
