"""What `xtrain plan` says of a teacher or a judge."""

from collections.abc import Iterator

from xtrain_dagster.pipeline.bills import Bill
from xtrain_dagster.stages.asking.caps import cost_text
from xtrain_dagster.stages.asking.request import Spending
from xtrain_dagster.stages.asking.shares import Share


def bill_lines(field: str, bill: Bill) -> Iterator[str]:
    who = f"The {field.removeprefix('eval.')}, {bill.model},"
    if bill.url:
        yield f"{who} is an endpoint. Rows leave this machine for {bill.url}"
    else:
        yield f"{who} is run by xtrain. No row leaves this machine for it."
    if not bill.shares:
        yield "  This run would ask it nothing."
    for share in bill.shares:
        yield f"  {share.purpose}: {_share_text(share)}"
    known = [share for share in bill.shares if share.spending is not None]
    if len(known) > 1:
        label = "in all" if bill.is_complete else "in all, of what is known"
        yield f"  {label}: {_figures(bill.total, any(share.is_most for share in known))}."
    if bill.cap:
        yield f"  A cap {'would' if bill.cap_is_certain else 'may'} stop the run. {bill.cap}"


def _share_text(share: Share) -> str:
    text = _figures(share.spending, share.is_most) if share.spending else "not estimated"
    return f"{text} ({share.note.rstrip('.')})." if share.note else f"{text}."


def _figures(spending: Spending, is_most: bool) -> str:
    noun = "request" if spending.requests == 1 else "requests"
    text = f"{'up to ' if is_most else ''}{spending.requests:,} {noun}"
    if spending.prompt_tokens:
        text += f", about {spending.prompt_tokens:,} tokens in"
        text += f" and {spending.completion_tokens:,} out"
        if spending.cost is not None:
            text += f", costing about {cost_text(spending.cost)}"
    return f"{text}; {spending.stored:,} more answered already" if spending.stored else text
