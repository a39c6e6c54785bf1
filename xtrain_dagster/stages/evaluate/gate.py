"""From item-by-item scores to a verdict. It loads no model and reads no file."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import islice

from xtrain_dagster.base.numbers import delta_text, interval_text, score_text
from xtrain_dagster.stages.data.eval_sets.items import Item, Task
from xtrain_dagster.stages.evaluate.feedback_items import on_others, without_feedback
from xtrain_dagster.stages.evaluate.fields import collapsed_fields, field_scores
from xtrain_dagster.stages.evaluate.paired import Difference, compare, score_interval
from xtrain_dagster.stages.evaluate.report import TITLES, Comparison, Flip, Report, Role, TaskReport
from xtrain_dagster.stages.evaluate.rules import Rules
from xtrain_dagster.stages.evaluate.scores import ModelScores, TaskScores
from xtrain_dagster.stages.evaluate.slices import collapses, confusions_of, slices_of

FLIPS_SHOWN, FLIP_CHARACTERS = 50, 2000
COLLAPSES_NAMED = 3
FEWEST_LOST, MOST_LOST = 3, 0.2
# One item in a hundred is a difference of exactly -1, whatever its last bits say.
ROUNDING = 1e-9
ORDER: tuple[Role, ...] = ("live", "champion", "unquantized", "baseline", "trivial")


@dataclass(frozen=True)
class Rival:
    role: Role
    name: str
    scores: ModelScores
    unseen: Mapping[str, Sequence[int]] = field(default_factory=dict)
    """For a task with items that it was trained on, the positions of the others."""

    def __str__(self) -> str:
        return f"{TITLES[self.role]} ({self.name})"


def assess(
    rules: Rules,
    candidate: ModelScores,
    rivals: Sequence[Rival],
    items: Mapping[str, Sequence[Item]] | None = None,
) -> Report:
    """`items` give the slices, and show which answers got worse."""
    rivals = sorted(rivals, key=lambda rival: ORDER.index(rival.role))
    reports, reasons = [], list[tuple[Role, str]]()
    for task in rules.tasks:
        own, asked = candidate.tasks.get(task.name), (items or {}).get(task.name, ())
        if own is None or _fault(task, own):
            reasons.append(("live", f"{task.name}: the candidate {_fault(task, own)}."))
            reports.append(TaskReport(task=task, score=None))
            continue
        comparisons: list[Comparison] = []
        for rival in (each for each in rivals if _is_compared(rules, task, each)):
            if fault := _fault(task, rival.scores.tasks.get(task.name), own):
                said = f"{task.name}: {rival} {fault}, so nothing can be compared."
                reasons.append((rival.role, said))
                continue
            found = _comparison(rules, task, own, rival, asked)
            # The live release is often the champion too, and then one reason will do.
            if not any(each.refused and each.name == rival.name for each in comparisons):
                reasons += [(rival.role, said) for said in _reasons(task, rival, found)]
            comparisons.append(found)
        reports.append(
            TaskReport(
                task=task,
                score=own.score(task),
                interval=score_interval(task, own),
                comparisons=tuple(comparisons),
                slices=tuple(slices_of(task, asked, own)),
                confusions=tuple(confusions_of(task, asked, own)),
                fields=tuple(field_scores(task, asked, own)),
                without_feedback=without_feedback(task, asked, own),
            )
        )
    today = [each for each in reports if each.task.basis == "today"]
    return Report(
        verdict="fail" if reasons else "pass" if rules.gated else "ungated",
        weights=candidate.weights,
        reasons=tuple(said for _, said in sorted(reasons, key=lambda r: ORDER.index(r[0]))),
        scores={each.task.name: each.score for each in today if each.score is not None},
        beats_champion=not reasons and _beats_champion(reports),
        report_only=bool(today) and not rules.gated,
        tasks=tuple(today),
        earlier=tuple(each for each in reports if each.task.basis != "today"),
        alpha=rules.alpha,
    )


def _is_compared(rules: Rules, task: Task, rival: Rival) -> bool:
    has_answer = rival.role != "trivial" or task.name in rival.scores.tasks
    return has_answer and rules.applies(task, rival.role)


def _fault(task: Task, scores: TaskScores | None, partner: TaskScores | None = None) -> str | None:
    if scores is None:
        return "has no score"
    if not scores.is_finite:
        return "has a score that is not a number (NaN or infinite)"
    unpaired = partner is not None and len(partner.values) != len(scores.values)
    if scores.fingerprint != task.fingerprint or unpaired:
        return "was scored on other items"
    return None


def _comparison(
    rules: Rules, task: Task, own: TaskScores, rival: Rival, items: Sequence[Item]
) -> Comparison:
    theirs, threshold = rival.scores.tasks[task.name], rules.threshold(task, rival.role)
    if unseen := rival.unseen.get(task.name):
        own, theirs, items = own.only(unseen), theirs.only(unseen), [items[n] for n in unseen]
    found = compare(task, own, theirs, rules.alpha)
    score, own_score = theirs.score(task), own.score(task)
    assert score is not None
    assert own_score is not None
    dropped, rose = found.p_drop < rules.alpha, found.p_gain < rules.alpha
    margin, fell, collapsed = None, False, []
    if threshold is not None and rival.role == "trivial":
        fell = found.delta < threshold + ROUNDING and own_score < 100 - ROUNDING
    elif threshold is not None and rival.role == "baseline":
        fell = found.delta < threshold - ROUNDING
    elif threshold is not None:
        widest = rules.margin(task, threshold, score)
        collapsed = list(collapses(task, items, own, theirs, widest, rules.alpha))
        collapsed += collapsed_fields(task, items, own, theirs, widest, rules.alpha)
        # Both models have learnt the trained rows by heart, so only a collapse tells anything.
        if task.basis != "trained":
            margin = widest if rival.role == "live" else None
            is_past_margin = margin is not None and found.delta < margin - ROUNDING
            fell = is_past_margin or _is_lucky_tie(task, found, len(own.values), margin)
            fell = fell or (dropped and found.delta < threshold - ROUNDING)
    return Comparison(
        role=rival.role,
        name=rival.name,
        score=score,
        own_score=own_score,
        items=len(unseen) if unseen else task.items,
        delta=found.delta,
        interval=found.interval,
        p_drop=found.p_drop,
        clear="drop" if dropped else "gain" if rose else None,
        detectable_drop=found.detectable,
        lost=found.lost,
        gained=found.gained,
        threshold=threshold,
        margin=margin,
        fell=fell,
        collapsed=tuple(collapsed),
        refused=fell or bool(collapsed),
        flips=tuple(islice(_flips(task, items, theirs, own), FLIPS_SHOWN)),
        fields=tuple(field_scores(task, items, theirs)),
        without_feedback=on_others(task, items, own, theirs, rules.alpha),
    )


def _is_lucky_tie(task: Task, found: Difference, items: int, margin: float | None) -> bool:
    """Where one item outweighs the margin, a few lucky ones can hide many that were lost."""
    is_small = task.unit == "points" and margin is not None and 100 / items > -margin
    is_tie = found.lost == found.gained and abs(found.delta) < ROUNDING
    return is_small and is_tie and found.lost >= max(FEWEST_LOST, MOST_LOST * items)


def _flips(task: Task, items: Sequence[Item], old: TaskScores, new: TaskScores) -> Iterator[Flip]:
    if not old.answers or not new.answers:
        return
    sign = 1 if task.higher_is_better else -1
    for n, item in enumerate(items):
        if sign * new.values[n] < sign * old.values[n]:
            texts = (item.prompt, item.reference, old.answers[n], new.answers[n])
            prompt, reference, before, after = map(shortened, texts)
            reasons = (old.reasons[n], new.reasons[n]) if old.reasons and new.reasons else ()
            yield Flip(
                id=item.id,
                prompt=prompt,
                reference=reference,
                before=before,
                after=after,
                reasons=tuple(map(shortened, reasons)),
            )


def shortened(text: str) -> str:
    return text if len(text) <= FLIP_CHARACTERS else text[:FLIP_CHARACTERS] + "…"


def score_against(task: Task, found: Comparison, rival: str) -> str:
    return (
        f"{task.title}: {score_text(task, found.own_score)} against "
        f"{score_text(task, found.score)} for {rival} on {found.items} items"
    )


def _reasons(task: Task, rival: Rival, found: Comparison) -> Iterator[str]:
    scores = f"{score_against(task, found, str(rival))}."
    difference = (
        f"The difference of {delta_text(task, found.delta)} "
        f"(95% interval {interval_text(found.interval)})"
    )
    if found.fell and rival.role == "trivial":
        yield f"{scores} A first release must do better than one fixed answer."
    elif found.fell and rival.role == "baseline":
        yield f"{scores} {difference} is below the threshold of {found.threshold:+g}."
    elif found.fell and found.clear == "drop":
        yield (
            f"{scores} {difference} is below the threshold of {found.threshold:+g}, and the drop "
            f"is clear (p = {found.p_drop:.2g})."
        )
    elif found.fell and abs(found.delta) < ROUNDING:
        yield f"{scores} That tie hides {found.lost} items that got worse, too many for so few."
    elif found.fell and found.margin is not None:
        yield f"{scores} {difference} is past the margin of {delta_text(task, found.margin)}."
    for part in found.collapsed[:COLLAPSES_NAMED]:
        yield (
            f"{task.title}: {part.column} {part.value[:80]!r} collapsed, to "
            f"{score_text(task, part.score)} against {score_text(task, part.before)} for {rival} "
            f"on its {part.items} items."
        )
    if more := len(found.collapsed[COLLAPSES_NAMED:]):
        yield f"{task.name}: {more} more collapsed against {rival}."


def _beats_champion(reports: Sequence[TaskReport]) -> bool:
    """A gain on one task must not lower the bar on another, or losses there could add up."""
    counted = [
        (found, found.threshold)
        for each in reports
        if (found := each.against("champion")) and found.threshold is not None
    ]
    holds = all(found.delta >= min(threshold, 0) - ROUNDING for found, threshold in counted)
    return holds and any(found.clear == "gain" for found, _ in counted)
