"""Asking the live model about a sample of the new rows."""

from collections import Counter
from collections.abc import Iterator, Mapping
from functools import partial
from itertools import islice

import numpy as np

from xtrain_dagster.core.stage import Reporter
from xtrain_dagster.releases.findings import ROWS_SHOWN, Finding, finding
from xtrain_dagster.stages.data.arrow_files import Positions
from xtrain_dagster.stages.data.eval_sets.accepted import Accepted
from xtrain_dagster.stages.data.eval_sets.items import Item, turn_items
from xtrain_dagster.stages.data.eval_sets.test_set import with_system_prompt
from xtrain_dagster.stages.data_check import disputes
from xtrain_dagster.stages.data_check.rows import Before, Today
from xtrain_dagster.stages.data_check.stages import CheckJob
from xtrain_dagster.stages.evaluate.scorer import Scorer

LABELLED_ROWS, FREE_TEXT_ROWS = 1000, 300
"""The most new rows that are asked about. A third as many show what is usual."""
FEWEST_USUAL = 10


def disputed_rows(
    job: CheckJob,
    reporter: Reporter,
    today: Today,
    before: Before,
    accepted: Accepted,
    new: Mapping[str, Positions],
    labels: Mapping[int, str] | None,
) -> Iterator[Finding]:
    """`labels` names each answer, where the answers are labels."""
    most = LABELLED_ROWS if labels else FREE_TEXT_ROWS
    known = {name for answer, name in (labels or {}).items() if answer in before.labels}

    def items_at(positions: Positions, count: int) -> dict[int, Item]:
        """By their ids, which are hashes, so that the sample is even."""
        chosen = sorted(positions.tolist(), key=today.ledger.ids.__getitem__)[:count]
        turns = {at: [*turn_items("", today.ledger.row(at))] for at in chosen}
        prompts = (job.recipe.data.system_prompt, accepted.system_prompt)
        return {
            at: with_system_prompt(t[-1], *prompts) for at, t in turns.items() if t and t[-1].reply
        }

    sample, left = {}, most
    for rank, (file, rows) in enumerate(sorted(new.items(), key=lambda pair: len(pair[1]))):
        sample[file] = items_at(rows, -(-left // (len(new) - rank)))
        left -= len(sample[file])
    held = {item.asking: item for test in accepted.tests for item in test.items if item.reply}
    usual = [held[key] for key in sorted(held) if not labels or held[key].label in known]
    if len(usual) < FEWEST_USUAL:
        trained = today.distinct(today.is_own & today.among(before.rows["id"]))
        usual += items_at(trained, most // 3).values()
    items = [item for of_a_file in sample.values() for item in of_a_file.values()]
    if not items or not usual:
        return

    ask = disputes.on_labels if labels else disputes.on_free_text
    with Scorer(job, reporter) as scorer:
        score = partial(scorer.score, job.references[0].weights)
        normal = ask(usual[: most // 3], score)
        found = {id(each.item): each for each in ask(items, score)}
    places = {id(item): at for of_a_file in sample.values() for at, item in of_a_file.items()}
    opinions = {
        file: [found[id(item)] for item in of_a_file.values() if id(item) in found]
        for file, of_a_file in sample.items()
    }
    suspicions: list[disputes.Suspicion] = []
    if labels:
        total = sum(before.labels.values())
        shares = {labels[a]: count / total for a, count in before.labels.items() if a in labels}
        suspicions += disputes.renamed(opinions, shares, before.name)
        opinions = {
            file: disputes.with_known_labels(rows, known) for file, rows in opinions.items()
        }
    suspicions += disputes.suspicions(opinions, normal, before.name) if normal else ()
    for each in suspicions:
        positions = np.array([places[id(row.item)] for row in each.rows], np.int64)
        by_file = Counter({file: len(rows) for file, rows in today.by_file(positions).items()})
        files = [file for file, _ in by_file.most_common()]
        where = ", ".join(files[:3]) + (f" and {len(files) - 3} more" if files[3:] else "")
        about = ["file", *sorted(today.digests[file] for file in files)]
        shown = today.quoted(islice(sorted(positions.tolist()), ROWS_SHOWN))
        yield finding(about, f"{where}: {each.text}", shown)
