import json
import shlex
from pathlib import Path

import pytest

from tests.apps.init.test_init import PAIRS, init, refusal, table
from tests.paths import ROOT
from tests.product import built, run_here
from tests.stages.data.rig import assistant, user
from tests.teacher import endpoint, prompt_of
from xtrain_dagster.apps.init.draft import draft_for_data
from xtrain_dagster.apps.init.options import InitOptions
from xtrain_dagster.base.device import Device
from xtrain_dagster.base.errors import UsageError
from xtrain_dagster.base.home import Home
from xtrain_dagster.cli.main import main
from xtrain_dagster.stages.train.memory import GIB

QUESTIONS = [f"How do I return the {n} parcels that came late?" for n in range(40)]
SENTENCES = [(q, f"It is a {a}, as {q} shows.") for q, a in PAIRS]
TOPIC = dict(PAIRS)


def at(server, role="teacher"):
    return f"--{role}", server.section["model"], f"--{role}-url", server.section["url"]


def answered(count, blank=""):
    return [(q, a if n < count else blank) for n, (q, a) in enumerate(PAIRS)]


def lines_of(row):
    return "\n".join(json.dumps(row(question)) for question in QUESTIONS)


def batched(q):
    body = {"messages": [user(q)]}
    return {"custom_id": q, "method": "POST", "url": "/v1/chat/completions", "body": body}


def handbook(suffix, page="{}"):
    Path("handbook").mkdir()
    for n in range(12):
        sentences = (
            f"Shelf {n} of aisle {k} holds the {a}." for k, (_, a) in enumerate(PAIRS[:14])
        )
        Path(f"handbook/{n}{suffix}").write_text(page.format(" ".join(sentences)))
    return "handbook"


UNANSWERED = {
    "prompts.csv": "\n".join(["prompt", *QUESTIONS]),
    "other name.csv": "\n".join(["Frage", *QUESTIONS]),
    "text.csv": "\n".join(["text", *QUESTIONS]),
    "no header.csv": "\n".join(QUESTIONS),
    "blank.csv": "\n".join(["question,answer", *(f"{q}," for q in QUESTIONS)]),
    "excel.csv": "\r\n".join(["\ufeffFrage;Reply", *(f"{q}; \u00a0" for q in QUESTIONS)]),
    "topics.csv": "question,answer,topic\n" + "\n".join(f"{q},,t{len(q)}" for q in QUESTIONS),
    "prompts.jsonl": lines_of(lambda q: {"id": q[16:21], "instruction": q}),
    "nulls.jsonl": lines_of(lambda q: {"prompt": q, "completion": None}),
    "chats.jsonl": lines_of(lambda q: {"messages": [user(q)]}),
    "blank replies.jsonl": lines_of(lambda q: {"messages": [user(q), assistant("")]}),
    "batch.jsonl": lines_of(batched),
    "commas.csv": "\n".join(["question", *QUESTIONS]).replace("parcels", "parcels, old,"),
    "list.json": json.dumps(QUESTIONS),
    "lines.txt": "\n".join(QUESTIONS),
    "spaced.txt": "\n\n".join(QUESTIONS),
    "typed.txt": "\n".join(q.lower().rstrip("?") for q in QUESTIONS),
}


@pytest.mark.parametrize("name", UNANSWERED)
def test_prompts_without_answers_get_a_teacher(capsys, name):
    Path(name).write_text(UNANSWERED[name])
    printed, recipe = init(capsys, name)
    assert (printed["rows"], printed["waiting"], printed["agreement"]) == (0, 40, True)
    assert (recipe.data.generate, recipe.teacher.url) == ("answers", None)
    assert recipe.data.seq_len > recipe.teacher.max_tokens


@pytest.mark.slow
@pytest.mark.parametrize("name", UNANSWERED)
def test_the_run_asks_the_prompts_that_init_saw(capsys, tiny_model, name):
    Path(name).write_text(UNANSWERED[name])
    with endpoint(lambda body: f"You asked: {prompt_of(body)}") as server:
        init(capsys, name, "--name", "asked", "--model", tiny_model, *at(server))
        built(run_here("asked", to="source_rows"))
    asked = [prompt_of(body).replace(", old,", "").lower().rstrip("?") for body in server.requests]
    assert sorted(asked) == sorted(q.lower().rstrip("?") for q in QUESTIONS)


