"""The official x402 client, with a key that has never held anything."""

import base64
import json

PAY_TO = "0x5aAeb6053F3E94C9b9A09f33669435E7Ef1BeAed"  # an example in EIP-55
KEY = bytes(range(1, 33))


def payer():
    from eth_account import Account

    return Account.from_key(KEY)


def client(scheme):
    from x402 import x402ClientSync
    from x402.mechanisms.evm.exact.client import ExactEvmScheme
    from x402.mechanisms.evm.upto.client import UptoEvmScheme

    kind = {"exact": ExactEvmScheme, "upto": UptoEvmScheme}[scheme]
    return x402ClientSync().register("eip155:*", kind(payer()))


def paying_session(scheme):
    from x402.http.clients.requests import x402_requests

    session = x402_requests(client(scheme))
    session.trust_env = False
    return session


def payment_for(required, scheme="exact"):
    """As JSON, for a 402's decoded `PAYMENT-REQUIRED`."""
    from x402.schemas import PaymentRequired

    payload = client(scheme).create_payment_payload(PaymentRequired.model_validate(required))
    return payload.model_dump(by_alias=True, exclude_none=True)


def decoded(header):
    return json.loads(base64.b64decode(header))


def signature(payment):
    return {"PAYMENT-SIGNATURE": base64.b64encode(json.dumps(payment).encode()).decode()}
