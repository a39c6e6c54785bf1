"""Tests without the items that `data.exclude` names."""

from collections import Counter
from collections.abc import Sequence
from itertools import product

from xtrain_dagster.stages.data.dedupe.minhash import signatures
from xtrain_dagster.stages.data.eval_sets.items import Item
from xtrain_dagster.stages.data.excluded_hashes import ANY_ANSWER, Exclusions
from xtrain_dagster.stages.data.quotes import COMMON_ROWS, holders
from xtrain_dagster.stages.data.wording import fingerprint, normalise


def not_excluded(items: Sequence[Item], exclusions: Exclusions) -> list[Item]:
    """The rows themselves, and their near copies. One turn of an excluded chat goes by its id."""
    if not exclusions.known:
        return list(items)
    exchanges, ids = exclusions.by_exchange(), exclusions.by_id()

    def is_listed(item: Item) -> bool:
        prompts = (item.origin, fingerprint(item.question))
        pairs = {*product(prompts, (fingerprint(item.label), item.as_written[1], ANY_ANSWER))}
        return item.row_id in ids or bool(pairs & exchanges.keys())

    texts = [normalise(f"{item.question} {item.reference}") for item in items]
    alike = {number for number, _ in exclusions.near_copies(signatures(texts))}
    holding = {*holders(texts, exclusions.by_passage())}
    counts = Counter(passage for _, passage in holding)
    alike |= {number for number, passage in holding if counts[passage] <= COMMON_ROWS}
    return [item for n, item in enumerate(items) if n not in alike and not is_listed(item)]
