"""`data.redact` through whole runs, after which the whole home is searched."""

import json
from datetime import UTC, datetime

import pytest
from transformers import AutoTokenizer

from tests.personal_data.test_names import classifier  # noqa: F401
from tests.planted import CARD, EMAIL, PHONE, VALUES, found_in
from tests.product import GATED, TEST, TRAIN, built, gated_recipe, run_here, xtrain, xtrain_json
from tests.stages.data.rig import assistant, qa, system, user
from tests.stages.evaluate.judging.judges import by_topic, shown
from tests.teacher import endpoint, prompt_of
from tests.tiny import TOPICS, topic_rows, write_jsonl
from xtrain_dagster.base.home import Home
from xtrain_dagster.pipeline.released_model import ReleasedModel
from xtrain_dagster.releases.receipt import read_receipt
from xtrain_dagster.releases.released import open_release
from xtrain_dagster.stages.data.eval_sets.accepted import Accepted, MissingEvidenceError
from xtrain_dagster.stages.data.eval_sets.redacted import read_redacted
from xtrain_dagster.stages.data.shards import read_split
from xtrain_dagster.stages.evaluate.as_served import AsServed
from xtrain_dagster.traffic.feedback import Feedback, FeedbackLog

ALL = " ; ".join(VALUES)


def with_values(rows, every=1):
    return [
        row | {"prompt": f"{VALUES[n // every % len(VALUES)]} ; {row['prompt']}"}
        if n % every == 0
        else row
        for n, row in enumerate(rows)
    ]


def topic_of(prompt):
    return next(name for name, nouns in TOPICS.items() if prompt.split()[-1] in nouns)


def script(body):
    """A teacher and a judge that both know the values."""
    if "Answer to mark" in prompt_of(body):
        return json.dumps({"acceptable": by_topic(shown(body)), "reason": f"Ask {ALL}"})
    return f"As was said to {EMAIL} , it is a {topic_of(prompt_of(body))}"


def correct(home, prompt):
    turns, at = (user(prompt),), datetime.now(UTC)
    entry = Feedback(id="1", at=at, origin="server", messages=turns, correction=assistant("tool"))
    FeedbackLog(home, "tiny").add([entry])


def notices(outcome):
    return " ".join(text for stage in outcome.stages.values() for text in stage.notices)


