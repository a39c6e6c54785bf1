"""The newest distinct prompts among the captures, at a cost that their number does not raise."""

from collections.abc import Iterator
from dataclasses import dataclass
from datetime import datetime

from xtrain_dagster.traffic.captures import PAGE_ROWS, Capture, Captures

MOST_READ, MOST_CHARACTERS = 100_000, 100_000_000
"""Of the newest captures. A health check may have filled all the others."""
PAGE = """
SELECT record, CASE WHEN json_valid(record) THEN json_extract(record, '$.messages', '$.tools') END
FROM captures NOT INDEXED
WHERE number <= :top AND number > :top - :rows AND at >= :since
    AND (:release IS NULL OR release = :release)
ORDER BY number DESC
"""


@dataclass
class Recent:
    """The newest capture of each prompt, newest first."""

    captures: Captures
    since: datetime
    release: int | None = None
    damaged: int = 0
    """The records so far that could not be read."""

    def __iter__(self) -> Iterator[Capture]:
        exact, alike = set[int](), set[int]()
        for record, asked in self._rows():
            if asked is not None and hash(asked) in exact:  # A repeat is not even parsed.
                continue
            try:
                capture = Capture.model_validate_json(record)
            except ValueError:
                self.damaged += 1
                continue
            exact.add(hash(asked))
            texts = (" ".join(str(turn.get("content")).split()) for turn in capture.messages)
            if (prompt := hash((*map(str.casefold, texts), str(capture.tools)))) not in alike:
                alike.add(prompt)
                yield capture

    def _rows(self) -> Iterator[tuple[bytes, bytes | None]]:
        with self.captures.database.transaction() as connection:
            ends = "SELECT (SELECT min(number) FROM captures), (SELECT max(number) FROM captures)"
            first, last = connection.execute(ends).fetchone()
        if last is None:
            return
        read = 0
        for top in range(last, max(first - 1, last - MOST_READ), -PAGE_ROWS):
            values = {"since": self.since.timestamp(), "release": self.release}
            with self.captures.database.transaction() as connection:
                connection.text_factory = bytes  # An error in decoding would quote the text.
                page = connection.execute(
                    PAGE, {**values, "top": top, "rows": PAGE_ROWS}
                ).fetchall()
            yield from page
            if (read := read + sum(len(record or "") for record, _ in page)) > MOST_CHARACTERS:
                return


def count_captures(
    captures: Captures, since: datetime | None = None, before: datetime | None = None
) -> int:
    span = (since.timestamp() if since else 0, before.timestamp() if before else float("inf"))
    with captures.database.transaction() as connection:
        query = "SELECT count(*) FROM captures WHERE at >= ? AND at < ?"
        return int(connection.execute(query, span).fetchone()[0])
