"""AgenticPlace: a listing with the release's price."""

from decimal import Decimal
from typing import Any

from xtrain_dagster.base.errors import UsageError
from xtrain_dagster.stages.publish.destinations.service import Directory
from xtrain_dagster.stages.publish.publisher import Arrived, Outgoing


class AgenticPlaceListing(Directory):
    name = section = "agenticplace"
    server_variable = "MINDXTRAIN_AGENTICPLACE_URL"
    after = ("hf",)

    @property
    def price(self) -> float:
        """For a million tokens. In floats, 0.0041 times 1000 is 4.1000000000000005."""
        return float(Decimal(str(self.recipe.publish.billing.x402.price_per_1k_tokens)) * 1000)

    def describe(self) -> str:
        return f"a listing at {self.price:g} USDC for a million tokens"

    def check(self) -> None:
        if not self.recipe.publish.hf:
            raise UsageError("publish.agenticplace lists a Hub repository. Add publish.hf.")
        if (asset := self.recipe.publish.billing.x402.asset).upper() != "USDC":
            raise UsageError(f"publish.billing.x402.asset: listings are in USDC, not in {asset}.")
        super().check()

    def request(self, outgoing: Outgoing) -> dict[str, Any]:
        return {
            "run_id": self.run_id(outgoing),
            "hf_url": outgoing.where("hf"),
            "title": self.recipe.meta.run_name,
            "price_usdc_per_million_tokens": self.price,
        }

    def arrived(self, answer: dict[str, Any]) -> Arrived:
        url = answer.get("listing_url")
        return Arrived(answer, url if isinstance(url, str) else None)
