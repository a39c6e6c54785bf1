"""Documents as the passages that a teacher would write questions on."""

from collections import Counter
from dataclasses import replace

from xtrain_dagster.apps.init.options import InitOptions
from xtrain_dagster.apps.init.sample import (
    SourceSample,
    cause_at,
    parse_sample,
    reader_of_rows,
    take_sample,
)
from xtrain_dagster.apps.init.survey import Survey, survey
from xtrain_dagster.apps.init.waiting import waiting_rows
from xtrain_dagster.base.errors import UsageError
from xtrain_dagster.core.invocation import Invocation
from xtrain_dagster.stages.data.parse import Parsed, ParseRules
from xtrain_dagster.stages.data.readers.suffixes import PROSE, is_document, is_table, type_suffix
from xtrain_dagster.stages.data.sources.local import is_data, scan

FOR_DOCUMENTS = "For a teacher to write questions on its documents, use --generate questions."


def look_at(invocation: Invocation, place: str, options: InitOptions) -> Survey:
    """As documents where that was asked for or nothing else would do, and otherwise as rows."""
    has_said = (
        options.generate
        or options.labels
        or options.input
        or options.kind not in (None, "conversation")
    )
    names = _file_names(invocation)
    if options.generate == "questions" or (not has_said and _are_mostly_not_text(names)):
        if options.input or options.output:
            raise UsageError("Documents have no columns. Leave out --input and --output.")
        return _survey_documents(invocation, place)
    is_mixed = any(map(is_table, names)) and any(map(_is_more_than_a_note, names))
    hint = f" {FOR_DOCUMENTS}" if is_mixed else ""
    try:
        found = survey(invocation, place, options)
    except UsageError as error:
        if not is_mixed:
            raise
        raise UsageError(f"{error}{hint}") from None
    has_only_documents_to_ask = is_mixed and not found.generate and not has_said
    if options.wants_teacher and (found.kind == "text" or has_only_documents_to_ask):
        return _survey_documents(invocation, place)
    if options.wants_teacher and not found.generate:
        raise UsageError(
            f"{place} has no prompt without an answer, so a teacher has nothing to write. Its "
            f"rows were read from {', '.join(found.used)}. If one of those holds no answers, name "
            f"the prompts' column alone with --input.{hint}"
        )
    if found.kind == "text" and options.wants_judge:
        raise UsageError(
            f"{place} is plain text, with no answers to judge. Add --generate questions."
        )
    unread = (name for name in names if name not in found.files)
    return replace(found, has_unread_documents=any(map(_is_more_than_a_note, unread)))


def _file_names(invocation: Invocation) -> list[str]:
    data = invocation.recipe.data
    if data.source != "local":
        return []
    # Whether a broken link matters depends on what is read, which is not known yet.
    found = scan(str(data.path), "data.path", invocation.file, lambda name, is_folder: False)
    return [each.name for each in found]


def _is_more_than_a_note(name: str) -> bool:
    """A document, other than a README or a licence."""
    return is_document(name) and (type_suffix(name) not in PROSE or is_data(name, "text"))


def _are_mostly_not_text(names: list[str]) -> bool:
    """Whether the files are documents, most of which `cpt` could not read: PDF, Word or HTML."""
    if any(is_table(name) and is_data(name, "conversation") for name in names):
        return False
    rich = [name for name in names if is_document(name) and type_suffix(name) not in PROSE]
    return len(rich) > sum(is_data(name, "text") for name in names)


def _survey_documents(invocation: Invocation, place: str) -> Survey:
    """A table among the documents holds people's own questions and answers."""
    sample = take_sample(invocation, "documents", ())
    rules = ParseRules("conversation", generate="questions")
    parsed = parse_sample(sample, rules)
    passages = waiting_rows(parsed)
    if not passages:
        raise UsageError(" ".join([f"{place} has no text to write questions on.", *sample.notices]))
    _require_questions(parsed, sample, rules, place, invocation.recipe.data.max_invalid_fraction)
    rows = [each.as_row() for _, each in parsed if not each.reason]
    dropped = Counter(str(each.reason) for _, each in parsed if not each.row)
    scale = sample.total / len(sample.records)
    return Survey(
        kind="conversation",
        columns={},
        rows=rows,
        total=round(len(rows) * scale),
        dropped={reason: round(count * scale) for reason, count in dropped.most_common()},
        files=list(sample.files),
        file_types=sorted({type_suffix(name)[1:].upper() for name in sample.files}),
        formats=["documents"],
        used=["text"],
        left_out=[],
        id_column=None,
        why_no_id="",
        notices=sample.notices,
        waiting=passages,
        total_waiting=round(len(passages) * scale),
        generate="questions",
        every_row=reader_of_rows(sample, rules),
    )


def _require_questions(
    parsed: list[tuple[str, Parsed]],
    sample: SourceSample,
    rules: ParseRules,
    place: str,
    allowed: float,
) -> None:
    invalid = [(file, each) for file, each in parsed if each.reason == "invalid"]
    if len(invalid) > allowed * len(parsed):
        file, first = min(invalid, key=lambda found: (found[0], found[1].line))
        raise UsageError(
            f"{cause_at(file, first, sample, rules)}. A table among documents is read as people's "
            f"questions and answers. Name its columns question and answer, or move it out "
            f"of {place}."
        )