@pytest.mark.faults
def test_no_planted_value_is_left_in_the_home_or_was_printed_or_sent(bench, capfd):
    folder, home, rows = bench.data.parent, Home.from_environment(), topic_rows(170)
    call = {"type": "function", "function": {"name": "find", "arguments": {"card": CARD}}}
    chat = [
        system(f"The customer is {EMAIL}"),
        user(PHONE),
        assistant("", tool_calls=[call]),
        {"role": "tool", "content": json.dumps({"found": CARD})},
        assistant(f"It is the card {CARD} that you hold"),
    ]
    tool = {"type": "function", "function": {"name": "find", "description": f"Like {CARD}"}}
    own = [
        *with_values(rows[:70], 2),
        *({"prompt": row["prompt"]} for row in with_values(rows[70:84])),
        {"messages": [{"role": EMAIL, "content": ALL}]},
        qa(f"Forget {ALL} otter", "animal"),
    ]
    own = [row | {"who": f"{n}.{EMAIL}", "desk": EMAIL, CARD: "x"} for n, row in enumerate(own)]
    write_jsonl(bench.data / "rows.jsonl", own)
    write_jsonl(folder / "validation.jsonl", with_values(rows[84:94]))
    write_jsonl(folder / "mixed.jsonl", [{"messages": chat, "tools": [tool]}])
    write_jsonl(folder / "test.jsonl", [r | {"desk": PHONE} for r in with_values(rows[94:130])])
    verdicts = [
        {
            "question": row["prompt"],
            "answer": f"{ALL} {topic}",
            "acceptable": topic == row["completion"],
        }
        for row in with_values(rows[130:140])
        for topic in ("fruit", "tool")
    ]
    write_jsonl(folder / "verdicts.jsonl", verdicts)
    (folder / "out.txt").write_text(f"{len(own) - 1}.{EMAIL}")
    (folder / "mine.py").write_text("def change(row):\n    return row\n")
    suite = {"metric": "judge", "slices": ["desk"], "rubric": f"It may name {EMAIL}"}
    with endpoint(script) as server:
        changes = {
            "data.redact": True,
            "data.seq_len": 512,
            "data.system_prompt": f"Ask {PHONE}",
            "data.transform": "mine:change",
            "data.generate": "answers",
            "data.id_column": "who",
            "data.exclude": "out.txt",
            "data.eval_path": "validation.jsonl",
            "data.test_split": 0.2,
            "data.mix": [{"source": "local", "path": "mixed.jsonl", "weight": "all"}],
            "teacher": server.section,
            "eval.judge": server.section | {"verdicts": "verdicts.jsonl"},
            "eval.suites": [
                {"name": "topics", "path": "test.jsonl", **suite},
                {"name": "held", "metric": "contains", "slices": ["desk"]},
            ],
            "eval.regression.per_task": {"topics": "report_only", "held": "report_only"},
            "eval.max_new_tokens": 4,
            "train.schedule.epochs": 2,
        }
        outcome = run_here(bench.recipe(changes))
    assert "published_listing" in built(outcome)
    tokenizer = AutoTokenizer.from_pretrained(bench.model)
    assert found_in(home.root, tokenizer=tokenizer) == {}
    # The search does see into tokens, replies and Dagster's history.
    seen = " ".join(found_in(home.root, ["[EMAIL]"], tokenizer)["[EMAIL]"])
    assert all(name in seen for name in ("token_shards", "replies.sqlite", "dagster/"))
    sent, printed = json.dumps(server.requests), "".join(capfd.readouterr())
    assert [value for value in VALUES if value in sent + printed] == []
    assert "[SSN]" in sent

    release = home.releases / "tiny" / "0001"
    replaced = read_receipt(release).stages["source_rows"].metrics["replaced"]
    # In the rows: 5 answered, 2 for the teacher, 1 excluded, and 1 to validate on.
    assert replaced["ssn"] == 9
    for page in ("README.md", "reports/eval_report/report.html"):
        assert "9 [SSN]" in (release / page).read_text().replace("\\", "")
    assert json.loads((release / "bundle" / "bundle.json").read_text())["format"] == 3
    assert "Ollama pass them on as they come" in notices(outcome)
    assert "--purge-unredacted" not in notices(outcome)
    asked = tokenizer.decode(ReleasedModel(open_release(release)).prompt([user(f"{CARD} otter")]))
    assert "Ask [PHONE]" in asked
    assert "[CARD] otter" in asked


