"""What a review knows of its recipe: the releases, the labels, and what must not be kept."""

from collections import Counter
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path

from xtrain_dagster.apps.review.item import ReviewItem
from xtrain_dagster.base.hashing import hash_value
from xtrain_dagster.base.home import Home
from xtrain_dagster.core.last_used import last_entry
from xtrain_dagster.core.redacting import pin_redaction
from xtrain_dagster.inference.answering import Answering
from xtrain_dagster.personal_data.redaction import Redaction
from xtrain_dagster.personal_data.redactor import Redactor
from xtrain_dagster.pipeline.corrections import CorrectionCheck
from xtrain_dagster.recipe.catalog import name_of
from xtrain_dagster.recipe.load import RecipeFile
from xtrain_dagster.releases.registry import Registry
from xtrain_dagster.releases.released import served_answering
from xtrain_dagster.stages.data.exclude_file import read_exclusions
from xtrain_dagster.stages.data.excluded_hashes import Exclusions
from xtrain_dagster.stages.data.excluded_questions import excluded_questions
from xtrain_dagster.stages.data.row import Message
from xtrain_dagster.stages.data.shards import rows_in
from xtrain_dagster.stages.data.stages import DATASET_SHARDS, SOURCE_ROWS
from xtrain_dagster.stages.data.wrong_labels.listing import Suspect, read_suspects
from xtrain_dagster.stages.evaluate.build_answering import (
    SPLITS,
    taught_answers,
    usual_spellings,
    usual_system_prompt,
)
from xtrain_dagster.stages.evaluate.own_rows import OwnRows
from xtrain_dagster.traffic.feedback import FeedbackLog


class ReviewContext:
    def __init__(self, file: RecipeFile, home: Home) -> None:
        self.file, self.home = file, home
        self.registry, self.log = Registry.of(home, file.name), FeedbackLog(home, file.name)
        self.live = self.registry.snapshot().live
        self.live_number = self.live.number if self.live else None
        self.source_rows = last_entry(home, file.name, SOURCE_ROWS.name)
        self.shards = last_entry(home, file.name, DATASET_SHARDS.name)
        self._answerings: dict[int | None, Answering] = {None: Answering()}
        self._redactors: dict[Redaction, Redactor] = {}

    def answering(self, release: int | None) -> Answering:
        """A release that this home lacks counts as the live one."""
        if release not in self._answerings:
            folder = self.registry.folder(release or 0)
            is_here = folder.is_dir() or release == self.live_number
            found = served_answering(folder) if is_here else self.answering(self.live_number)
            self._answerings[release] = found
        return self._answerings[release]

    @cached_property
    def suspects(self) -> list[Suspect]:
        has_labels = self.file.recipe.data.labels
        return read_suspects(self.shards.path) if self.shards and has_labels else []

    @cached_property
    def labels(self) -> tuple[str, ...]:
        """Those that a correction may name. The data can have some that no release has yet."""
        live, declared = self.answering(self.live_number), self.file.recipe.data.labels
        found = [*CorrectionCheck(live, self.file.recipe).labels.values()]
        found += [label for each in self.suspects for label in (each.label, each.likelier)]
        if declared == "auto" and not live.labels and self.source_rows and self.shards:
            groups = OwnRows(self.source_rows.path, self.shards.path).groups(*SPLITS)
            rows = (row for group in groups for row in rows_in(group))
            found += usual_spellings(Counter(t for r in rows for t in taught_answers(r))).values()
        return tuple(sorted({label.strip() for label in found}))

    def check(self, release: int | None) -> CorrectionCheck:
        today = self.answering(self.live_number).model_copy(update={"labels": self.labels})
        return CorrectionCheck(today, self.file.recipe, self.redactors(release))

    def redactors(self, release: int | None) -> list[Redactor]:
        wanted = dict.fromkeys([self.answering(release).redaction, self._redaction])
        for each in wanted:
            if each and each not in self._redactors:
                self._redactors[each] = Redactor(each, self.home)
        return [self._redactors[each] for each in wanted if each]

    def redacted(self, item: ReviewItem) -> ReviewItem:
        """One without an id gets that of its prompt, which any release may have been asked."""
        messages, tools, answer = item.messages, item.tools, item.answer
        for redactor in self.redactors(item.release):
            messages, tools, (answer,) = redactor.chat(messages, tools, answer, labels=self.labels)
        item = item.model_copy(update={"messages": messages, "tools": tools, "answer": answer})
        own_id = item.id or f"predicted-{hash_value([item.text, tools])[:32]}"
        return item.model_copy(update={"id": own_id})

    def excluded(self, items: Sequence[ReviewItem]) -> set[int]:
        """The positions of those that `data.exclude` names, or that are like such a row."""
        questions = [(item.messages, (item.answer_text,)) for item in items]
        ids = self._exclusions.by_id()
        named = {at for at, item in enumerate(items) if item.row in ids or item.id in ids}
        return named | excluded_questions(questions, self._exclusions)

    def has_default_system(self, messages: Sequence[Message], release: int | None) -> bool:
        served = self.answering(release or self.live_number).system_prompt
        defaults = (served, self.file.recipe.data.system_prompt)
        return messages[0]["role"] == "system" and messages[0]["content"] in defaults

    def has_shared_system(self, messages: Sequence[Message]) -> bool:
        """Whether it is the one that all the rows have, which the next release will give."""
        return messages[0]["role"] == "system" and messages[0]["content"] == self._shared_system

    def notices(self) -> list[str]:
        data = self.file.recipe.data
        served = (each.feedback_of for each in (data, *data.mix) if each.source == "feedback")
        if any(not name or name_of(Path(name)) == self.file.name for name in served):
            return []
        return [
            f"{self.file.name} does not train on its feedback. For that, add to {self.file.path}, "
            "under data: mix: [{source: feedback}]"
        ]

    @cached_property
    def _shared_system(self) -> str | None:
        if not (self.source_rows and self.shards):
            return None
        main = OwnRows(self.source_rows.path, self.shards.path).groups(*SPLITS, main_only=True)
        return usual_system_prompt(main, None)[0]

    @cached_property
    def _redaction(self) -> Redaction | None:
        return pin_redaction(self.file, self.home)

    @cached_property
    def _exclusions(self) -> Exclusions:
        return Exclusions.of(self.home, self.file.name, read_exclusions(self.file))
