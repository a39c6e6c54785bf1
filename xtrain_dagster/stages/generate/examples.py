"""The rows that people have answered: their labels, and those that the teacher is shown."""

from collections import Counter
from collections.abc import Iterator, Sequence

import numpy as np

from xtrain_dagster.core.invocation import Invocation
from xtrain_dagster.recipe.functions import load_pinned
from xtrain_dagster.stages.data.arrow_files import Gather, Positions, numbers
from xtrain_dagster.stages.data.eval_sets.answers import final_answer, plain_answer
from xtrain_dagster.stages.data.parts import joined
from xtrain_dagster.stages.data.redacting.errors import redacted_errors
from xtrain_dagster.stages.data.row import Message, Row
from xtrain_dagster.stages.data.row_table import origins_of
from xtrain_dagster.stages.data.rows_file import read_parsed
from xtrain_dagster.stages.data.shards import rows_in
from xtrain_dagster.stages.data.source_parser import ReadFile
from xtrain_dagster.stages.data.split import TEST, hashed, is_within, next_in_line, validation_draw
from xtrain_dagster.stages.data.wording import answer_text, fingerprint
from xtrain_dagster.stages.evaluate.build_answering import taught_answers

MOST_CHARACTERS = 24_000
"""Of all examples together, about 6,000 tokens. Longer ones are cut."""
SHORTEST_CUT = 120
BATCH_ROWS = 512


class Answered:
    def __init__(self, files: Sequence[ReadFile]) -> None:
        self.files = files
        self.table = joined(each.table for each in files)
        self.contents = Gather(self.table.select(["id", "row"]))
        sizes = [each.table.num_rows for each in files]
        # Feedback is no example: each new one would have the teacher asked everything again.
        roles = ["feedback" if each.source.is_feedback else each.source.role for each in files]
        self.roles = np.repeat(roles, sizes)
        keys = numbers(self.table, "key")
        named = np.flatnonzero((self.roles == "own") & (keys >= 0)).tolist()
        newest = dict(zip(keys[named].tolist(), named, strict=True))
        stands = (keys < 0) | np.isin(np.arange(len(keys)), [*newest.values()])
        is_answered = np.asarray(self.table["reason"].is_null(), bool)
        self.positions = np.flatnonzero(is_answered & stands & (self.roles == "own"))

    def answers(self) -> Counter[str]:
        return Counter(text for row in self.rows(self.positions) for text in taught_answers(row))

    def replies(self) -> Iterator[str]:
        """Those of the first rows, without their reasoning."""
        return (final_answer(answer_text(row)) for row in self.rows(self.positions[:BATCH_ROWS]))

    def examples(self, labels: Sequence[str], count: int, run: Invocation) -> dict[str, list[Row]]:
        """Up to `count` of each label, the furthest from being drawn for the test."""
        chosen: dict[str, list[Row]] = {plain_answer(label): [] for label in labels}
        asked = set()
        candidates = self._never_held_out(run)
        prompts = numbers(self.table, "prompt")[candidates].tolist()
        for prompt, row in zip(prompts, self.rows(candidates), strict=True):
            rows = chosen.get(plain_answer(answer_text(row)))
            is_plain = all(turn["role"] != "tool" and turn["content"] for turn in row.messages)
            if rows is not None and len(rows) < count and is_plain and prompt not in asked:
                rows.append(row)
                asked.add(prompt)
            if len(asked) == count * len(labels):
                break
        return {label: chosen[plain_answer(label)] for label in labels}

    def _never_held_out(self, run: Invocation) -> Positions:
        data, table, at = run.recipe.data, self.table, self.positions
        keys, prompts, origins = numbers(table, "key"), numbers(table, "prompt"), origins_of(table)
        names = np.where(keys >= 0, keys, origins)[at]
        draws = hashed(names, TEST)
        is_held = is_within(draws, data.test_split or 0)
        if data.test_split:
            is_held |= next_in_line(numbers(table, "answer")[at], draws)
        if data.eval_split and not data.eval_path:
            validating = hashed(names, validation_draw(run.recipe.meta.seed))
            is_held |= is_within(validating, data.eval_split)
        held = [*at[is_held], *np.flatnonzero(self.roles == "validation")]
        asked = [*prompts[held], *origins[held], *self._suites_prompts(run)]
        is_free = ~np.isin(prompts[at], asked) & ~np.isin(origins[at], asked)
        return at[is_free][np.argsort(-draws[is_free], kind="stable")]

    def _suites_prompts(self, run: Invocation) -> Iterator[int]:
        code = self.files[0].source.transform
        for suite in run.recipe.eval.suites:
            if suite.path:
                transform = (
                    load_pinned(code, "data.transform") if code and suite.transform else None
                )
                path = run.file.resolve(suite.path)
                with redacted_errors(run.redactor):
                    parsed = read_parsed(
                        path,
                        run.recipe.data.columns,
                        transform,
                        prompts=True,
                        redactor=run.redactor,
                    )
                for each in parsed:
                    yield from filter(None, (each.prompt, each.raw_prompt))

    def rows(self, positions: Positions) -> Iterator[Row]:
        for start in range(0, len(positions), BATCH_ROWS):
            yield from rows_in(self.contents.take(positions[start : start + BATCH_ROWS]))


def as_turns(examples: dict[str, list[Row]]) -> tuple[Message, ...]:
    """In rounds of one for each label, shuffled, since models lean to the labels that come last."""
    placed = [(n, row, label) for label, rows in examples.items() for n, row in enumerate(rows)]
    placed.sort(key=lambda each: (-each[0], fingerprint(each[1].id)))
    turns: list[Message] = []
    for _, row, label in placed:
        prompt = [turn for turn in row.messages[:-1] if turn["role"] != "system"]
        room = max(SHORTEST_CUT, MOST_CHARACTERS // len(placed) // len(prompt))
        turns += [{"role": turn["role"], "content": _cut(turn["content"], room)} for turn in prompt]
        turns.append({"role": "assistant", "content": label})
    return tuple(turns)


def _cut(text: str, room: int) -> str:
    """A template puts what varies at either end."""
    return text if len(text) <= room else f"{text[: room // 2]} … {text[-(room // 2) :]}"
