"""The score of each field of JSON answers, and when one field has collapsed."""

from collections import Counter
from collections.abc import Iterator, Sequence

from xtrain_dagster.stages.data.eval_sets.answers import UNREADABLE, read_json, same_json
from xtrain_dagster.stages.data.eval_sets.items import Item, Task
from xtrain_dagster.stages.evaluate.report import Collapse, Slice
from xtrain_dagster.stages.evaluate.scores import TaskScores
from xtrain_dagster.stages.evaluate.slices import collapsed_parts

Path = tuple[str | None, ...]
"""Keys, with None for every item of an array."""

FIELD, WHERE_GIVEN = "field", "given field"
MOST_FIELDS, MOST_DEPTH = 200, 16
EXACT_METRICS = ("json_match", "exact_match")
"""Another metric may allow other wording, so by it a field is only reported."""
_ABSENT = object()


def field_scores(task: Task, items: Sequence[Item], own: TaskScores) -> Iterator[Slice]:
    for (column, path), part in _marks(task, items, own).items():
        score = sum(part.values) / len(part.values)
        yield Slice(column=column, value=path, items=len(part.values), score=score)


def collapsed_fields(
    task: Task,
    items: Sequence[Item],
    own: TaskScores,
    theirs: TaskScores,
    margin: float,
    alpha: float,
) -> Iterator[Collapse]:
    """Where few answers are wholly right, their score does not show that one field broke."""
    if task.metric not in EXACT_METRICS:
        return
    new, old = _marks(task, items, own), _marks(task, items, theirs)
    parts = {part: (new[part], old[part]) for part in new if part in old}
    found = {each.value: each for each in collapsed_parts(task, parts, margin, alpha)}
    yield from found.values()


def _marks(task: Task, items: Sequence[Item], own: TaskScores) -> dict[tuple[str, str], TaskScores]:
    """A field that many references lack is mostly right to leave out, so it is marked twice."""
    if task.source != "suite" or task.metric == "tool_call" or not (items and own.answers):
        return {}
    references = [read_json(item.reference) for item in items]
    if any(each is UNREADABLE for each in references):
        return {}
    counts = Counter(path for each in references for path in dict.fromkeys(_paths(each, ())))
    # A null or an empty array may stand where other references have fields.
    parents = {path[:n] for path in counts for n in range(len(path))}
    kept = {*[path for path, _ in counts.most_common() if path not in parents][:MOST_FIELDS]}
    answers, marks = [*map(read_json, own.answers)], {}
    for path in (path for path in counts if path in kept and path):
        wanted = [_at(reference, path) for reference in references]
        points = [
            100.0 * (answer is not UNREADABLE and same_json(_at(answer, path), value))
            for answer, value in zip(answers, wanted, strict=True)
        ]
        marks[FIELD, _name(path)] = scores = TaskScores.of_marks(task, points)
        given = [n for n, value in enumerate(wanted) if value not in (_ABSENT, None, [])]
        if 0 < len(given) < len(wanted):
            marks[WHERE_GIVEN, _name(path)] = scores.only(given)
    return marks


def _paths(value: object, above: Path) -> Iterator[Path]:
    if len(above) < MOST_DEPTH and value and isinstance(value, dict):
        for key, each in value.items():
            yield from _paths(each, (*above, key))
    elif len(above) < MOST_DEPTH and isinstance(value, list) and _are_objects(value):
        for each in value:
            yield from _paths(each, (*above, None))
    else:
        yield above


def _are_objects(values: list[object]) -> bool:
    return bool(values) and all(isinstance(each, dict) for each in values)


def _at(value: object, path: Path) -> object:
    if not path:
        return value
    if path[0] is None and isinstance(value, list):
        found = [_at(each, path[1:]) for each in value]
        return found if any(each is not _ABSENT for each in found) else _ABSENT
    if isinstance(value, dict) and path[0] in value:
        return _at(value[path[0]], path[1:])
    return _ABSENT


def _name(path: Path) -> str:
    """As in `order.lines[].sku`."""
    steps = (
        "[]" if key is None else f"[{key!r}]" if not key or {*key} & {*".[]"} else f".{key}"
        for key in path
    )
    return "".join(steps).removeprefix(".")
