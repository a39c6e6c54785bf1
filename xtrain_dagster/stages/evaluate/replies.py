"""What a model has replied, request by request, so that a test that grows costs its new items."""

import hashlib
from array import array
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path

from pydantic import ConfigDict

from xtrain_dagster.base.hashing import hash_file, hash_value
from xtrain_dagster.base.record import Record, Stored
from xtrain_dagster.inference.engine import (
    UNENDED,
    Advance,
    Choice,
    Decoding,
    Engine,
    Likelihood,
    Passage,
    Tokens,
)
from xtrain_dagster.inference.labels import LabelTree, choose_labels
from xtrain_dagster.stages.evaluate.stages import REPLIES, SCORES
from xtrain_dagster.store.entry import Ingredients, Output
from xtrain_dagster.store.store import Store

LABELLED_AT_ONCE = 512
"""An engine may hold a copy of each prompt for every token that could follow it."""


class Answer(Record):
    text: str
    cap: int
    must_end: bool

    def holds_for(self, decoding: Decoding) -> bool:
        """One that is known to have ended by itself would be the same under any higher cap."""
        if self.must_end and not self.text.startswith(UNENDED):
            return decoding.max_new_tokens >= self.cap
        return (decoding.max_new_tokens, decoding.must_end) == (self.cap, self.must_end)


class Replies(Stored):
    """By a hash of each request's tokens."""

    FORMAT = 2
    model_config = ConfigDict(ser_json_inf_nan="strings")

    answers: dict[str, tuple[Answer, ...]] = {}
    likelihoods: dict[str, tuple[float, bool]] = {}
    labels: dict[str, tuple[str, float]] = {}
    """The label that was chosen, and its probability."""


class KeptEngine:
    """Loads the model only for a request that it has never had. `model` says which it is."""

    def __init__(
        self,
        load: Callable[[], Engine],
        store: Store,
        model: Ingredients,
        may_keep: Callable[[str], bool] = lambda answer: True,
    ) -> None:
        self._load, self._store, self._model, self._may_keep = load, store, model, may_keep
        self._keeps = True

    @cached_property
    def _engine(self) -> Engine:
        return self._load()

    @contextmanager
    def keeping_nothing(self) -> Iterator[None]:
        """The model itself answers every request, as it must to be timed."""
        self._keeps = False
        try:
            yield
        finally:
            self._keeps = True

    def generate(
        self, prompts: Sequence[Tokens], decoding: Decoding, advance: Advance
    ) -> list[str]:
        if decoding.sampling:
            return self._engine.generate(prompts, decoding, advance)
        asked: tuple[object, ...] = (decoding.keeps_special, *decoding.until)
        if decoding.schema is not None:
            asked += (decoding.schema,)
        keys, kept = [_key(prompt, asked) for prompt in prompts], self._read().answers
        texts = {k: each.text for k in keys for each in kept.get(k, ()) if each.holds_for(decoding)}
        new = {key: prompt for key, prompt in zip(keys, prompts, strict=True) if key not in texts}
        advance(len(keys) - len(new))
        if new:
            texts |= zip(
                new, self._engine.generate([*new.values()], decoding, advance), strict=True
            )
            cap, must_end = decoding.max_new_tokens, decoding.must_end
            answers = {
                key: (*kept.get(key, ()), Answer(text=texts[key], cap=cap, must_end=must_end))
                for key in new
                if self._may_keep(texts[key])
            }
            self._add(Replies(answers=answers))
        return [texts[key] for key in keys]

    def likelihoods(self, passages: Sequence[Passage], advance: Advance) -> list[Likelihood]:
        keys = [_key(tokens, tuple(targets)) for tokens, targets in passages]
        kept = self._read().likelihoods
        new = {key: each for key, each in zip(keys, passages, strict=True) if key not in kept}
        advance(len(keys) - len(new))
        if new:
            found = dict(zip(new, self._engine.likelihoods([*new.values()], advance), strict=True))
            self._add(Replies(likelihoods={**found}))
            kept = kept | found
        return [Likelihood(*kept[key]) for key in keys]

    def choose(self, choices: Sequence[Choice]) -> list[list[float]]:
        """Not kept: with hundreds of labels, only what `labels` keeps is small."""
        return self._engine.choose(choices)

    def labels(
        self, prompts: Sequence[Tokens], tree: LabelTree, advance: Advance
    ) -> list[tuple[str, float]]:
        asked = (hash_value(sorted(tree.paths())),)
        keys, kept = [_key(prompt, asked) for prompt in prompts], self._read().labels
        new = {key: prompt for key, prompt in zip(keys, prompts, strict=True) if key not in kept}
        advance(len(keys) - len(new))
        found, waiting = {}, [*new]
        for start in range(0, len(waiting), LABELLED_AT_ONCE):
            some = waiting[start : start + LABELLED_AT_ONCE]
            chosen = choose_labels(self._engine, [new[key] for key in some], tree, advance)
            for key, each in zip(some, chosen, strict=True):
                found[key] = (each.label, each.probability)
        if found:
            self._add(Replies(labels=found))
        return [found.get(key) or kept[key] for key in keys]

    def _read(self) -> Replies:
        """Damaged ones are asked for again."""
        entry = self._store.get(SCORES, self._model.key)
        if not self._keeps or entry is None or not self._store.may_reuse(entry):
            return Replies()
        with suppress(FileNotFoundError):  # Another run may be replacing them.
            if hash_file(entry.path / REPLIES) == entry.identity:
                return Replies.read(entry.path / REPLIES)
        return Replies()

    def _add(self, new: Replies) -> None:
        def build(out: Path) -> Output:
            old = self._read()  # Under the entry's lock, to keep what other runs have added.
            Replies(
                answers=old.answers | new.answers,
                likelihoods=old.likelihoods | new.likelihoods,
                labels=old.labels | new.labels,
            ).write(out / REPLIES)
            return Output(identity=hash_file(out / REPLIES))

        if self._keeps:
            self._store.obtain(SCORES, self._model, build, force=True)


def _key(tokens: Tokens, asked: tuple[object, ...]) -> str:
    content = f"{asked!a}\n".encode() + array("I", tokens).tobytes()
    return hashlib.sha256(content).hexdigest()[:32]