def test_it_says_which_teacher_it_chose_and_shows_a_waiting_row(capsys, tiny_model):
    file = table(["text", "label"], answered(0))
    assert "--labels A,B,C" in refusal(capsys, file)
    assert main(["init", file, "--labels", "fruit, no,7", "--model", str(tiny_model)]) == 0
    out, err = capsys.readouterr()
    assert "Data      200 prompts without answers\n" in out
    assert "SmolLM2-1.7B-Instruct on this machine, about 200 requests" in out
    assert "agreement with the teacher, by exact_match," in out
    assert PAIRS[0][0] in out
    assert "⟦(the teacher's answer)" in out.replace("⟦ ", "⟦")
    assert "Name a better one with --teacher MODEL" in err
    assert "labels: [fruit, 'no', '7']" in Path("recipes/tickets.yaml").read_text()


def test_an_endpoint_gets_a_cap_and_no_request(capsys, monkeypatch):
    monkeypatch.setenv("THE_KEY", "s3cret")
    with endpoint(lambda body: "") as server:
        file = table(["q", "a"], answered(12))
        assert main(["init", file, *at(server), "--teacher-key-env", "THE_KEY"]) == 0
    assert f"sends the rows to {server.section['url']}" in capsys.readouterr().err
    written = Path("recipes/tickets.yaml").read_text()
    for line in ("max_requests: 600 #", "# price: ", "api_key_env: THE_KEY\n", "labels: auto"):
        assert line in written
    assert not server.requests
    assert "s3cret" not in written


def test_a_few_blanks_are_dropped_and_the_offered_command_fills_them(capsys):
    file = table(["q", "a"], answered(190, " "), "my tickets.csv")
    printed, recipe = init(capsys, file, "--name", "bot")
    assert (printed["dropped"], recipe.teacher) == ({"empty": 10}, None)
    (offer,) = printed["offers"]
    printed, recipe = init(capsys, *shlex.split(offer["command"])[2:])
    assert (printed["recipe"], printed["waiting"], printed["dropped"]) == ("bot", 10, {})
    assert (recipe.data.generate, printed["agreement"], printed["offers"]) == ("answers", False, [])


def test_answers_in_the_first_column_and_outside_the_sample_are_found(capsys, monkeypatch):
    monkeypatch.setattr("xtrain_dagster.apps.init.sample.SAMPLE_SIZE", 100)
    printed, recipe = init(capsys, table(["Thema", "Frage"], [row[::-1] for row in answered(9)]))
    assert recipe.data.columns == {"input": "Frage", "output": "Thema"}
    assert (printed["rows"], recipe.data.labels) == (9, "auto")


@pytest.mark.parametrize("above", ["Tickets of May,\r\n,\r\n", "# Exported today\n# By the desk\n"])
def test_a_title_above_mostly_blank_answers_is_no_header(capsys, above):
    printed, recipe = init(capsys, table(["ticket", "team"], answered(12), above=above))
    assert recipe.data.columns == {"input": "ticket", "output": "team"}
    assert (printed["rows"], printed["waiting"]) == (12, 188)


def test_a_context_is_part_of_the_prompt_and_no_answer(capsys):
    printed, _ = init(capsys, table(["question", "context"], SENTENCES))
    assert (printed["waiting"], printed["used"]) == (200, ["question", "context"])


def test_text_still_gets_cpt_and_the_offered_command_gives_questions(capsys):
    printed, recipe = init(capsys, handbook(".md", "{0}\n\nAgain: {0}"), "--method", "cpt")
    assert (recipe.train.method.kind, recipe.teacher) == ("cpt", None)
    printed, recipe = init(capsys, *shlex.split(printed["offers"][0]["command"])[2:])
    assert (recipe.data.generate, recipe.train.method.kind) == ("questions", "lora")


def test_a_short_document_gets_more_questions_on_each_passage(capsys):
    printed, recipe = init(capsys, ROOT / "recipes/methods/handbook.txt", "--generate", "questions")
    assert (printed["waiting"], recipe.data.questions_per_passage) == (4, 10)
    assert printed["offers"] == []


def test_documents_that_cpt_cannot_read_get_questions(capsys):
    folder = handbook(".html", "<html><body><p>{}</p></body></html>")
    Path(folder, "notes.txt").write_text("These pages were saved from the wiki.")
    assert main(["init", folder]) == 0
    out = capsys.readouterr().out
    assert "Data      13 passages\n" in out
    assert "the teacher will get it:\nShelf 0 of aisle 0 holds" in out


