"""People's names, as a token classifier finds them."""

import os
import re
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from xtrain_dagster.base.errors import UsageError, cause_of
from xtrain_dagster.base.home import Home
from xtrain_dagster.models.hub import local_folder
from xtrain_dagster.models.weights import Weights
from xtrain_dagster.personal_data.plain import Span
from xtrain_dagster.personal_data.redaction import PLACEHOLDERS, NamesModel

FIELD = "data.redact.names_model"
WINDOW, OVERLAP, BATCH_TOKENS = 256, 64, 2048
CLOSE_CALL = 1e-3
"""Padding and threads move a logit by far less. A closer call is made again in 64 bits."""

_PERSON = re.compile(
    r"(?:[BIESLU]-)?(?:PER|PERS|PERSON|NAME|(?:FIRST|LAST|MIDDLE|GIVEN|SUR|FULL)_?NAME)", re.I
)
_PLACEHOLDER = "|".join(map(re.escape, PLACEHOLDERS.values()))
_LETTER = r"(?:[^\W\d_\u2e80-\u9fff]|[\u0300-\u036f])"
_WORD = re.compile(
    rf"({_PLACEHOLDER})|{_LETTER}+(?:(?:-|['’](?![sS]\b|ll\b|d\b)){_LETTER}+)*|[\u2e80-\u9fff]"
)
_WITHIN_A_NAME = re.compile(r"[ \u00a0]?|(?<=\b\w)\. ?")

_loaded: dict[str, tuple[Any, Any]] = {}
_lock = threading.RLock()
"""A tokenizer takes one caller at a time."""
_passes = threading.Semaphore(2)
"""The model uses every core. With two, no request waits for the thread that redacts captures."""


def _renew_locks() -> None:
    global _lock, _passes
    _lock, _passes = threading.RLock(), threading.Semaphore(2)


os.register_at_fork(after_in_child=_renew_locks)


def person_labels(labels: Mapping[Any, str]) -> list[int]:
    """Of a config's `id2label`."""
    return [int(number) for number, label in labels.items() if _PERSON.fullmatch(str(label))]


@dataclass(frozen=True)
class _Window:
    text: int
    inputs: list[int]
    offsets: list[Span]
    judged: range
    """The tokens that have more text around them here than in the next window or the last."""


class NameFinder:
    def __init__(self, model: NamesModel, home: Home) -> None:
        self.model, self.home = model, home

    def load(self) -> tuple[Any, Any]:
        """The tokenizer and the classifier, once in a process."""
        with _lock:
            if self.model.identity not in _loaded:
                _loaded[self.model.identity] = _load(self._folder())
            return _loaded[self.model.identity]

    def find(self, texts: Sequence[str]) -> list[list[Span]]:
        """Whole words, those of one name together."""
        with _lock:
            tokenizer, classifier = self.load()
            windows = [*_windows(texts, tokenizer, classifier.config)]
        marked: list[list[Span]] = [[] for _ in texts]
        for batch in _batches(windows):
            with _passes:
                found = _classify(batch, classifier)
            for window, flags in zip(batch, found, strict=True):
                marked[window.text] += [window.offsets[n] for n in window.judged if flags[n]]
        return [_whole_names(text, spans) for text, spans in zip(texts, marked, strict=True)]

    def _folder(self) -> Path:
        model = self.model
        if model.hub_id:
            return local_folder(Weights(name=model.hub_id, identity="", commit=model.commit))
        if not (folder := model.copy_in(self.home)).is_dir():
            raise UsageError(
                f"{FIELD}: the model's copy, {folder}, is missing. Bring it from the home that the "
                "release was made in, or run the recipe with the same model, which copies it again."
            )
        return folder


