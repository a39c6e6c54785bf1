"""A facilitator that checks real signatures. It forgets what it has settled: xtrain must not."""

import base64
import json

from tests.stages.publish.stand_in import StandIn

CHAINS = {
    "eip155:8453": ("0x833589fCD6eDb6E08f4c7C32D4f71b54bdA02913", "USD Coin"),
    "eip155:84532": ("0x036CbD53842c5426634e7929541eC2318f3dCF7e", "USDC"),
}
ALGORAND = "algorand:wGHE2Pwdvd7S12BL5FaOP20EGYesN73k"
PERMIT2, ITSELF = "0x000000000022D473030F116dDEE9F6B43aC78BA3", "0x" + "fa" * 20


def _struct(fields):
    return [dict(zip(("type", "name"), each.split(), strict=True)) for each in fields.split(",")]


TRANSFER = {
    "TransferWithAuthorization": _struct(
        "address from,address to,uint256 value,uint256 validAfter,uint256 validBefore,bytes32 nonce"
    )
}
PERMIT = {
    "PermitWitnessTransferFrom": _struct(
        "TokenPermissions permitted,address spender,uint256 nonce,uint256 deadline,Witness witness"
    ),
    "TokenPermissions": _struct("address token,uint256 amount"),
    "Witness": _struct("address to,address facilitator,uint256 validAfter"),
}


class Facilitator(StandIn):
    def __init__(self):
        super().__init__()
        self.settled, self.is_broke, self.transaction = [], False, None
        self.script = []
        """The next answers to /settle: a status, a reason and a transaction."""

    def answer(self, request):
        if request.route == "GET /supported":
            kinds = [("exact", ALGORAND, {"feePayer": "FEES"})]
            for network in CHAINS:
                kinds += [
                    ("exact", network, None),
                    ("upto", network, {"facilitatorAddress": ITSELF}),
                ]
            names = ("scheme", "network", "extra")
            return 200, {
                "kinds": [dict(zip(names, kind, strict=True), x402Version=2) for kind in kinds]
            }
        body = json.loads(request.body)
        assert set(body) == {"x402Version", "paymentPayload", "paymentRequirements"}
        terms = body["paymentRequirements"]
        assert terms["amount"].isdecimal()
        payer = _payer(body["paymentPayload"]["payload"], terms)
        if request.route == "POST /verify":
            refusal = {"isValid": False, "invalidReason": "invalid_signature"}
            return (200, {"isValid": True, "payer": payer}) if payer else (400, refusal)
        assert (request.route, bool(payer)) == ("POST /settle", True)
        answer = {"success": not self.is_broke, "network": terms["network"], "transaction": ""}
        if self.script:
            status, reason, transaction = self.script.pop(0)
            changes = {"success": not reason, "errorReason": reason, "transaction": transaction}
            return status, answer | changes
        if self.is_broke:
            return 200, answer | {"errorReason": "insufficient_funds"}
        self.settled.append((payer, terms["payTo"], int(terms["amount"])))
        return 200, answer | {"transaction": self.transaction or f"0x{len(self.settled):064x}"}


def _payer(payload, terms):
    """Who signed for at least these terms, if anyone."""
    if terms["network"] == ALGORAND:  # No transaction is decoded here: xtrain only passes it on.
        assert (terms["asset"], terms["extra"]) == ("31566704", {"feePayer": "FEES"})
        payment = base64.b64decode(payload["paymentGroup"][payload["paymentIndex"]]).decode()
        return "ALGO" if payment.startswith(f"{terms['amount']} to {terms['payTo']}") else None
    from eth_account import Account
    from eth_account.messages import encode_typed_data

    asset, name = CHAINS[terms["network"]]
    assert terms["asset"] == asset
    domain = {"chainId": int(terms["network"].partition(":")[2])}
    if terms["scheme"] == "upto":
        signed, types = payload["permit2Authorization"], PERMIT
        domain |= {"name": "Permit2", "verifyingContract": PERMIT2}
        fits = int(signed["permitted"]["amount"]) >= int(terms["amount"])
    else:
        signed, types = payload["authorization"], TRANSFER
        domain |= {"name": name, "version": "2", "verifyingContract": asset}
        fits = signed["value"] == terms["amount"]
    message = encode_typed_data(domain, types, signed)
    signer = Account.recover_message(message, signature=payload["signature"])
    return signer if fits and signer.lower() == signed["from"].lower() else None