@pytest.mark.parametrize(
    "fruit",
    [
        pytest.param("fruit", marks=pytest.mark.faults),
        pytest.param("fruit a@bc.de", marks=pytest.mark.slow),
    ],
)
def test_it_is_turned_on_in_a_home_with_a_release_then_purged_and_turned_off(bench, capsys, fruit):
    def answered(rows):
        return [row | {"completion": row["completion"].replace("fruit", fruit)} for row in rows]

    home, releases = Home.from_environment(), bench.folder / "home" / "releases" / "tiny"
    copies = [qa(f"user{n}@mail.org ; dry old saw", "tool") for n in range(60)]
    write_jsonl(bench.data / "rows.jsonl", with_values(answered(TRAIN), 2))
    write_jsonl(bench.data / "copies.jsonl", copies)
    write_jsonl(bench.data.parent / "test.jsonl", with_values(answered(TEST[:40]), 2))
    changes = {
        "data.seq_len": 128,
        **({"data.labels": "auto"} if fruit == "fruit" else {"eval.max_new_tokens": 12}),
        "data.test_split": 0.2,
        "data.mix": [{"source": "feedback"}],
        "eval.suites": [*GATED["eval.suites"], {"name": "held", "metric": "exact_match"}],
        "eval.regression.release_threshold_pct": -40,
        "train.warm_start": True,
        "train.schedule.epochs": 10 if fruit == "fruit" else 20,
    }

    def run(redact):
        outcome = run_here(gated_recipe(bench, changes | {"data.redact": redact}))
        assert outcome.ok, outcome.error
        return outcome

    def items(number):
        tests = Accepted.read(
            releases / f"{number:04d}" / "reports/eval_report/accepted.json"
        ).tests
        return {item.prompt for test in tests for item in test.items}

    assert "--purge-unredacted" not in notices(run(False))
    assert json.loads((releases / "0001/bundle/bundle.json").read_text())["format"] == 2
    correct(home, f"{CARD} ; wet wet saw")
    old = {path for paths in found_in(home.root).values() for path in paths}
    # Only the live release still has these items, and the data now has them as rows.
    write_jsonl(bench.data.parent / "test.jsonl", with_values(answered(TEST[40:]), 2))
    write_jsonl(
        bench.data / "tested.jsonl",
        [
            r | {"prompt": r["prompt"].replace(EMAIL, "bo@mail.org")}
            for r in with_values(answered(TEST[:1]))
        ],
    )
    gated_recipe(bench, changes | {"data.redact": True})
    status, refused = xtrain_json(capsys, "gc", "--purge-unredacted")
    assert status != 0
    assert "live release 1 is served with the values" in json.dumps(refused)
    outcome = run(True)
    assert "This is a full retrain" in notices(outcome)
    assert "xtrain gc --purge-unredacted" in notices(outcome)
    assert {path for paths in found_in(home.root).values() for path in paths} <= old
    kept = f"[EMAIL] ; {TEST[0]['prompt']}"
    assert kept in items(2)
    trained = read_split(outcome.stages["dataset_shards"].path, "train")
    assert kept not in {row.messages[0]["content"] for row in trained}
    # Release 1 is asked with the values, as it is served, and is marked without them.
    today = bench.invocation(changes | {"data.redact": True})
    history = today.registry.snapshot()
    first = today.registry.reference("live", history.numbered(1), history.state, today.store)
    asked = AsServed(first, today).asked(read_redacted(first, today).tests[0]).items[0]
    assert (asked.messages[0]["content"], asked.prompt) == (kept.replace("[EMAIL]", EMAIL), kept)
    AsServed(first, today).require_values()

    assert xtrain_json(capsys, "gc", "--purge-unredacted")[0] == 0
    with pytest.raises(MissingEvidenceError, match="purged from its test"):  # After a rollback.
        AsServed(first, today).require_values()
    tokenizer = AutoTokenizer.from_pretrained(bench.model)
    assert found_in(home.root, [*VALUES, "user7@mail.org"], tokenizer) == {}
    assert xtrain_json(capsys, "verify", releases / "0001")[0] == 0
    outcome = run(True)
    assert "--purge-unredacted" not in notices(outcome)
    assert "checkpoint" not in built(outcome)

    run(False)
    assert open_release(releases / "0003").answering.redaction is None
    assert f"{EMAIL} ; {TEST[40]['prompt']}" in items(3)
    assert f"[EMAIL] ; {TEST[40]['prompt']}" not in items(3)


@pytest.mark.slow
def test_workers_replace_names_and_their_errors_quote_no_value(bench, classifier):  # noqa: F811
    home, name = Home.from_environment(), "Adalace"
    rows = [row | {"prompt": f"{name} {row['prompt']}"} for row in with_values(TRAIN[:40], 4)]
    write_jsonl(bench.data / "rows.jsonl", rows)
    write_jsonl(bench.data / "z.jsonl", [qa(f"{name} {EMAIL} saw", "tool", n=f"{name} {CARD}")])
    code = "def change(row):\n    int(row.pop('n', 0))\n    return row\n"
    (bench.data.parent / "mine.py").write_text(code)
    changes = {
        "data.redact": {"names": True, "names_model": str(classifier)},
        "data.transform": "mine:change",
        "data.system_prompt": "You are Love",
        "data.seq_len": 128,
        "data.eval_split": 0.2,
    }
    failed = xtrain("run", recipe := bench.recipe(changes))
    assert "'[NAME] [CARD]'" in failed.stderr
    (bench.data / "z.jsonl").unlink()
    done = xtrain("run", recipe)
    assert done.returncode == 0, done.stderr
    assert "[NAME]" in done.stdout
    printed, values = failed.stdout + failed.stderr + done.stdout + done.stderr, [*VALUES, name]
    assert [value for value in values if value in printed] == []
    assert found_in(home.root, values, AutoTokenizer.from_pretrained(bench.model)) == {}
    model = ReleasedModel(open_release(home.releases / "tiny" / "0001"))
    asked = model.tokenizer.decode(model.prompt([user(f"{name} otter")]))
    assert "You are [NAME]" in asked
    assert "[NAME] otter" in asked
