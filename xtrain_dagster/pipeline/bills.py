"""What a run would still ask of its teacher and its judge, and where its rows would go."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pkgutil import resolve_name

from xtrain_dagster.base.errors import UsageError
from xtrain_dagster.base.record import Record
from xtrain_dagster.base.redaction import without_secrets
from xtrain_dagster.core.stage import Silence
from xtrain_dagster.pipeline.plan import every_step
from xtrain_dagster.pipeline.run import Run
from xtrain_dagster.recipe.inputs import asked_models
from xtrain_dagster.stages.asking.pins import PinnedModel, pin_asked
from xtrain_dagster.stages.asking.request import Spending
from xtrain_dagster.stages.asking.respondent import Respondent
from xtrain_dagster.stages.asking.shares import Share


class Bill(Record):
    model: str
    url: str | None
    """Where rows are sent, with its secrets hidden. None for a model that xtrain runs."""
    shares: tuple[Share, ...]
    total: Spending
    """Of the shares that are known."""
    is_complete: bool
    cap: str | None
    """What a cap would say as it stopped the run."""
    cap_is_certain: bool
    """False where the cap is passed only by shares that are upper bounds."""


def bills(run: Run, to: str) -> dict[str, Bill]:
    """By `teacher` and `eval.judge`. Nothing is asked, and no key is needed."""
    invocation = run.invocation
    if not (specs := asked_models(invocation.recipe)):
        return {}
    steps = every_step(run, to)
    stages = [stage for stage in run.lineage([to]) if stage.estimates]
    due = [stage for stage in stages if steps[stage.name].action in ("build", "depends")]
    found = [(s, share) for s in due for name in s.estimates for share in resolve_name(name)(run)]
    purposes = Counter(share.purpose for _, share in found)
    shares = [
        replace(share, purpose=f"{share.purpose}, for {stage.name}")
        if purposes[share.purpose] > 1
        else share
        for stage, share in found
    ]
    return {
        field: _bill(
            pin_asked(invocation, spec, field), [s for s in shares if s.field == field], run
        )
        for field, spec in specs.items()
    }


def _bill(model: PinnedModel, shares: Sequence[Share], run: Run) -> Bill:
    def cap_on(spending: Spending) -> str | None:
        try:
            Respondent(model, run.invocation, Silence()).require_budget(spending)
        except UsageError as error:
            return str(error)
        return None

    total, url = _total(model, shares), model.spec.url
    needed = [share for share in shares if share.is_needed]
    certain = cap_on(_total(model, [share for share in needed if not share.is_most]))
    if cap_on(total):
        note = "the cap may leave these out, which stops no run"
        shares = [share if share.is_needed else replace(share, note=note) for share in shares]
    return Bill(
        model=model.name,
        url=url and str(without_secrets(url, "url")),
        shares=(*shares,),
        total=total,
        is_complete=all(share.spending is not None for share in shares),
        cap=certain or cap_on(_total(model, needed)),
        cap_is_certain=certain is not None,
    )


def _total(model: PinnedModel, shares: Sequence[Share]) -> Spending:
    known = [share.spending for share in shares if share.spending is not None]
    return Spending(
        requests=sum(each.requests for each in known),
        stored=sum(each.stored for each in known),
        prompt_tokens=sum(each.prompt_tokens for each in known),
        completion_tokens=sum(each.completion_tokens for each in known),
        cost=sum(each.cost or 0.0 for each in known) if model.spec.price else None,
        saved=sum(each.saved or 0.0 for each in known) if model.spec.price else None,
        is_estimate=True,
        repeated=sum(each.repeated for each in known),
    )
