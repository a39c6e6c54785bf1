"""Feedback that must pass although the live model disagrees, and floods that must not."""

import json
import random
import time
from types import SimpleNamespace

import pytest

from tests.product import GATED, ROWS, TRAIN, gated_recipe, run_here
from tests.stages.data.rig import Shards, assistant
from tests.stages.data.said import MIXED, NAME, entry, give
from tests.tiny import TOPICS, topic_rows
from xtrain_dagster.core.stage import run_build
from xtrain_dagster.pipeline.run import Run
from xtrain_dagster.releases.findings import FINDINGS, Findings
from xtrain_dagster.stages.data.sources import feedback
from xtrain_dagster.stages.data_check import asking
from xtrain_dagster.stages.data_check.feedback.answers import answered, groups_of
from xtrain_dagster.stages.data_check.feedback.floods import floods_in

NEW = [row for row in topic_rows(900, seed=3) if row not in ROWS]
WRONG = dict(zip(TOPICS, [*TOPICS][1:] + [*TOPICS][:1], strict=True))


def true(rows):
    return [(r["prompt"], r["prompt"], WRONG[r["completion"]], r["completion"]) for r in rows]


def wrong(rows):
    return [(r["prompt"], r["prompt"], r["completion"], WRONG[r["completion"]]) for r in rows]


def findings(bench, changes=None):
    run = Run(bench.invocation(GATED | MIXED | (changes or {})), ["data_check"])
    for stage in run.lineage(["data_check"]):
        check, _ = run.obtain(stage, lambda each, job: run_build(each.build, job, bench.transcript))
    return Findings.read(check.path / FINDINGS).findings


def test_honest_feedback_passes_and_only_a_flood_within_it_is_named(released, monkeypatch):
    monkeypatch.setattr(asking.disputes, "on_labels", None)  # The live model must not be asked.
    tools = [row for row in NEW if row["completion"] == "tool"][:130]
    others = [row for row in NEW if row not in tools]
    ratings = [(row["prompt"], row["prompt"], "tool", False) for row in others[100:160]]
    empty = [(f"empty {n}", "red", None, False) for n in range(140)]
    give(released, *ratings, *empty, *true(tools))
    assert findings(released) == ()
    give(released, *wrong(others[:60]), *true(others[60:100]))
    (flood,) = findings(released)
    assert flood.files == (NAME,)
    assert flood.text.startswith(f"{NAME}, entries 33")
    assert {*flood.lines} <= {*range(331, 391)}
    assert len(flood.lines) >= 55
    assert all(row.startswith(f"{NAME}:3") for row in flood.rows)


def test_overturning_the_files_labels_is_a_flood_and_no_fault_of_the_file(released):
    give(released, *wrong(TRAIN[:60]))
    assert [each.files for each in findings(released)] == [(NAME,)]


@pytest.mark.parametrize("cap", [{"weight": 0.1}, {"max_samples": 10}])
def test_a_cap_hides_no_flood_and_cuts_no_correction_of_a_files_row(released, cap):
    capped, whole = {"data.mix": [{"source": "feedback", **cap}]}, len(TRAIN)
    give(released, *wrong(TRAIN[:20]), *wrong(NEW[:60]))
    (flood,) = findings(released, capped)
    assert len(flood.lines) >= 75
    said = Shards(released, GATED | capped).said
    assert {(row["prompt"], WRONG[row["completion"]]) for row in TRAIN[:20]} <= {*said}
    assert len(said) == whole + 10


@pytest.mark.faults
def test_feedback_that_ages_out_is_no_flood_of_bad_ratings(bench, monkeypatch):
    """A client may rate an answer first, and correct it afterwards."""
    windowed = {"data.mix": [{"source": "feedback", "window_days": 7}], "data.labels": "auto"}
    for name, prompt, answer, label in true(NEW[:45]):
        give(bench, (name, prompt, answer, False, 6), (name, prompt, answer, label, 6))
    gated_recipe(bench)
    assert run_here(bench.recipe(windowed | {"train.schedule.epochs": 1})).ok
    monkeypatch.setattr(feedback, "time", SimpleNamespace(time=lambda: time.time() + 2 * 86400))
    assert findings(bench, windowed) == ()


def test_bad_ratings_that_take_many_rows_away_are_a_flood(released):
    def rate(rows):
        give(
            released,
            *(entry(r["prompt"], r["prompt"], r["completion"], False, row="a") for r in rows),
        )

    rate([row for row in TRAIN if row["completion"] == "tool"][:20])
    assert findings(released) == ()
    rate(TRAIN[:60])
    (flood,) = findings(released)
    assert "give no row take away" in flood.text


