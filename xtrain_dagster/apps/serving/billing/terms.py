"""What `xtrain serve` charges, and to whom."""

import math
import os
from dataclasses import dataclass, field
from fractions import Fraction
from pathlib import Path

from xtrain_dagster.base.charsets import decode
from xtrain_dagster.base.errors import UsageError
from xtrain_dagster.base.home import Home
from xtrain_dagster.base.requirements import require_extra
from xtrain_dagster.recipe.load import load_recipe
from xtrain_dagster.recipe.recipe_path import recipe_path
from xtrain_dagster.recipe.release import X402
from xtrain_dagster.releases.receipt import read_receipt

NETWORKS = {
    "base": "eip155:8453",
    "base-sepolia": "eip155:84532",
    "algorand": "algorand:wGHE2Pwdvd7S12BL5FaOP20EGYesN73k",  # CAIP-2 cuts the hash at 32.
}
UNITS_IN_A_USDC = 10**6


@dataclass(frozen=True)
class Terms:
    x402: X402
    ledger: Path
    facilitator_key: str | None = field(default=None, repr=False)

    @property
    def network(self) -> str:
        return NETWORKS[self.x402.network]

    def price(self, tokens: int) -> int:
        """In USDC's smallest units, rounded up so that no request is free."""
        per_token = Fraction(str(self.x402.price_per_1k_tokens)) * UNITS_IN_A_USDC / 1000
        return max(1, math.ceil(per_token * tokens))

    def __str__(self) -> str:
        x402 = self.x402
        price = f"{x402.price_per_1k_tokens:.12f}".rstrip("0").rstrip(".")
        return f"{price} USDC for 1,000 tokens, to {x402.pay_to} on {x402.network}"


def terms_for(recipe: str, release: Path, home: Home) -> Terms | None:
    """From the recipe as it is now, since a price is no part of a release. None if it is free."""
    x402 = _settings(recipe, release, home)
    if not x402 or not x402.pay_to:
        return None
    require_extra("x402", "billing", "publish.billing.x402.pay_to")
    key = os.environ.get(x402.facilitator_key_env or "", "").strip()
    if x402.facilitator_key_env and not (key and key.isascii() and key.isprintable()):
        raise UsageError(
            f"publish.billing.x402.facilitator_key_env: {x402.facilitator_key_env} holds no key."
        )
    return Terms(x402, home.root / "payments.sqlite", key or None)


def _settings(recipe: str, release: Path, home: Home) -> X402 | None:
    """A free release is served without its recipe. One that may be for sale is not."""
    path = recipe_path(recipe, home)
    try:
        if path:
            return load_recipe(path).recipe.publish.billing.x402
        cause = f"The recipe {recipe} is gone."
    except UsageError as error:
        cause = str(error)
    was_for_sale = read_receipt(release).recipe["publish"]["billing"]["x402"].get("pay_to")
    if was_for_sale or (path and _mentions_payment(path)):
        raise UsageError(f"{cause}\nIt says what to charge, so nothing is served without it.")
    return None


def _mentions_payment(path: Path) -> bool:
    try:
        return "pay_to" in decode(path.read_bytes())
    except (OSError, ValueError):
        return True
