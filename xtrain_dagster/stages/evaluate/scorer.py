"""Scores by content: a model is loaded only for what no run or recipe has scored it on yet."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack, suppress
from functools import cached_property, partial
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING, Self, TypeVar

from pydantic import JsonValue

from xtrain_dagster.base.errors import UsageError
from xtrain_dagster.base.hashing import hash_file, hash_value
from xtrain_dagster.base.record import Stored
from xtrain_dagster.core.stage import Reporter
from xtrain_dagster.inference.answering import Answering
from xtrain_dagster.inference.engine import NotANumberError
from xtrain_dagster.inference.probes import Probe, Probes
from xtrain_dagster.models.weights import MERGED_TYPE, Weights, keyed_dtype
from xtrain_dagster.personal_data.redactor import Redactor
from xtrain_dagster.recipe.functions import function_file
from xtrain_dagster.recipe.schema import Model
from xtrain_dagster.recipe.user_code import UserCode, read_code
from xtrain_dagster.releases.receipt import read_receipt
from xtrain_dagster.releases.released import read_bundle, served_answering
from xtrain_dagster.stages.data.eval_sets.accepted import Accepted, MissingEvidenceError
from xtrain_dagster.stages.data.eval_sets.redacted import with_values
from xtrain_dagster.stages.data.eval_sets.test_set import TestSet, with_system_prompt
from xtrain_dagster.stages.data.redacting.errors import redacted_errors
from xtrain_dagster.stages.data.values import BadRowError
from xtrain_dagster.stages.evaluate.as_served import AsServed
from xtrain_dagster.stages.evaluate.askable import Asker, HeldOutSieve
from xtrain_dagster.stages.evaluate.held import is_generated, is_held
from xtrain_dagster.stages.evaluate.metrics import Metric, marker_of
from xtrain_dagster.stages.evaluate.pins import metric_place
from xtrain_dagster.stages.evaluate.probing import is_clean, probe_questions
from xtrain_dagster.stages.evaluate.scores import ModelScores, TaskScores
from xtrain_dagster.stages.evaluate.stages import PROBES, SCORES, ScoreJob, read_answering
from xtrain_dagster.stages.evaluate.today import todays_tests
from xtrain_dagster.store.entry import Ingredients, Output

if TYPE_CHECKING:
    from xtrain_dagster.stages.evaluate.gate_judge import GateJudge
    from xtrain_dagster.stages.evaluate.harness import HarnessTask
    from xtrain_dagster.stages.evaluate.subject import Subject

SCORING_VERSION = 3
"""Raise it, and the versions of the stages that score, when a score could change."""
RESULT = "result.json"

Result = TypeVar("Result", bound=Stored)


class Scorer:
    """Holds one model or the judge at a time, so ask for all of one model's results together."""

    def __init__(self, job: ScoreJob, reporter: Reporter) -> None:
        self.job, self.reporter = job, reporter
        self.answering = read_answering(job.inputs.answering)
        self.sieve = HeldOutSieve(job.pins.base, job.pins.baseline, job.recipe.model)
        self.tests = list(todays_tests(job.recipe, job.pins, job.inputs, self.sieve))
        self._askers = {each.weights.identity: each for each in self.sieve.askers}
        self._served = {
            each.weights: AsServed(each, job.invocation)
            for each in job.references
            if not each.damage
        }
        self._loaded: dict[tuple[str, str | None], HarnessTask] = {}
        self._open: tuple[Weights, Subject] | None = None
        self._stack = ExitStack()
        self._judging = ExitStack()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with self._judging:
            self._stack.close()

    def asker(self, weights: Weights) -> Asker:
        return self._askers.setdefault(
            weights.identity, Asker(weights, self._model_settings(weights))
        )

    def require_labels(self) -> None:
        """Refuses labels that the base model or the baseline cannot be held to."""
        samples = self.job.recipe.train.method.kind == "grpo"
        for asker in self.sieve.askers if self.answering.labels else ():
            is_trained = asker.weights == self.job.pins.base
            asker.require_labels(self.answering, samples=samples and is_trained)

    def answering_of(self, weights: Weights) -> Answering:
        """A release has its own. One of format 1 has no labels."""
        if release := next((each for each in self.job.references if each.weights == weights), None):
            return served_answering(release.folder)
        return self.answering

    def redactor_of(self, weights: Weights) -> Redactor | None:
        """A release has its own."""
        return self._served.get(weights, self.job.invocation).redactor

    def with_values(self, accepted: Accepted) -> Accepted:
        """A release's test, with the values that today's has and the release had replaced."""
        if dropped := [p for each in self._served.values() for p in each.dropped_placeholders]:
            prompts = self.answering.system_prompt, accepted.system_prompt
            today = [item for test in self.tests for item in test.items]
            today += [with_system_prompt(item, *prompts) for item in today]
            return with_values(accepted, today, dropped)
        return accepted

    def score(self, weights: Weights, test: TestSet) -> TaskScores:
        scores = self.answer(weights, test)
        return self._judged(test, scores) if test.is_judged else scores

    def answer(self, weights: Weights, test: TestSet) -> TaskScores:
        """As those weights are served: under their own system prompt, labels, schema and cap.

        It asks no judge: on a judged test, only `score` and `mark` give points.
        """
        answering, asked = self.answering_of(weights), test
        if test.task.basis in ("today", "trained"):  # A release's own test has its prompt already.
            asked = test.with_system_prompt(self.answering.system_prompt, answering.system_prompt)
        if weights in self._served:
            asked = self._served[weights].asked(asked)
        if is_held(test, answering.labels) or (answering.answer_schema and is_generated(test)):
            scores = self._stored(weights, asked, answering)
        elif test.task.source == "harness":
            scores = self._stored(weights, test)
        else:
            scores = self._in_parts(weights, asked)
        return scores.model_copy(update={"fingerprint": test.task.fingerprint})

    def mark(self, test: TestSet, answers: Sequence[str]) -> TaskScores:
        """Answers from elsewhere, one for each of the test's items. They decide nothing."""
        from xtrain_dagster.stages.evaluate.suite_scores import marked

        scores = marked(test.task, test.items, answers, self._metric(test))
        return self._judged(test, scores, gates=False) if test.is_judged else scores

    def answer_all(self, asked: Iterable[tuple[Weights, TestSet]]) -> None:
        """Before any is scored, so that a judge that runs here is loaded once, and last."""
        if self.job.pins.judge and self.job.pins.judge.model.local:
            for weights, test in asked:
                with suppress(MissingEvidenceError):  # Scoring it says so.
                    self.answer(weights, test)

    def subject_for(self, weights: Weights, test: TestSet) -> "Subject":
        subject = self.subject(weights, test.task.name)
        subject.cap, subject.room = self._limits(weights, test)
        return subject

    @cached_property
    def _judge(self) -> "GateJudge":
        from xtrain_dagster.stages.evaluate.gate_judge import GateJudge

        if self.job.pins.judge is None:
            raise MissingEvidenceError("a judge marked it, and the recipe has no eval.judge")
        return GateJudge(self.job, self.tests, self.reporter)

    def _judged(self, test: TestSet, answered: TaskScores, *, gates: bool = True) -> TaskScores:
        judge = self._judge
        if judge.pin.model.local:  # It needs the memory.
            self._stack.close()
            self._open = None
        self._judging.enter_context(judge.respondent)
        return judge.mark(test, answered, gates=gates)

    def _in_parts(self, weights: Weights, test: TestSet) -> TaskScores:
        """Items that one of today's tests has too take their marks from there."""
        alike = [each for each in self.tests if each.marks_like(test)]
        if any(each.task.fingerprint == test.task.fingerprint for each in alike):
            return self._stored(weights, test)
        wanted = [item.content for item in test.items]
        parts = [each for each in alike if {item.content for item in each.items} & {*wanted}]
        known = {item.content for each in parts for item in each.items}
        if rest := [item for item in test.items if item.content not in known]:
            parts.append(test.with_items(rest))
        scored = [self._stored(weights, each) for each in parts]
        if not all(each.is_finite for each in scored):
            return TaskScores.not_a_number(test.task)
        places = {item.content: n for n, item in enumerate(i for p in parts for i in p.items)}
        together = TaskScores(
            fingerprint=test.task.fingerprint,
            values=tuple(value for each in scored for value in each.values),
            weights=tuple(weight for each in scored for weight in each.weights),
            answers=tuple(answer for each in scored for answer in each.answers),
        )
        return together.only([places[content] for content in wanted])

    def _stored(self, weights: Weights, test: TestSet, held: Answering | None = None) -> TaskScores:
        fingerprint = test.task.fingerprint
        if test.task.source == "harness" and test not in self.tests:
            # lm-eval may have been upgraded since.
            fingerprint = self._harness_task(test).task.fingerprint
        cap, room = self._limits(weights, test)
        question: dict[str, JsonValue] = {
            "items": fingerprint,
            "cap": cap,
            "chat": self.job.pins.chat,
        }
        if room:
            question["room"] = room
        if test.task.source == "suite" and ":" in test.task.metric:
            # The packages under it may be newer than the test.
            question["marked by"] = self._code(test).digest
        if held:
            question["held to"] = hash_value(held.as_text())
        if redacted := self.job.pins.items.redacted:
            question |= {**redacted, "marked as redacted": self._redacts_otherwise(weights)}
        work = partial(self._score, weights, test, held)
        with redacted_errors(self.job.invocation.redactor):  # They may quote an answer.
            return self._kept(SCORES, weights, question, ModelScores, work).tasks[""]

    def _limits(self, weights: Weights, test: TestSet) -> tuple[int | None, int]:
        """The cap that the weights are served with. Without one, room for the test's own."""
        answering, tested = self.answering_of(weights), test.marking.max_new_tokens
        if answering.labels or test.task.unit != "points":
            return tested, 0
        if answering.max_new_tokens:
            return answering.max_new_tokens, 0
        return None, tested or 0

    def probes(self, weights: Weights) -> Probes:
        asked = probe_questions(self.tests, self.answering, self.job.invocation.redactor)
        if not asked:
            return Probes(weights=weights.identity)
        question: dict[str, JsonValue] = {"prompts": hash_value([q.model_dump() for q in asked])}
        question |= self.job.pins.items.redacted
        if self.answering.labels or self.answering.answer_schema:
            question["held to"] = hash_value(self.answering.as_text())
        return self._kept(PROBES, weights, question, Probes, partial(self._probe, weights, asked))

    def _kept(
        self,
        kind: str,
        weights: Weights,
        question: dict[str, JsonValue],
        record: type[Result],
        work: Callable[[], Result],
    ) -> Result:
        def build(out: Path) -> Output:
            work().write(out / RESULT)
            return Output(identity=hash_file(out / RESULT))

        store, ingredients = self.job.invocation.store, self._ingredients(weights, question)
        entry = store.obtain(kind, ingredients, build)
        if hash_file(entry.path / RESULT) != entry.identity:
            entry = store.obtain(kind, ingredients, build, force=True)
        return record.read(entry.path / RESULT)

    def _ingredients(self, weights: Weights, question: dict[str, JsonValue]) -> Ingredients:
        pins, model = self.job.pins, self._model_settings(weights)
        dtype = keyed_dtype(pins.dtype)
        # Merged in today's type, a release is the checkpoint that was scored, and has its marks.
        if (merged := self._merged_type(weights)) not in (None, dtype):
            question = {**question, MERGED_TYPE: merged}
        return Ingredients(
            version=SCORING_VERSION,
            settings={"template": model.chat_template, "variables": model.chat_template_kwargs},
            pinned={**question, "computed by": [pins.engine_of(weights), pins.device, dtype]},
            inputs={"weights": weights.identity},
        )

    def _merged_type(self, weights: Weights) -> JsonValue:
        """None for any but an unquantized release."""
        for release in self.job.references:
            if release.weights == weights:
                receipt = read_receipt(release.folder)
                return receipt.stages[receipt.served_stage].ingredients.pinned.get(MERGED_TYPE)
        return None

    def _engine_versions(self) -> dict[str, JsonValue]:
        """After an upgrade, a test that changed is answered anew by both sides."""
        program, device = self.job.pins.vllm, self.job.invocation.device
        vllm = program.parents[1].glob("lib/*/site-packages/vllm-*.dist-info") if program else ()
        names = [version("torch"), version("transformers"), *sorted(each.name for each in vllm)]
        card = device.arch if device.torch_name == "cuda" else None
        return {"answered by": [card, *names]}

    def _model_settings(self, weights: Weights) -> Model:
        """Trained weights carry their own template, and a release its own variables too."""
        model = self.job.recipe.model
        if weights == self.job.pins.baseline:
            return model
        release = next((each for each in self.job.references if each.weights == weights), None)
        served = read_bundle(release.folder) if release else model
        variables = served.chat_template_kwargs
        return model.model_copy(update={"chat_template": None, "chat_template_kwargs": variables})

    def subject(self, weights: Weights, note: str) -> "Subject":
        from xtrain_dagster.stages.evaluate.opening import open_subject

        if self._open is None or self._open[0] != weights:
            self._stack.close()
            self._judging.close()
            model = self._model_settings(weights)
            replies = self._ingredients(weights, self._engine_versions())
            opening = open_subject(self.job, weights, model, replies, self.reporter)
            self._open = weights, self._stack.enter_context(opening)
        subject = self._open[1]
        subject.note, subject.cut_prompts = note, 0
        return subject

    def _score(self, weights: Weights, test: TestSet, held: Answering | None) -> ModelScores:
        from xtrain_dagster.stages.evaluate import suite_scores

        task, items = test.task, list(test.items)
        self.reporter.log(f"Scoring {weights.name} on {task.name}: {task.items} items")
        subject, redactor = self.subject_for(weights, test), self.job.invocation.redactor
        try:
            if task.source == "harness":
                from xtrain_dagster.stages.evaluate.harness_scores import score_harness

                scores = score_harness(subject, self._harness_task(test))
            elif task.metric == "loss":
                scores = suite_scores.score_loss(subject, task, items)
            elif held and held.labels:
                scores = suite_scores.score_labels(
                    subject, task, items, self._metric(test, weights), held
                )
            else:
                metric, schema = self._metric(test, weights), held.answer_schema if held else None
                scores = suite_scores.score_answers(subject, task, items, metric, schema)
        except NotANumberError:
            scores = TaskScores.not_a_number(task)
        except BadRowError as error:
            cause = self.asker(weights).obstacle(test)
            cause = cause or f"{weights.name} cannot be asked one of its items: {error}"
            raise UsageError(f"{task.name}: {cause}.") from None
        answers = tuple(redactor.texts(scores.answers)) if redactor else scores.answers
        scores = scores.model_copy(update={"cut_prompts": subject.cut_prompts, "answers": answers})
        # Kept under no name, for another recipe may call the same items something else.
        return ModelScores(weights=weights.identity, tasks={"": scores})

    def _code(self, test: TestSet) -> UserCode:
        """A release of format 1 kept none, so today's marks both models."""
        if test.metric_code:
            return test.metric_code
        name, place = test.task.metric, metric_place(test.task.metric, test.task.name)
        try:
            return read_code(name, function_file(name, self.job.invocation.file, place), place)
        except UsageError as error:
            raise MissingEvidenceError(str(error).rstrip(".")) from None

    def _redacts_otherwise(self, weights: Weights | None) -> bool:
        return weights in self._served and self._served[weights].differs

    def _metric(self, test: TestSet, weights: Weights | None = None) -> Metric:
        """A release that was taught the values is not wrong to give one for its placeholder."""
        metric, redactor = self._marker(test), self.job.invocation.redactor
        if redactor and self._redacts_otherwise(weights):
            return lambda answer, item: metric(redactor.text(answer), item)
        return metric

    def _marker(self, test: TestSet) -> Metric:
        if test.is_judged:  # Its answers are kept with no points, so that any judge can mark them.
            return lambda answer, item: 0.0
        try:
            return marker_of(test, self.job.invocation.file)
        except UsageError as error:
            if test in self.tests:
                raise
            raise MissingEvidenceError(str(error).rstrip(".")) from None

    def _harness_task(self, test: TestSet) -> "HarnessTask":
        """Loading takes long, and today's tasks need it only if they have not been scored."""
        from xtrain_dagster.stages.evaluate.harness import load_earlier, load_todays

        key = (test.task.fingerprint, test.digest)
        if key not in self._loaded:
            load = load_todays if test in self.tests else load_earlier
            self._loaded[key] = load(test, self.job)
        return self._loaded[key]

    def _probe(self, weights: Weights, asked: list[Probe]) -> Probes:
        subject = self.subject(weights, "probes")
        fitting, prompts = [], []
        for each in asked:
            with suppress(BadRowError):  # A loss needs no prompt, and other scores name the item.
                prompts.append(tuple(subject.encoder.prompt(each.messages, each.tools)))
                fitting.append(each)
        try:
            if self.answering.labels:
                answers = [label for label, _ in subject.labels(prompts, self.answering)]
            else:
                answers = subject.probe(
                    prompts, asked[0].max_new_tokens, self.answering.answer_schema
                )
        except NotANumberError:
            return Probes(weights=weights.identity)
        probes = (q.model_copy(update={"answer": a}) for q, a in zip(fitting, answers, strict=True))
        # A server must give a probe's very answer, so one with a value cannot be kept redacted.
        kept = (each for each in probes if is_clean(each.answer, self.job.invocation.redactor))
        return Probes(weights=weights.identity, items=tuple(kept))
