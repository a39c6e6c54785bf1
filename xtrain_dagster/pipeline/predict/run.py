"""Answering a file: refuse what cannot work, answer chunk by chunk, then write the output."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, suppress
from dataclasses import dataclass
from itertools import islice

from xtrain_dagster.base.device import Device
from xtrain_dagster.base.errors import StageError, UsageError, XtrainError
from xtrain_dagster.base.hashing import hash_value
from xtrain_dagster.base.home import Home
from xtrain_dagster.base.numbers import first_few
from xtrain_dagster.base.version import VERSION
from xtrain_dagster.core.stage import Reporter
from xtrain_dagster.inference.engine import NotANumberError
from xtrain_dagster.pipeline.predict.inputs import Inputs, find_files
from xtrain_dagster.pipeline.predict.journal import Begun, Journal, journal_of
from xtrain_dagster.pipeline.predict.notes import NoteHeading, PredictionNotes, noted_rows
from xtrain_dagster.pipeline.predict.output import check_output, check_size, is_among, write_output
from xtrain_dagster.pipeline.predict.predicted import Predicted, Request
from xtrain_dagster.pipeline.predict.questions import Questions
from xtrain_dagster.pipeline.predict.survey import ADDED, Survey, survey
from xtrain_dagster.pipeline.predict.trained import trained_on
from xtrain_dagster.pipeline.predict.writers.rows import OutputRow, Rows
from xtrain_dagster.recipe.load import RecipeFile
from xtrain_dagster.releases.registry import Registry
from xtrain_dagster.releases.release import Release
from xtrain_dagster.releases.released import Released, open_release
from xtrain_dagster.stages.data.sources.local import with_digests
from xtrain_dagster.store.store import Store

CHUNK_ROWS = 256
"""What a kill loses at most. A batch decides the last bits of its answers, so it is fixed."""
SYSTEM_CHARACTERS_A_CHUNK, MOST_CHUNKS_AS_ONE = 100, 8

Lease = Callable[[], AbstractContextManager[Device]]


def run_prediction(
    file: RecipeFile,
    request: Request,
    lease: Lease,
    reporter: Reporter,
    before_writing: Callable[[], list[str]] = list,
) -> Predicted:
    """`before_writing` gives notices."""
    home, output = Home.from_environment(), request.output
    registry, store = Registry.of(home, file.name), Store(home.store)
    check_output(output)
    found, notices = find_files(request.path, request.path_field, file)
    if is_among(output, request.path, file, found):
        raise UsageError(
            f"{output} is the input, or would be read as a part of it. Choose another."
        )
    with ExitStack() as stack:
        journal = stack.enter_context(journal_of(output.resolve()))
        registry.usable(request.release)
        files = with_digests(found, store)
        options = [request.input_column, request.split, request.max_new_tokens, CHUNK_ROWS, VERSION]
        key = hash_value([[(each.name, each.digest) for each in files], file.name, options])
        listing = _release(registry, request.release, key, journal.begun(), notices)
        stack.callback(registry.hold(listing.number).release)
        release = open_release(folder := registry.folder(listing.number))
        if release.answering.labels and request.max_new_tokens:
            raise UsageError("--max-new-tokens: this release answers with labels. Leave it out.")
        trained, unread = trained_on(folder, release, file, store), dict[str, None]()
        questions = Questions(trained, request.input_column, release.answering.labels)
        hints = questions.hints(request.split, unread.setdefault)
        inputs = Inputs(request.path, files, hints, store)
        surveyed = survey(inputs, questions, request.column_field)
        check_size(output, surveyed.rows, len(surveyed.names) + len(ADDED))
        notices += _notices(listing, surveyed, [*unread], questions)
        work = _Work(release, inputs, questions, surveyed, journal, reporter)
        resumed = journal.begin(_begun(key, listing))
        if resumed:
            reporter.log(f"Continuing after {resumed:,} of {surveyed.rows:,} rows.")
        if resumed < surveyed.rows:
            with lease() as device:
                work.answer(resumed, device, request.max_new_tokens)
        heading = NoteHeading.of(listing.number, request.input_column, surveyed.names.values())
        notes = PredictionNotes(home, file.name)
        notices += notes.write(key, heading, noted_rows(inputs, journal, questions))
        notices += before_writing()
        notices += write_output(output, Rows([*surveyed.names.values(), *ADDED], work.rows))
        predicted = Predicted.of(journal.answers(), listing.number, output, resumed, notices)
        journal.clear()
    return predicted


@dataclass(frozen=True)
class _Work:
    release: Released
    inputs: Inputs
    questions: Questions
    surveyed: Survey
    journal: Journal
    reporter: Reporter

    def answer(self, done: int, device: Device, cap: int | None) -> None:
        self.reporter.progress(done, self.surveyed.rows, "rows")
        # Torch must load after the card is chosen.
        from xtrain_dagster.pipeline.predict.answers import Answerer
        from xtrain_dagster.pipeline.release_engine import release_engine
        from xtrain_dagster.pipeline.released_model import ReleasedModel

        shown = done

        def advance(more: int) -> None:
            nonlocal shown
            shown += more
            self.reporter.progress(shown, self.surveyed.rows, "rows")

        model, rows = ReleasedModel(self.release), islice(self.inputs, done, None)
        with release_engine(model, device, self.reporter.log) as opened:
            answerer = Answerer(model, opened, self.questions, cap)
            while chunk := [*islice(rows, _chunk_rows(self.release))]:
                try:
                    self.journal.add(answerer.answer(chunk, advance))
                except NotANumberError:
                    raise StageError(
                        f"{self.release.weights.name} gave NaN on {device.name}, for a row from "
                        f"{chunk[0].file}:{chunk[0].line} on. Check its files with xtrain verify."
                    ) from None
                done += len(chunk)
                advance(done - shown)

    def rows(self) -> Iterator[OutputRow]:
        names, number = self.surveyed.names, self.release.listing.number
        for row, answer in zip(self.inputs, self.journal.answers(), strict=True):
            values = {names[name]: value for name, value in row.values.items()}
            added = (answer.prediction, answer.confidence, number, answer.error)
            yield OutputRow(values | dict(zip(ADDED, added, strict=True)), row.schema)


def _chunk_rows(release: Released) -> int:
    """Each slot of llama-server reads the system prompt anew for each chunk.

    Beside a label's few tokens a long one would take most of the time, so its chunks are larger.
    """
    if not (release.weights.gguf and release.answering.labels):
        return CHUNK_ROWS
    size = len(release.answering.system_prompt or "")
    return CHUNK_ROWS * min(1 + size // SYSTEM_CHARACTERS_A_CHUNK, MOST_CHUNKS_AS_ONE)


def _begun(key: str, listing: Release) -> Begun:
    return Begun(request=key, release=listing.number, listed=f"{listing.weights} {listing.bundle}")


def _release(
    registry: Registry, number: int | None, key: str, begun: Begun | None, notices: list[str]
) -> Release:
    """A file that was begun with one release is finished with it, though another be live now."""
    asked = registry.usable(number)
    if number is None and begun and begun.release != asked.number:
        with suppress(XtrainError):  # It is gone, so the file is begun anew.
            if _begun(key, earlier := registry.usable(begun.release)) == begun:
                notices.append(
                    f"Release {asked.number} is live now, but the file was begun with release "
                    f"{earlier.number}. Run the command again for the live one's answers."
                )
                return earlier
    return asked


def _notices(
    listing: Release, surveyed: Survey, unread: list[str], questions: Questions
) -> Iterator[str]:
    if listing.verdict == "ungated":
        yield f"Release {listing.number} is ungated: no task or validation set judged it."
    if not surveyed.rows:
        yield "The input has no rows."
    if unread:
        yield f"Not read: {first_few(unread)}."
    if surveyed.paragraphs:
        yield "Blank lines part the text into rows, and some of those hold several lines."
    if unasked := sorted(questions.unasked):
        yield f"The model was not shown {first_few(unasked)}: its test prompts had no such part."
    if made_up := sorted(questions.made_up):
        yield (
            f"data.transform reads {first_few(made_up)}, which the input lacks. That was taken for "
            "the answer. If it shapes the prompt too, add it to the input."
        )
    for name, new in surveyed.names.items():
        if name != new:
            yield f"The input's column {name} is written as {new}."
