"""Scores by content: a model is loaded only for what no run or recipe has scored it on yet."""

from collections.abc import Callable, Iterable
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Self, TypeVar

from pydantic import JsonValue

from xtrain_dagster.data.values import BadRowError
from xtrain_dagster.errors import UsageError
from xtrain_dagster.evaluate.engine import Decoding, NotANumberError
from xtrain_dagster.evaluate.items import TASKS, Item, Task, Tasks, read_items
from xtrain_dagster.evaluate.metrics import metric_of
from xtrain_dagster.evaluate.pins import ScorePins
from xtrain_dagster.evaluate.probes import Probe, Probes
from xtrain_dagster.evaluate.scores import ModelScores, TaskScores
from xtrain_dagster.evaluate.suites import read_validation
from xtrain_dagster.hashing import hash_file, hash_value
from xtrain_dagster.models.weights import Weights
from xtrain_dagster.pipeline.stage import Job, Reporter
from xtrain_dagster.recipe.schema import Model
from xtrain_dagster.record import Stored
from xtrain_dagster.serve.released import read_bundle
from xtrain_dagster.store.entry import Ingredients, Output

if TYPE_CHECKING:
    from xtrain_dagster.evaluate.harness import Loaded
    from xtrain_dagster.evaluate.subject import Subject

SCORING_VERSION = 1
"""Raise it, and the versions of the stages that score, when a score could change."""
RESULT = "result.json"
PROBE_COUNT, PROBE_TOKENS, CALL_PROBE_TOKENS = 5, 24, 96

Result = TypeVar("Result", bound=Stored)


