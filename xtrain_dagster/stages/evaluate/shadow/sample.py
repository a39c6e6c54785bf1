"""Which captured prompts are asked."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import islice

from xtrain_dagster.stages.data.excluded_hashes import Exclusions
from xtrain_dagster.stages.data.excluded_questions import excluded_questions
from xtrain_dagster.stages.data.quotes import Quotes
from xtrain_dagster.stages.data.row import Message
from xtrain_dagster.stages.data.wording import fingerprint, joined_text, said
from xtrain_dagster.traffic.captures import Capture

MOST_WITH_LABELS, MOST_FREE = 500, 100
MOST_CHARACTERS = 1_000_000
"""Of all the prompts together, so that long ones do not hold a release up."""


@dataclass
class Sample:
    captures: list[Capture] = field(default_factory=list)
    excluded: int = 0
    incomplete: int = 0
    is_cut_short: bool = False

    def fill(self, recent: Iterable[Capture], most: int, exclusions: Exclusions) -> None:
        """What it has taken stays, should reading fail."""
        waiting, seen, characters = iter(recent), set[tuple[str, ...]](), 0
        while batch := [*islice(waiting, most - len(self.captures))]:
            whole = [each for each in batch if each.is_chat and each.messages]
            allowed = _not_excluded(whole, exclusions) if whole and exclusions.known else whole
            self.incomplete += len(batch) - len(whole)
            self.excluded += len(whole) - len(allowed)
            for capture in allowed:
                # Two releases may have put different system prompts before the same question.
                if (asked := (*map(said, clients_turns(capture)), str(capture.tools))) not in seen:
                    seen.add(asked)
                    self.captures.append(capture)
                    characters += sum(map(len, asked))
                if characters > MOST_CHARACTERS:
                    self.is_cut_short = True
                    return

    def notes(self) -> list[str]:
        causes = {
            "that data.exclude names": self.excluded,
            "that were raw or had media, which a capture does not hold whole": self.incomplete,
        }
        notes = [f"Left out: {n:,} of the prompts {cause}." for cause, n in causes.items() if n]
        if self.is_cut_short:
            notes.append(
                f"No more prompts were taken, as these have {MOST_CHARACTERS:,} characters."
            )
        return notes


def clients_turns(capture: Capture) -> tuple[Message, ...]:
    is_added = not capture.has_own_system and capture.messages[0]["role"] == "system"
    return capture.messages[1:] if is_added else capture.messages


def prompt_hash(turns: Iterable[Message]) -> int:
    """As a row has it."""
    return fingerprint(joined_text(turns))


def _not_excluded(captures: list[Capture], exclusions: Exclusions) -> list[Capture]:
    """A chat that quotes an excluded row stays out too."""
    gone = excluded_questions([(c.messages, (said(c.answer),)) for c in captures], exclusions)
    quotes = Quotes(each for known in exclusions.known.values() for each in known.openings)
    return [
        capture
        for n, capture in enumerate(captures)
        if n not in gone and not quotes.are_in(joined_text(capture.messages))
    ]
