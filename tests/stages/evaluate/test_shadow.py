"""Captured prompts, asked of the candidate and of the live release."""

import json
import re
from collections import Counter
from urllib.parse import unquote, urlsplit

import pytest
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.captured import capture, captured, holders_of
from tests.product import GATED, MORE, TRAIN, built, gated_recipe, run_here
from tests.tiny import TOPICS
from xtrain_dagster.base.home import Home
from xtrain_dagster.cli.summary import print_summary
from xtrain_dagster.inference.answering import Answering
from xtrain_dagster.personal_data.redaction import Redaction
from xtrain_dagster.personal_data.redactor import Redactor
from xtrain_dagster.stages.data.excluded_hashes import Exclusions, lasting_id
from xtrain_dagster.stages.data.wording import fingerprint
from xtrain_dagster.stages.evaluate import opening
from xtrain_dagster.stages.evaluate.shadow import shadowing
from xtrain_dagster.stages.evaluate.shadow.answers import ServedModel
from xtrain_dagster.stages.evaluate.shadow.comparison import summed_up
from xtrain_dagster.stages.evaluate.shadow.people import agreement, is_same
from xtrain_dagster.stages.evaluate.shadow.sample import Sample
from xtrain_dagster.stages.evaluate.shadow_figures import Change, Shadow
from xtrain_dagster.traffic.feedback import Feedback, FeedbackLog

CAPTURING = {"serve.capture": True, "automation.webhook_env": "HOOK"}
LABELS = CAPTURING | {"data.labels": "auto"}
LENIENT = {"eval.regression.per_task": dict.fromkeys(("topics", "validation_loss"), "report_only")}


def reply(text):
    return {"role": "assistant", "content": text}


def feedback_on(asked, **said):
    about = {"id": asked.id, "at": asked.at, "messages": asked.messages, "answer": asked.answer}
    return Feedback(origin="server", **about | said)


def shadow_in(folder):
    return json.loads((folder / "report.json").read_text())["shadow"]


def likeliest_labels(folder, prompts):
    tokenizer = AutoTokenizer.from_pretrained(folder)
    model, names = AutoModelForCausalLM.from_pretrained(folder), sorted(TOPICS)
    firsts = [tokenizer.encode(name, add_special_tokens=False)[0] for name in names]
    for prompt in prompts:
        turns = [{"role": "user", "content": prompt}]
        ids = tokenizer.apply_chat_template(turns, add_generation_prompt=True, return_tensors="pt")
        yield names[model(**ids).logits[0, -1, firsts].argmax()]


@pytest.fixture
def loads(monkeypatch):
    names, real = [], opening.open_engine

    def counted(weights, *rest):
        names.append(weights.name)
        return real(weights, *rest)

    monkeypatch.setattr(opening, "open_engine", counted)
    return names


def test_each_model_gets_its_own_system_prompt_and_redaction():
    answering = Answering(system_prompt="New.")
    model = ServedModel("it", None, answering, 512, Redactor(Redaction(kinds=("email",))))

    def asked(**fields):
        turns, _ = model.request(capture("to ann@acme.com", **fields))
        return [turn["content"] for turn in turns]

    assert asked(system="Old.") == asked() == ["New.", "to [EMAIL]"]
    assert asked(system="Mine.", has_own_system=True) == ["Mine.", "to [EMAIL]"]
    assert asked(has_own_system=True) == ["to [EMAIL]"]


def test_the_sample_has_no_excluded_raw_or_repeated_prompt():
    entry = lasting_id(fingerprint("forget me"), fingerprint("fruit"))
    offered = [
        capture("Forget me", "tool"),
        capture("raw", is_chat=False),
        capture("one", system="New."),
        capture("one", system="Old."),
        *map(capture, ("two", "three")),
    ]
    sample = Sample()
    sample.fill(offered, 2, Exclusions.of(Home.from_environment(), "tiny", [entry]))
    assert sample == Sample([offered[2], offered[4]], excluded=1, incomplete=1)


@pytest.mark.parametrize(
    ("said", "expected"),
    [
        ({"correction": reply("new")}, "agrees"),
        ({"correction": reply("old")}, "disagrees"),
        ({"correction": reply("third")}, "neither"),
        ({"rating": True}, "disagrees"),
        ({"rating": False}, "agrees"),
        ({"rating": False, "answer": reply("new")}, "disagrees"),
        ({"rating": False, "answer": None}, "neither"),
    ],
)
def test_a_change_is_set_against_what_people_said(said, expected):
    assert agreement(feedback_on(capture("any", "old"), **said), "old", "new") == expected


def test_the_same_json_is_no_change():
    assert is_same('{"a": 1, "b": [2]}', '{"b":[2],"a":1}\n')
    assert not is_same('{"a": 1}', '{"a": true}')
    assert not is_same("Yes", "yes")


def test_the_figures_keep_trained_prompts_apart():
    changes = [Change(id="x", before="a", after="b", trained=True, feedback="agrees")] * 15
    changes += [Change(id="y", before="b", after="c")] * 5
    shadow = summed_up(Shadow(recipe="tiny", release=3), changes, prompts=100, trained=20)
    assert shadow.sentences() == [  # Wilson's intervals of 20 in 100, and of 5 in 80.
        "Of 100 recent prompts to tiny, 20 get another answer than from release 3 "
        "(20.0%, 95% interval 13.3 to 28.9%).",
        "It was trained on 20 of them as feedback: 15 of those change, and 5 of the other 80 "
        "(6.2%, 95% interval 2.7 to 13.8%).",
        "People's feedback on the changes: 15 for, 0 against and 0 neither, all on prompts that "
        "it was trained on.",
        "The commonest moves: 'a' to 'b' (15), 'b' to 'c' (5).",
    ]


