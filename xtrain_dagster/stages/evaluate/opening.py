"""From weights on disk to a model that is ready to be scored on the run's device."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

from xtrain_dagster.core.stage import Reporter
from xtrain_dagster.inference.engine import Engine
from xtrain_dagster.models.tokenizer import load_tokenizer
from xtrain_dagster.models.weights import Weights
from xtrain_dagster.recipe.schema import Model
from xtrain_dagster.stages.asking.engines import Loading, context_of, free_memory, open_engine
from xtrain_dagster.stages.evaluate.probing import is_clean
from xtrain_dagster.stages.evaluate.replies import KeptEngine
from xtrain_dagster.stages.evaluate.stages import ScoreJob
from xtrain_dagster.stages.evaluate.subject import Subject
from xtrain_dagster.store.entry import Ingredients


@contextmanager
def open_subject(
    job: ScoreJob, weights: Weights, model: Model, replies: Ingredients, reporter: Reporter
) -> Iterator[Subject]:
    """Its `replies` are kept under those ingredients, and the first new request loads it."""
    invocation = job.invocation
    loading = Loading(
        device=invocation.device,
        dtype=job.pins.dtype,
        vllm=job.pins.vllm,
        serve=job.recipe.serve,
        scratch=job.out.parent,
        log=invocation.home.logs / f"score-{invocation.file.name}.log",
        say=reporter.log,
    )
    tokenizer, context = load_tokenizer(weights, model), context_of(weights, loading)
    with ExitStack() as stack:

        def load() -> Engine:
            stack.callback(free_memory)
            return stack.enter_context(open_engine(weights, tokenizer, loading))

        may_keep = partial(is_clean, redactor=invocation.redactor)
        engine, chat = KeptEngine(load, invocation.store, replies, may_keep), job.pins.chat
        subject = Subject(engine, tokenizer, model, context=context, chat=chat, reporter=reporter)
        try:
            yield subject
        finally:  # The next model needs the memory, whoever still holds the subject.
            del subject.engine, engine