def _load(folder: Path) -> tuple[Any, Any]:
    import torch
    from transformers import AutoModelForTokenClassification, AutoTokenizer

    try:
        tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        with _quietly():
            classifier, report = AutoModelForTokenClassification.from_pretrained(
                folder, dtype=torch.float32, trust_remote_code=False, output_loading_info=True
            )
    except Exception as error:  # Each format's reader has errors of its own.
        raise UsageError(f"{FIELD}: {folder} cannot be loaded: {cause_of(error)}.") from None
    if report["missing_keys"]:
        raise UsageError(f"{FIELD}: {folder} lacks weights, such as {min(report['missing_keys'])}.")
    if not tokenizer.is_fast:
        raise UsageError(f"{FIELD}: the tokenizer of {folder} cannot say where a token stands.")
    return tokenizer, classifier.eval()


@contextmanager
def _quietly() -> Iterator[None]:
    """The default model has a pooler's weights to spare, which transformers warns of at length."""
    from transformers import logging

    level = logging.get_verbosity()
    logging.set_verbosity_error()
    try:
        yield
    finally:
        logging.set_verbosity(level)


def _windows(texts: Sequence[str], tokenizer: Any, config: Any) -> Iterator[_Window]:
    longest = getattr(config, "max_position_embeddings", WINDOW + 2) - 2
    size = min(WINDOW, longest, tokenizer.model_max_length)
    overlap = min(OVERLAP, size // 4)
    for number, text in enumerate(texts):
        if not any(not word[1] for word in _WORD.finditer(text)):
            continue
        encoded = tokenizer(
            re.sub("[\ud800-\udfff]", " ", text),
            truncation=True,
            max_length=size,
            stride=overlap,
            return_overflowing_tokens=True,
            return_offsets_mapping=True,
        )
        last = len(encoded["input_ids"]) - 1
        for n, inputs in enumerate(encoded["input_ids"]):
            judged = range(
                overlap // 2 if n else 0, len(inputs) - (overlap // 2 if n < last else 0)
            )
            yield _Window(number, inputs, encoded["offset_mapping"][n], judged)


def _batches(windows: list[_Window]) -> Iterator[list[_Window]]:
    waiting = sorted(windows, key=lambda window: len(window.inputs), reverse=True)
    start = 0
    while start < len(waiting):
        length = len(waiting[start].inputs)
        batch = waiting[start : start + max(1, BATCH_TOKENS // length)]
        batch = [window for window in batch if len(window.inputs) >= 0.8 * length]
        yield batch
        start += len(batch)


def _classify(batch: list[_Window], classifier: Any) -> list[list[bool]]:
    """For each token, whether it is more likely part of a name than not."""
    flags = []
    for window, odds in zip(batch, _log_odds(batch, classifier), strict=True):
        if min(map(abs, odds)) < CLOSE_CALL:
            (odds,) = _log_odds([window], deepcopy(classifier).double())
        flags.append([each > 0 for each in odds])
    return flags


def _log_odds(batch: list[_Window], classifier: Any) -> list[list[float]]:
    import torch

    rows = [torch.tensor(window.inputs) for window in batch]
    pad = torch.nn.utils.rnn.pad_sequence
    inputs = pad(rows, batch_first=True, padding_value=classifier.config.pad_token_id or 0)
    mask = pad([torch.ones_like(row) for row in rows], batch_first=True)
    with torch.inference_mode():
        logits = classifier(input_ids=inputs, attention_mask=mask).logits
    is_person = torch.zeros(logits.shape[-1], dtype=torch.bool)
    is_person[person_labels(classifier.config.id2label)] = True
    odds = logits[..., is_person].logsumexp(-1) - logits[..., ~is_person].logsumexp(-1)
    return [each[: len(row)] for each, row in zip(odds.tolist(), rows, strict=True)]


def _whole_names(text: str, tokens: list[Span]) -> list[Span]:
    is_marked = bytearray(len(text))
    for start, end in tokens:
        is_marked[start:end] = b"\1" * (end - start)
    names: list[Span] = []
    for word in _WORD.finditer(text):
        start, end = word.span()
        if word[1] or not any(is_marked[start:end]):
            continue
        if names and _WITHIN_A_NAME.fullmatch(text, names[-1][1], start):
            start = names.pop()[0]
        names.append((start, end))
    return names