def test_a_release_tells_what_changes_and_only_its_page_quotes_it(released, webhook, loads, capsys):
    prompts = [f"xyzzy <b> {row['prompt']}" for row in TRAIN[:17]]
    asked = captured(capture(prompt, "a sampled answer") for prompt in prompts)
    (long,) = captured([capture("xyzzy " * 3000)])
    captured([capture("expired", days_ago=31)])
    outcome = run_here(gated_recipe(released, LABELS | LENIENT | {"train.schedule.epochs": 1}))
    assert outcome.ok, outcome.error
    assert len(loads) == len({*loads}), "each model is loaded once"

    gate, release = outcome.stages["eval_report"], outcome.stages["published_listing"].path
    shadow = shadow_in(gate.path)
    changed = {each["id"] for each in shadow["changes"]}
    assert (shadow["all"]["prompts"], shadow["all"]["changed"]) == (17, len(changed))
    old, new = (
        likeliest_labels(f / "model", prompts) for f in (release.with_name("0001"), release)
    )
    assert changed == {each.id for each, a, b in zip(asked, old, new, strict=True) if a != b}
    assert [long.id in note and "too long" in note for note in shadow["notes"]] == [True, True]
    page = Home.from_environment().root / holders_of("xyzzy")[1]
    assert holders_of("xyzzy") == [
        "traffic/tiny/captures.sqlite",
        f"traffic/tiny/shadow/{page.name}",
    ]
    assert "<b>" not in page.read_text()

    for folder in (gate.path, release / "reports/eval_report"):
        links = re.findall(r'href="([^"#]+)"', (folder / "report.html").read_text())
        found = [(folder / unquote(urlsplit(link).path)).resolve() == page for link in links]
        assert (found[0], sum(found)) == (True, 2)
    print_summary(outcome)
    for text in (capsys.readouterr().out, webhook.texts[-1]):
        assert f"Of 17 recent prompts to tiny, {len(changed)} get another answer" in text
    assert gate.metrics["shadow"]["page"] == str(page)
    assert "shadow" not in (release / "receipt.json").read_text()

    captured([capture("one more")])
    assert built(run_here("tiny")) == []


def test_faults_are_notes_and_traffic_leaves_the_verdict_as_it_was(released, monkeypatch):
    def gate():
        result = released.build("eval_report", settings, force=["eval_report"])["eval_report"]
        return result.output.identity, shadow_in(result.path)["notes"]

    def broken(*_):
        raise RuntimeError("xyzzy")

    settings = GATED | {"serve.capture": True}
    identity, notes = gate()
    assert notes == ["No request has been captured, so no answers were compared."]
    captured([capture("any")])
    monkeypatch.setattr(shadowing, "answer", broken)
    same, notes = gate()
    assert (same, "the candidate gave none (RuntimeError)" in notes[0]) == (identity, True)
    (Home.from_environment().traffic / "tiny/captures.sqlite").write_bytes(b"rubbish" * 100)
    same, (note,) = gate()
    assert (same, "could not all be read" in note) == (identity, True)


@pytest.mark.faults
def test_the_quantized_gate_asks_the_same_prompts_without_loading_the_live_release(
    released, webhook, loads
):
    live = run_here(gated_recipe(released, LABELS)).stages["published_listing"].path
    prompts = [
        f"{row['prompt']} {other['prompt']}" for row, other in zip(MORE, TRAIN, strict=False)
    ]
    asked = captured(capture(prompt, release=2) for prompt in prompts)
    before = [*likeliest_labels(live / "model", prompts)]
    wanted = [next(name for name in TOPICS if name != label) for label in before[:8]]
    FeedbackLog(Home.from_environment(), "tiny").add(
        feedback_on(each, correction=reply(label))
        for each, label in zip(asked, wanted, strict=False)
    )
    loads.clear()
    mix = {"data.mix": [{"source": "feedback"}], "quantize.enabled": True}
    outcome = run_here(gated_recipe(released, LABELS | mix | LENIENT), accept_data=True)
    assert outcome.ok, outcome.error
    assert loads.count("release 2") == 1
    assert not [*Home.from_environment().traffic.glob("tiny/shadow/*.json")]

    first, last = (shadow_in(outcome.stages[n].path) for n in ("eval_report", "quantized_weights"))
    assert first["all"]["prompts"] == last["all"]["prompts"] == len(prompts)
    assert last["page"] in webhook.texts[-1]
    assert 0 < last["trained"]["changed"] <= last["trained"]["prompts"] <= 8
    assert last["trained"]["feedback"]["agrees"] > 0
    old = {each.id: label for each, label in zip(asked, before, strict=True)}
    assert all(each["before"] == old[each["id"]] != each["after"] for each in last["changes"])
    moves = Counter((each["before"], each["after"]) for each in last["changes"])
    assert {(each["before"], each["after"]): each["prompts"] for each in last["moves"]} == moves
