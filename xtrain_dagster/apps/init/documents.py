"""Documents as the passages that a teacher would write questions on."""

from collections import Counter

from xtrain_dagster.apps.init.options import InitOptions
from xtrain_dagster.apps.init.sample import parse_sample, take_sample
from xtrain_dagster.apps.init.survey import Survey, survey
from xtrain_dagster.apps.init.waiting import waiting_rows
from xtrain_dagster.base.errors import UsageError
from xtrain_dagster.core.invocation import Invocation
from xtrain_dagster.stages.data.parse import ParseRules
from xtrain_dagster.stages.data.readers.suffixes import PROSE, is_document, is_table, type_suffix
from xtrain_dagster.stages.data.sources.local import is_data, scan


def look_at(invocation: Invocation, place: str, options: InitOptions) -> Survey:
    """As documents where that was asked for or nothing else would do, and otherwise as rows."""
    has_said = (
        options.generate
        or options.labels
        or options.input
        or options.kind not in (None, "conversation")
    )
    if options.generate == "questions" or (not has_said and _are_mostly_not_text(invocation)):
        if options.input or options.output:
            raise UsageError("Documents have no columns. Leave out --input and --output.")
        return _survey_documents(invocation, place)
    found = survey(invocation, place, options)
    if found.kind == "text" and options.wants_teacher:
        return _survey_documents(invocation, place)
    if options.wants_teacher and not found.generate:
        raise UsageError(
            f"{place} has no prompt without an answer, so a teacher has nothing to write. Its "
            f"rows were read from {', '.join(found.used)}. If one of those holds no answers, name "
            "the prompts' column alone with --input."
        )
    if found.kind == "text" and options.wants_judge:
        raise UsageError(
            f"{place} is plain text, with no answers to judge. Add --generate questions."
        )
    return found


def _are_mostly_not_text(invocation: Invocation) -> bool:
    """Whether the files are documents, most of which `cpt` could not read: PDF, Word or HTML."""
    if invocation.recipe.data.source != "local":
        return False
    names = [
        each.name for each in scan(str(invocation.recipe.data.path), "data.path", invocation.file)
    ]
    if any(is_table(name) and is_data(name, "conversation") for name in names):
        return False
    rich = [name for name in names if is_document(name) and type_suffix(name) not in PROSE]
    return len(rich) > sum(is_data(name, "text") for name in names)


def _survey_documents(invocation: Invocation, place: str) -> Survey:
    """A table among the documents holds people's own questions and answers."""
    sample = take_sample(invocation, "documents", ())
    parsed = parse_sample(sample, ParseRules("conversation", generate="questions"))
    passages = waiting_rows(parsed)
    if not passages:
        raise UsageError(" ".join([f"{place} has no text to write questions on.", *sample.notices]))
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
    )
