"""What `listing.json` records about one release at one destination."""

from datetime import datetime
from typing import Literal

from pydantic import JsonValue

from xtrain_dagster.base.record import Record


class Delivery(Record):
    status: Literal["published", "failed", "unconfirmed"]
    """`unconfirmed` is written before each request, and stays if no clear answer comes."""
    request: str
    """A hash of what was asked, and of whom. When either changes, it is sent anew."""
    address: str
    at: datetime
    where: str | None = None
    """Where the release can now be found: a URL, a CID or a name."""
    private: bool = False
    answer: JsonValue = None
    """The destination's own. Until it comes, what was there before."""
    error: str | None = None
    http_status: int | None = None
    not_before: datetime | None = None
    """From the destination's `Retry-After`."""