def test_a_table_of_answers_among_documents_does_not_hide_them(capsys):
    folder = handbook(".html", "<p>{}</p>")
    table(["question", "answer"], name=f"{folder}/faq.csv")
    printed, recipe = init(capsys, folder)
    assert recipe.teacher is None
    offered = shlex.split(printed["offers"][0]["command"])[2:]
    for arguments in (offered, [folder, "--teacher", "a/b", "--force"]):
        printed, recipe = init(capsys, *arguments)
        assert (recipe.data.generate, printed["rows"], printed["waiting"]) == ("questions", 200, 12)


def test_another_table_among_documents_is_refused_with_the_way_out(capsys):
    folder = handbook(".html", "<p>{}</p>")
    prices = [(f"Widget model {n} large", n * 3, n % 7) for n in range(40)]
    table(["item", "price", "stock"], prices, f"{folder}/prices.csv")
    assert "--generate questions" in refusal(capsys, folder)
    message = refusal(capsys, folder, "--generate", "questions")
    assert "prices.csv:2: " in message
    assert "move it out of handbook" in message


def test_free_text_gets_the_judge_only_when_one_is_named(capsys):
    printed, recipe = init(capsys, table(["q", "a"], SENTENCES))
    assert (recipe.eval.suites[0].metric, recipe.eval.judge) == ("loss", None)
    command = shlex.split(printed["offers"][0]["command"])[2:]
    _, recipe = init(capsys, *command, "--rubric", "Kind: names it # at once")
    (suite,) = recipe.eval.suites
    assert (suite.metric, suite.rubric) == ("judge", "Kind: names it # at once")
    assert recipe.eval.judge.model == "HuggingFaceTB/SmolLM2-1.7B-Instruct"


def test_the_teacher_fits_the_machine_and_is_larger_than_its_student(tmp_path):
    def chosen(kind, gibibytes):
        device = Device(kind=kind, name="a device", memory_bytes=gibibytes * GIB)
        file, home = table(["q", "a"], answered(12)), Home.from_environment()
        found = draft_for_data(file, tmp_path / "r/new.yaml", InitOptions(), device, home).findings
        return found["teacher"]["model"], found["model"]

    assert chosen("cuda", 24) == ("Qwen/Qwen3-4B-Instruct-2507", "Qwen/Qwen3-0.6B")
    assert chosen("rocm", 192) == ("Qwen/Qwen3-30B-A3B-Instruct-2507", "Qwen/Qwen3-8B")
    with pytest.raises(UsageError, match=r"too little memory.*--teacher-url"):
        chosen("cpu", 4)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("some.csv --teacher gpt-5", "add --teacher-url"),
        ("some.csv --teacher-url http://127.0.0.1:9", "Name the teacher's model"),
        ("some.csv --teacher m --teacher-url 127.0.0.1:9", "--teacher-url: "),
        ("some.csv --judge a/b --judge-key-env KEY", "Give its --judge-url"),
        ("some.csv --judge m --judge-url http://127.0.0.1:9 --judge-key-env s3cret-1", "variable"),
        ("some.csv --rubric Polite", "--rubric is for a judge"),
        ("some.csv --generate labels", "use answers or questions"),
        ("some.csv --generate questions", "has no document"),
        ("some.csv --labels fruit", "two or more"),
        ("some.csv --labels fruit,tool", "lacks answers that some.csv has: animal"),
        ("some.csv --teacher a/b --method dpo", "does not train on"),
        ("all.csv --teacher a/b", "nothing to write"),
        ("todo.csv", "every answer is 'TODO'"),
        ("ids.csv", "'categoryId' is an id"),
    ],
)
def test_a_refusal_names_its_cause(capsys, arguments, cause):
    table(["q", "a"], answered(30), "some.csv"), table(["q", "a"], name="all.csv")
    table(["question", "answer"], answered(0, "TODO"), "todo.csv")
    table(["text", "categoryId"], [(q, n % 3) for n, q in enumerate(QUESTIONS)], "ids.csv")
    message = refusal(capsys, *arguments.split())
    assert cause in message
    assert "s3cret" not in message
    assert not Path("recipes").exists()
