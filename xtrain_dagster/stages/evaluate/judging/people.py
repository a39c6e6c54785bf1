"""Reading `eval.judge.verdicts`: answers that people have accepted or rejected."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from xtrain_dagster.base.errors import UsageError
from xtrain_dagster.personal_data.redactor import Redactor
from xtrain_dagster.stages.data import columns
from xtrain_dagster.stages.data.columns import Fields
from xtrain_dagster.stages.data.dialogue import prompt_of, with_system
from xtrain_dagster.stages.data.excluded_hashes import Exclusions
from xtrain_dagster.stages.data.excluded_questions import excluded_questions, names_of
from xtrain_dagster.stages.data.parse import as_object
from xtrain_dagster.stages.data.readers.file import read_records
from xtrain_dagster.stages.data.readers.record import Hints
from xtrain_dagster.stages.data.values import BadFileError, BadRowError, as_text, parsed_or_text
from xtrain_dagster.stages.evaluate.judging.prompt import Attempt

FIELD = "eval.judge.verdicts"
ANSWER = ("model_answer", "prediction", "candidate", "response", "completion", "output", "answer")
REFERENCES = (
    "references", "reference", "reference_answers", *columns.REFERENCE, "gold_answers",
    "gold_answer", "gold", "expected_answer", "expected_output", "expected", "answers",
    "correct_answer", "ideal", "target",
)  # fmt: skip
VERDICT = (
    "acceptable", "acceptable?", "accepted", "verdict", "human_verdict", "human_label",
    "judgement", "judgment", "correct", "is_correct", "label",
)  # fmt: skip
YES = "true yes y t 1 1.0 acceptable accepted accept correct right good pass passed ok"
NO = "false no n f 0 0.0 -1 unacceptable rejected reject incorrect wrong bad fail failed"
SPELLINGS = {
    **dict.fromkeys(YES.split(), True),
    **dict.fromkeys([*NO.split(), "not acceptable"], False),
}


@dataclass(frozen=True)
class PersonsVerdict:
    attempt: Attempt
    is_acceptable: bool
    suite: str | None = None
    """The only one that it is meant for."""


def read_verdicts(
    path: Path, exclusions: Exclusions | None = None, redactor: Redactor | None = None
) -> list[PersonsVerdict]:
    """In the file's order. No row may go missing, but those on an excluded row's question."""
    verdicts = []
    try:
        with path.open("rb", buffering=0) as file:
            for line, record in read_records(file, path.name, Hints(split="test")):
                try:
                    verdicts.append(_verdict(f"{path.name}:{line}", Fields(as_object(record))))
                except BadRowError as error:
                    raise BadFileError(f"{error}. Mend or remove this row.", line) from None
    except BadFileError as error:
        raise UsageError(f"{FIELD}: {error.at(str(path))}") from None
    except OSError as error:
        raise UsageError(f"{FIELD}: cannot read {path}: {error.strerror}.") from None
    verdicts = _not_excluded(verdicts, exclusions)
    if redactor:
        verdicts = _not_excluded(redactor.batch(_redacted, verdicts, None), exclusions)
    for suite in dict.fromkeys(each.suite for each in verdicts) or [None]:
        if len({each.is_acceptable for each in verdicts if each.suite in (None, suite)}) < 2:
            which = f" for the suite {suite}" if suite else ""
            raise UsageError(
                f"{FIELD}: {path} must hold both accepted and rejected answers{which}, or it "
                "cannot tell a judge from one that always says the same. Add some."
            )
    return verdicts


def _not_excluded(
    verdicts: list[PersonsVerdict], exclusions: Exclusions | None
) -> list[PersonsVerdict]:
    questions = [(each.attempt.messages, each.attempt.references) for each in verdicts]
    out = excluded_questions(questions, exclusions) if exclusions else ()
    return [each for n, each in enumerate(verdicts) if n not in out]


def _redacted(redactor: Redactor, verdict: PersonsVerdict, _: object) -> PersonsVerdict:
    old = verdict.attempt
    messages = tuple(map(redactor.turn, old.messages))
    references = tuple(map(redactor.text, old.references))
    about = tuple(dict.fromkeys([*old.about, *names_of((messages, references))]))
    attempt = Attempt(old.id, messages, references, redactor.text(old.answer), about)
    return replace(verdict, attempt=attempt)


def _verdict(place: str, fields: Fields) -> PersonsVerdict:
    answer, verdict = (_column(fields, names) for names in (ANSWER, VERDICT))
    if "query" in fields and not fields.keys() & set(columns.PROMPT):
        fields.rename("query", "question")
    turns = prompt_of(fields) or []
    if not any(turn["role"] == "user" and turn["content"].strip() for turn in turns):
        raise BadRowError("it has no question, prompt or messages")
    if answer:
        text = as_text(fields[answer])
    elif turns[-1]["role"] == "assistant":
        text = turns.pop()["content"]
    else:
        raise BadRowError(f"it has no column answer, only {', '.join(fields)[:200]}")
    if verdict is None:
        raise BadRowError(f"it has no column acceptable, only {', '.join(fields)[:200]}")
    said = " ".join(as_text(fields[verdict]).casefold().split())
    if said not in SPELLINGS:
        raise BadRowError(f"its {verdict}, {said[:40]!r}, is neither yes nor no")
    # Beside a `prediction` or a `response`, `answer` is the right one.
    source = _column(fields, REFERENCES if answer == "answer" else (*REFERENCES, "answer"))
    references = _references(source, fields[source]) if source else ()
    messages = tuple(with_system(turns, fields))
    attempt = Attempt(place, messages, references, text, names_of((messages, references)))
    return PersonsVerdict(attempt, SPELLINGS[said], as_text(fields.get("suite")).strip() or None)


def _column(fields: Fields, names: tuple[str, ...]) -> str | None:
    """A blank cell counts: an empty answer may have been judged too."""
    return next((name for name in names if name in fields), None)


def _references(column: str, cell: Any) -> tuple[str, ...]:
    """A table holds a list as its text. In a column for one reference, a list may be the answer."""
    is_plural = column.endswith("s")
    # Question-answering sets list all the right ones under `answer`.
    listed = parsed_or_text(cell) if is_plural or column == "answer" else cell
    if not isinstance(listed, list) or not (is_plural or all(isinstance(e, str) for e in listed)):
        listed = [cell]
    return tuple(text for text in map(as_text, listed) if text.strip())
