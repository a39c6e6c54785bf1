"""AgenticPlace: a listing with the release's price."""

from decimal import Decimal
from typing import Any

from xtrain_dagster.base.errors import UsageError
from xtrain_dagster.stages.publish.destinations.directory import Directory
from xtrain_dagster.stages.publish.publisher import Arrived, Parcel
from xtrain_dagster.stages.publish.wire import require_url, route_of


class AgenticPlaceListing(Directory):
    name = "agenticplace"
    after = ("hf",)

    @property
    def address(self) -> str:
        return route_of(self.recipe.publish.agenticplace, "MINDXTRAIN_AGENTICPLACE_URL")

    @property
    def key_variable(self) -> str | None:
        return self.recipe.publish.agenticplace.api_key_env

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
        require_url(self.address, "publish.agenticplace.api_url")
        self.bearer(self.key_variable)

    def request(self, parcel: Parcel) -> dict[str, Any]:
        return {
            "run_id": self.run_id(parcel),
            "hf_url": parcel.where("hf"),
            "title": self.recipe.meta.run_name,
            "price_usdc_per_million_tokens": self.price,
        }

    def arrived(self, answer: dict[str, Any]) -> Arrived:
        url = answer.get("listing_url")
        return Arrived(answer, url if isinstance(url, str) else None)
