"""Shadowing at one gate. Nothing here enters a key or the verdict, and any fault is a note."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from xtrain_dagster.base.errors import is_disk_full
from xtrain_dagster.base.numbers import first_few
from xtrain_dagster.models.weights import Weights
from xtrain_dagster.releases.release import Reference
from xtrain_dagster.releases.released import read_bundle
from xtrain_dagster.stages.data.eval_sets.test_set import TestSet
from xtrain_dagster.stages.data.excluded_hashes import Exclusions
from xtrain_dagster.stages.evaluate.evidence import Case, GateResult, score_and_assess, to_be_scored
from xtrain_dagster.stages.evaluate.scorer import Scorer
from xtrain_dagster.stages.evaluate.scores import TaskScores
from xtrain_dagster.stages.evaluate.shadow import people
from xtrain_dagster.stages.evaluate.shadow.answers import ServedModel, answer
from xtrain_dagster.stages.evaluate.shadow.comparison import summed_up
from xtrain_dagster.stages.evaluate.shadow.live_answers import LiveAnswers, take_live_answers
from xtrain_dagster.stages.evaluate.shadow.page import Changed, write_page
from xtrain_dagster.stages.evaluate.shadow.sample import (
    MOST_FREE,
    MOST_WITH_LABELS,
    Sample,
    prompt_hash,
)
from xtrain_dagster.stages.evaluate.shadow_figures import Change, Shadow
from xtrain_dagster.stages.evaluate.stages import GateJob
from xtrain_dagster.store.entry import Entry
from xtrain_dagster.traffic.captures import Capture, Captures
from xtrain_dagster.traffic.expiry import kept_since
from xtrain_dagster.traffic.feedback import Feedback, FeedbackLog
from xtrain_dagster.traffic.recent import Recent
from xtrain_dagster.traffic.shadow_files import ShadowFiles

FREE_TOKENS = 256
"""Answers that have no cap are compared on so many."""


class Shadowing:
    """Each model is asked as soon as the gate has done with it.

    So it is still loaded, and a server's cache of these prompts cannot touch a score.
    """

    def __init__(self, job: GateJob, scorer: Scorer, weights: Weights, live: Reference) -> None:
        self.job, self.scorer, self.live_number = job, scorer, live.release.number
        self.home, self.recipe = job.invocation.home, job.invocation.file.name
        self.files, self.sample = ShadowFiles(self.home, self.recipe), Sample()
        self.notes: list[str] = []
        self._sampling_notes: tuple[str, ...] = ()
        self.known: dict[str, str] = {}
        self.answers: dict[str, dict[str, str]] = {}
        """By the model's title."""
        self.candidate = ServedModel(
            "the candidate",
            weights,
            scorer.answering,
            job.recipe.serve.max_model_len,
            scorer.redactor_of(weights),
        )
        context = read_bundle(live.folder).serve.max_model_len
        self.live = ServedModel(
            live.weights.name,
            live.weights,
            scorer.answering_of(live.weights),
            context,
            scorer.redactor_of(live.weights),
        )
        both = (self.live.answering, self.candidate.answering)
        self.has_labels = all(each.labels for each in both)
        self.free_tokens = max(FREE_TOKENS, *(each.max_new_tokens or 0 for each in both))
        self._waiting, self._open = [self.candidate, self.live], weights

    def assess(self, case: Case, first_gate: Entry | None) -> tuple[GateResult, Shadow | None]:
        """`first_gate` is `eval_report`, if this is the gate after it."""
        self._choose_prompts(first_gate.manifest.key if first_gate else None)
        self.scorer.answer_all(self._along(to_be_scored(case)))
        found = score_and_assess(case, self._score)
        self._ask_the_rest()
        quantize = self.job.recipe.quantize
        has_next = quantize.enabled and quantize.scheme != "none" and not first_gate
        if has_next and found.report.verdict != "fail" and self.live.title in self.answers:
            self._leave_answers()
        return found, self._result()

    def _choose_prompts(self, first_gate: str | None) -> None:
        captures = Captures(self.home, self.recipe)
        recent = Recent(captures, kept_since(self.home, self.recipe, self.job.recipe.serve))
        with self._noting("The captures could not all be read, for which see xtrain status"):
            offered: Iterable[Capture] = recent
            if first_gate and (left := take_live_answers(self.files, first_gate, self.live_number)):
                self.known, self.notes = left.texts, [*left.notes]
                offered = filter(None, (captures.find(*each) for each in left.captures))
            exclusions = Exclusions.of(self.home, self.recipe, self.job.pins.items.excluded)
            self.sample.fill(
                offered, MOST_WITH_LABELS if self.has_labels else MOST_FREE, exclusions
            )
        self.notes += self.sample.notes()
        if recent.damaged:
            self.notes.append(f"Left out: {recent.damaged:,} damaged captures.")
        self._sampling_notes = tuple(self.notes)

    def _score(self, weights: Weights, test: TestSet) -> TaskScores:
        self._turn_to(weights)
        return self.scorer.score(weights, test)

    def _along(self, asked: Iterable[tuple[Weights, TestSet]]) -> Iterator[tuple[Weights, TestSet]]:
        """For `Scorer.answer_all`, after which a judge takes the models' place."""
        for weights, test in asked:
            self._turn_to(weights)
            yield weights, test
        self._ask_the_rest()

    def _result(self) -> Shadow | None:
        """None for a recipe that neither captures nor has captured."""
        shadow = Shadow(recipe=self.recipe, release=self.live_number)
        if not self.sample.captures and not self.notes:
            if not self.job.recipe.serve.capture:
                return None
            self.notes.append("No request has been captured, so no answers were compared.")
        if len(self.answers) == 2:
            with self._noting("The answers could not be compared"):
                shadow = self._compared(shadow)
        return shadow.model_copy(update={"notes": tuple(self.notes)})

    def _turn_to(self, weights: Weights) -> None:
        if weights != self._open:
            self._ask([each for each in self._waiting if each.weights == self._open])
        self._open = weights

    def _ask_the_rest(self) -> None:
        self._ask(sorted(self._waiting, key=lambda each: each.weights != self._open))

    def _ask(self, models: list[ServedModel]) -> None:
        for model in models if self.sample.captures else ():
            self._waiting.remove(model)
            with self._noting(f"No answers were compared, because {model.title} gave none"):
                captures, known = self.sample.captures, self.known if model is self.live else {}
                subject = self.scorer.subject(model.weights, "captured prompts")
                found = answer(subject, model, captures, self.free_tokens, known)
                self.answers[model.title] = found.texts
                self.notes += [
                    f"Left out, as {model.title} cannot be asked them: {len(ids):,} prompts that "
                    f"{cause} ({first_few(ids)})."
                    for cause, ids in found.unasked.items()
                ]

    def _compared(self, empty: Shadow) -> Shadow:
        old, new = self.answers[self.live.title], self.answers[self.candidate.title]
        captures = {
            k: each for each in self.sample.captures if (k := each.answer_id) in old and k in new
        }
        # Feedback has a prompt as it was captured, and a row as the candidate reads it.
        forms = {
            key: {prompt_hash(each.messages), prompt_hash(self.candidate.request(each)[0])}
            for key, each in captures.items()
        }
        inputs = self.job.inputs
        taught = people.trained_feedback(inputs.source_rows.path, inputs.dataset_shards.path)
        said: dict[int, Feedback] = {}
        with self._noting("The feedback could not be read"):
            log = FeedbackLog(self.home, self.recipe)
            said = people.latest_feedback(log, set[int]().union(*forms.values()))
        changed = []
        for key, capture in captures.items():
            before, after, hashes = old[key], new[key], forms[key]
            if people.is_same(before, after):
                continue
            feedback = max((said[h] for h in hashes if h in said), key=lambda f: f.at, default=None)
            change = Change(
                id=capture.id,
                before=before if self.has_labels else None,
                after=after if self.has_labels else None,
                trained=bool(hashes & taught),
                feedback=people.agreement(feedback, before, after) if feedback else None,
            )
            changed.append(Changed(change, capture, before, after))
        if self.live.redactor and not self.candidate.redactor:
            self.notes.append("The captures are redacted, and the candidate's prompts will not be.")
        elif self.candidate.redactor and not self.live.redactor and not self.has_labels:
            self.notes.append("The page shows both answers redacted, so some may look alike there.")
        trained = sum(bool(hashes & taught) for hashes in forms.values())
        shadow = summed_up(empty, [each.change for each in changed], len(captures), trained)
        return self._with_page(shadow, changed) if changed else shadow

    def _with_page(self, shadow: Shadow, changed: list[Changed]) -> Shadow:
        path = self.files.path(min(each.capture.at for each in changed), f"{self.job.key}.html")
        redactors = [each.redactor for each in (self.live, self.candidate) if each.redactor]
        with self._noting("The page of the changed prompts could not be written"):
            write_page(path, shadow, changed, redactors)
            return shadow.model_copy(update={"page": path})
        return shadow

    def _leave_answers(self) -> None:
        captures, texts = self.sample.captures, self.answers[self.live.title]
        live, redaction = self.live.answering, self.candidate.answering.redaction
        if redaction not in (None, live.redaction) and not live.labels:
            return  # They may hold what the recipe now keeps off the disk.
        names = tuple((each.id, each.choice) for each in captures)
        notes = self._sampling_notes
        left = LiveAnswers(release=self.live_number, captures=names, texts=texts, notes=notes)
        left.leave(self.files, self.job.key, min(each.at for each in captures))

    @contextmanager
    def _noting(self, what: str) -> Iterator[None]:
        """An error's own words may quote a prompt, and the report outlasts the captures."""
        try:
            yield
        except Exception as error:
            cause = "the disk is full" if is_disk_full(error) else type(error).__name__
            self.notes.append(f"{what} ({cause}).")