class Scorer:
    """Holds at most one model at a time, so ask for all of one model's results together."""

    def __init__(self, job: Job[ScorePins], reporter: Reporter) -> None:
        self.job, self.reporter = job, reporter
        folder = job.inputs["eval_items"].path
        listed = Tasks.read(folder / TASKS)
        self.tasks, self.notices = list(listed.tasks), listed.notices
        self.items = read_items(folder)
        if job.pins.supervised and (held_out := read_validation(job.inputs["dataset_shards"].path)):
            task, self.items[held_out[0].name] = held_out
            self.tasks.append(task)
        self._loaded: dict[str, Loaded] = {}
        self._open: tuple[Weights, Subject] | None = None
        self._stack = ExitStack()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    def scores(self, weights: Weights, tasks: Iterable[Task]) -> ModelScores:
        results = {}
        for task in tasks:
            cap = self.job.recipe.eval.max_new_tokens if task.unit == "points" else None
            question: dict[str, JsonValue] = {"items": task.fingerprint, "cap": cap}
            if task.source == "harness":
                question["chat"] = self.job.pins.chat
            work = partial(self._score, weights, task)
            kept = self._kept("scores", weights, question, ModelScores, work)
            results[task.name] = kept.tasks[""]
        return ModelScores(weights=weights.identity, tasks=results)

    def probes(self, weights: Weights) -> Probes:
        asked = _probe_questions(self.tasks, self.items)
        if not asked:
            return Probes(weights=weights.identity)
        question: dict[str, JsonValue] = {"prompts": hash_value([q.model_dump() for q in asked])}
        return self._kept("probes", weights, question, Probes, partial(self._probe, weights, asked))

    def _kept(
        self,
        kind: str,
        weights: Weights,
        question: dict[str, JsonValue],
        record: type[Result],
        work: Callable[[], Result],
    ) -> Result:
        pins, model = self.job.pins, self._model_settings(weights)
        ingredients = Ingredients(
            version=SCORING_VERSION,
            settings={"template": model.chat_template, "variables": model.chat_template_kwargs},
            pinned={**question, "computed by": [pins.engine, pins.device, pins.dtype]},
            inputs={"weights": weights.identity},
        )

        def build(out: Path) -> Output:
            work().write(out / RESULT)
            return Output(identity=hash_file(out / RESULT))

        store = self.job.launch.store
        entry = store.obtain(kind, ingredients, build)
        if hash_file(entry.path / RESULT) != entry.identity:
            entry = store.obtain(kind, ingredients, build, force=True)
        return record.read(entry.path / RESULT)

    def _model_settings(self, weights: Weights) -> Model:
        """Trained weights carry their own template, and a release its own variables too."""
        model = self.job.recipe.model
        if weights == self.job.pins.baseline:
            return model
        release = next((each for each in self.job.references if each.weights == weights), None)
        served = read_bundle(release.folder) if release else model
        variables = served.chat_template_kwargs
        return model.model_copy(update={"chat_template": None, "chat_template_kwargs": variables})

    def _subject(self, weights: Weights, note: str) -> "Subject":
        from xtrain_dagster.evaluate.opening import open_subject

        if self._open is None or self._open[0] != weights:
            self._stack.close()
            opening = open_subject(self.job, weights, self._model_settings(weights), self.reporter)
            self._open = weights, self._stack.enter_context(opening)
        subject = self._open[1]
        subject.note, subject.cut_prompts = note, 0
        return subject

    def _score(self, weights: Weights, task: Task) -> ModelScores:
        from xtrain_dagster.evaluate.suite_scores import score_answers, score_loss

        self.reporter.log(f"Scoring {weights.name} on {task.name}: {task.items} items")
        subject, items = self._subject(weights, task.name), self.items[task.name]
        try:
            if task.source == "harness":
                from xtrain_dagster.evaluate.harness_scores import score_harness

                scores = score_harness(subject, self._harness_task(task))
            elif task.metric == "loss":
                scores = score_loss(subject, task, items)
            else:
                suite = next(each for each in self.job.pins.items.suites if each.name == task.name)
                scores = score_answers(subject, task, items, metric_of(suite))
        except NotANumberError:
            scores = TaskScores.not_a_number(task)
        except BadRowError as error:
            raise UsageError(
                f"{task.name}: {weights.name} cannot be asked one of its items: {error}."
            ) from None
        scores = scores.model_copy(update={"cut_prompts": subject.cut_prompts})
        # Kept under no name, for another recipe may call the same items something else.
        return ModelScores(weights=weights.identity, tasks={"": scores})

    def _harness_task(self, task: Task) -> "Loaded":
        from xtrain_dagster.evaluate.harness import load_task

        if task.name not in self._loaded:
            pin = next(each for each in self.job.pins.items.harness if each.name == task.name)
            self._loaded[task.name] = load_task(pin, self.job.recipe.eval.harness)
        if self._loaded[task.name].task.fingerprint != task.fingerprint:
            raise UsageError(
                f"The items of {task.name} have changed since they were listed. "
                "Run again with --force eval_items."
            )
        return self._loaded[task.name]

    def _probe(self, weights: Weights, asked: list[Probe]) -> Probes:
        subject = self._subject(weights, "probes")
        prompts = [tuple(subject.encoder.prompt(each.messages, each.tools)) for each in asked]
        try:
            answers = subject.generate(prompts, Decoding(asked[0].max_new_tokens), lambda _: None)
        except NotANumberError:
            return Probes(weights=weights.identity)
        probes = (q.model_copy(update={"answer": a}) for q, a in zip(asked, answers, strict=True))
        return Probes(weights=weights.identity, items=tuple(probes))


def _probe_questions(tasks: list[Task], items: dict[str, list[Item]]) -> list[Probe]:
    """From all over the first suite; failing that, from the validation set or lm-eval's tasks."""
    if not tasks:
        return []
    first = min(tasks, key=lambda task: (task.source == "harness", task.metric == "loss"))
    # With different answers, so that a server that always says the same fails.
    pool = list({item.reference or item.id: item for item in items[first.name]}.values())
    count = min(PROBE_COUNT, len(pool))
    return [
        Probe(
            messages=tuple(
                {k: v for k, v in turn.items() if k != "weight"} for turn in item.messages
            )
            or ({"role": "user", "content": item.prompt[:1000]},),
            tools=item.tools,
            max_new_tokens=CALL_PROBE_TOKENS if first.metric == "tool_call" else PROBE_TOKENS,
            answer="",
        )
        for item in (pool[n * len(pool) // count] for n in range(count))
    ]