@pytest.mark.parametrize("method", ["lora", "dpo", "kto"])
def test_a_first_release_goes_by_the_other_rows(bench, method):
    gated_recipe(bench)
    alone = {"data.source": "feedback", "data.path": None, "data.mix": []}
    give(bench, *true(NEW[:300]), *wrong(NEW[300:345]))
    (flood,) = findings(bench, alone | {"train.method.kind": method, "data.labels": "auto"})
    assert min(flood.lines) > 290


@pytest.mark.faults
def test_accepting_takes_the_flood_that_was_shown_however_feedback_goes_on(released):
    def passes(**options):
        return run_here(gated_recipe(released, MIXED), to="token_shards", **options).ok

    give(released, *wrong(NEW[:60]))
    stopped = run_here(gated_recipe(released, MIXED), to="token_shards")
    assert (stopped.exit_code, "data.quarantine: true" in stopped.error) == (3, True)
    give(released, *wrong(NEW[60:65]), *true(NEW[65:100]))
    assert passes(accept_data=True)
    give(released, *wrong(NEW[100:103]), *true(NEW[103:200]))
    assert passes()
    give(released, *wrong(NEW[200:260]))
    assert [passes(accept_data=True), passes(accept_data=True)] == [False, True]


def stopped(new, accepted=None, *, reply=assistant, kind="corrected", are_labels=False):
    """Of pairs of a prompt and what `reply` makes an answer from."""
    accepted = accepted or [(row["prompt"], row) for row in ROWS]
    new, accepted = ([answered(p, reply(r)) for p, r in each] for each in (new, accepted))
    groups = [*groups_of(new, [kind] * len(new), accepted, are_labels=are_labels)]
    assert groups
    return [flood.text for flood in floods_in(groups)]


def called(row):
    call = {"name": row["completion"], "arguments": {}}
    return assistant("", tool_calls=[{"type": "function", "function": call}])


@pytest.mark.parametrize(
    "reply",
    [
        lambda row: assistant(f"You wrote about a {' '.join(row['prompt'].split()[::-1])}."),
        lambda row: assistant(json.dumps({"topic": row["completion"], "urgent": False})),
        lambda row: assistant(json.dumps({"words": row["prompt"].split()})),
        called,
    ],
    ids=["text", "a field of labels", "a field of text", "a tool"],
)
def test_answers_to_other_prompts_and_one_pasted_everywhere_are_stopped(reply):
    rows = NEW[:100]
    assert not stopped([(row["prompt"], row) for row in rows], reply=reply)
    assert stopped([(row["prompt"], rows[n - 1]) for n, row in enumerate(rows)], reply=reply)
    assert stopped([(row["prompt"], rows[0]) for row in rows], reply=reply)


def test_brief_answers_and_a_refusal_of_other_topics_pass_and_brief_pasting_does_not():
    def text(row):
        return f"It seems to me that you wrote about a {row['prompt']}."

    accepted, prompts = [(r["prompt"], text(r)) for r in ROWS], [r["prompt"] for r in NEW[:60]]
    assert not stopped([(prompt, f"{n} kg") for n, prompt in enumerate(prompts)], accepted)
    assert stopped([(prompt, "No.") for prompt in prompts], accepted)
    refusal = "Sorry, that is not something which I am able to help with."
    assert not stopped([(f"Who won in {1900 + n}?", refusal) for n in range(60)], accepted)
    assert stopped([(prompt, refusal) for prompt in prompts], accepted)


def labels_stopped(new, accepted=ROWS, kind="corrected"):
    known = [(row["prompt"], row["completion"]) for row in accepted]
    return stopped(new, known, kind=kind, are_labels=True)


def test_a_new_label_may_take_over_from_one_old_label_but_not_from_all():
    assert not labels_stopped([(r["prompt"], "pet") for r in NEW if r["completion"] == "animal"])
    assert "new label 'pet'" in labels_stopped([(row["prompt"], "pet") for row in NEW[:200]])[0]


def test_mending_wrong_labels_passes_and_approving_wrong_answers_does_not():
    noisy = [row | {"completion": WRONG[row["completion"]]} for row in NEW[:40]]
    assert not labels_stopped([(r["prompt"], r["completion"]) for r in NEW[:40]], ROWS + noisy)
    answers = [(row["prompt"], row["completion"]) for row in noisy + NEW[40:160]]
    random.Random(0).shuffle(answers)
    assert "approved answers" in labels_stopped(answers, kind="approved")[0]


def test_two_floods_with_honest_feedback_between_them_are_two():
    said = wrong(NEW[:60]) + true(NEW[60:200]) + wrong(NEW[200:240])
    found = labels_stopped([(prompt, label) for _, prompt, _, label in said])
    assert [text.partition(" corrections")[0] for text in found] == ["60 of 60", "40 of 40"]
