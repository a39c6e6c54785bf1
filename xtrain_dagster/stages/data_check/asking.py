"""Asking the live model about a sample of the new rows."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping

import numpy as np

from xtrain_dagster.base.numbers import first_few
from xtrain_dagster.releases.findings import Finding, finding
from xtrain_dagster.stages.data.arrow_files import Positions
from xtrain_dagster.stages.data.eval_sets.accepted import Accepted
from xtrain_dagster.stages.data.eval_sets.items import Item, turn_items
from xtrain_dagster.stages.data.eval_sets.test_set import Marking, TestSet, with_system_prompt
from xtrain_dagster.stages.data_check import disputes
from xtrain_dagster.stages.data_check.rows import Before, Today, is_feedback
from xtrain_dagster.stages.evaluate.scorer import Scorer
from xtrain_dagster.stages.evaluate.scores import TaskScores
from xtrain_dagster.stages.evaluate.suites import own_task
from xtrain_dagster.stages.evaluate.today import trained_by_both

LABELLED_ROWS, FREE_TEXT_ROWS = 1000, 300
"""The most new rows that are asked about. A third as many show what is usual."""
FEWEST_USUAL = 10


def disputed_rows(
    scorer: Scorer,
    today: Today,
    before: Before,
    accepted: Accepted,
    new: Mapping[str, Positions],
    labels: Mapping[int, str] | None,
) -> Iterator[Finding]:
    """`labels` names each answer, where the answers are labels."""
    job, live = scorer.job, scorer.asker(scorer.job.references[0].weights)
    most = LABELLED_ROWS if labels else FREE_TEXT_ROWS
    known = {name for answer, name in (labels or {}).items() if answer in before.labels}

    def items_at(positions: Positions, count: int) -> dict[int, Item]:
        """By their ids, which are hashes, so that the sample is even."""
        chosen = sorted(positions.tolist(), key=today.table.ids.__getitem__)[:count]
        turns = {at: [*turn_items("", today.table.row(at))] for at in chosen}
        prompts = (scorer.answering.system_prompt, accepted.system_prompt)
        last = {at: each[-1] for at, each in turns.items() if each and each[-1].reply}
        asked = {at: with_system_prompt(item, *prompts) for at, item in last.items()}
        return {at: item for at, item in asked.items() if not live.misfit(item)}

    # Every true correction disagrees with the live model.
    new = {file: rows for file, rows in new.items() if not is_feedback(file)}
    sample, left = {}, most
    for rank, (file, rows) in enumerate(sorted(new.items(), key=lambda pair: len(pair[1]))):
        sample[file] = items_at(rows, math.ceil(left / (len(new) - rank)))
        left -= len(sample[file])
    held = {item.asking: item for test in accepted.tests for item in test.items if item.reply}
    usual = [held[key] for key in sorted(held) if not labels or held[key].label in known]
    judged = {*today.judged.tolist()}
    usual = [item for item in usual if item.origin not in judged] or usual
    if len(usual) < FEWEST_USUAL:
        is_own = today.is_own & ~today.table.is_feedback
        trained = today.distinct(is_own & today.among(before.rows["id"]))
        usual += items_at(trained, most // 3).values()
    items = {at: item for of_a_file in sample.values() for at, item in of_a_file.items()}
    if not items or not usual:
        return

    def score(metric: str, some: Iterable[Item]) -> TaskScores:
        some = tuple(some)
        task = own_task("the new rows", "suite", metric, some)
        test = TestSet(task=task, items=some, marking=Marking())
        return scorer.score(job.references[0].weights, test)

    ask = disputes.on_labels if labels else disputes.on_free_text
    with scorer:
        normal = ask(dict(enumerate(usual[: most // 3])), score)
        found = ask(items, score)
        _score_for_the_gate(scorer)
    opinions = {file: [each for each in found if each.position in sample[file]] for file in sample}
    suspicions: list[disputes.Suspicion] = []
    if labels:
        counts = Counter(before.numbers("answer")[before.is_filed].tolist())
        shares = {
            labels[a]: counts[a] / max(1, counts.total()) for a in before.labels if a in labels
        }
        for file, of_a_file in opinions.items():
            suspicions += disputes.renamed(of_a_file, shares, before.name)
            opinions[file] = [each for each in of_a_file if each.label in known]
    if normal:
        suspicions += disputes.suspicions(opinions, normal, before.name)
    for text, suspects in suspicions:
        positions = np.sort([each.position for each in suspects])
        files = today.files_of(positions)
        about = ["file", *sorted(today.digests[file] for file in files)]
        yield finding(about, f"{first_few(files)}: {text}", today.quoted(positions), files)


def _score_for_the_gate(scorer: Scorer) -> None:
    """While the live model is loaded. lm-eval's tasks could keep a refusal waiting for long."""
    live, shards = scorer.job.references[0], scorer.job.inputs.dataset_shards.path
    trained = trained_by_both(shards, live.folder, scorer.tests, scorer.sieve)
    for test in filter(None, [*scorer.tests, trained]):
        if test.task.source != "harness":
            scorer.answer(live.weights, test)
