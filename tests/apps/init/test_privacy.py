import json
import re
from pathlib import Path

import pytest

from tests.apps.init.test_init import PAIRS, init, table
from tests.stages.data.rig import assistant, user
from tests.tiny import write_jsonl
from xtrain_dagster.apps.init import sample
from xtrain_dagster.apps.init.options import InitOptions
from xtrain_dagster.apps.init.privacy import Privacy
from xtrain_dagster.base.home import Home
from xtrain_dagster.cli.main import main
from xtrain_dagster.recipe.load import load_recipe
from xtrain_dagster.recipe.redact import KINDS

EMAILS = [f"customer{n}@example.com" for n in range(40)]
ASKED = [f"{question} I am {email}" for (question, _), email in zip(PAIRS, EMAILS, strict=False)]
TEACHER = ["--teacher", "big", "--teacher-url", "http://127.0.0.1:9/v1"]


def chats(reply):
    rows = [{"messages": [user(q), reply(email)]} for q, email in zip(ASKED, EMAILS, strict=True)]
    write_jsonl(Path("chats.jsonl"), rows)
    return "chats.jsonl"


def call(email):
    function = {"name": "send", "arguments": {"to": [email], "text": "Your parcel is on its way."}}
    return {"role": "assistant", "content": "", "tool_calls": [{"function": function}]}


def test_it_turns_redaction_on_and_neither_shows_nor_keeps_a_value(capsys, tiny_model):
    rows = [(asked, answer) for asked, (_, answer) in zip(ASKED, PAIRS, strict=False)]
    file = table(["text", "category"], [*rows, ("Block 4111 1111 1111 1111", PAIRS[0][1])])
    assert main(["init", file, "--model", str(tiny_model)]) == 0
    printed = "".join(capsys.readouterr())
    assert "  Redact    on; 41 rows hold 40 email, 1 card\n" in printed
    assert "I am [EMAIL]" in printed
    assert "data.redact.kinds" in printed
    assert load_recipe(Path("recipes/tickets.yaml")).recipe.data.redact
    written = [*Path("recipes").iterdir(), *Home.from_environment().root.rglob("*")]
    for text in [printed.encode(), *(path.read_bytes() for path in written if path.is_file())]:
        assert not re.search(rb"customer\d+@|4111 1111", text)


@pytest.mark.parametrize("generate", ["answers", "questions"])
def test_what_a_teacher_would_be_sent_counts(capsys, generate):
    Path("texts.txt").write_text(("\n" if generate == "answers" else "\n\n").join(ASKED * 3))
    assert main(["init", "texts.txt", "--generate", generate, *TEACHER]) == 0
    assert "@example.com" not in "".join(capsys.readouterr())
    assert load_recipe(Path("recipes/texts.yaml")).recipe.data.redact


def test_a_value_that_the_sample_missed_is_seen(capsys, monkeypatch):
    monkeypatch.setattr(sample, "SAMPLE_SIZE", 40)
    printed, recipe = init(capsys, table(["text", "category"], [*PAIRS, (ASKED[0], PAIRS[0][1])]))
    assert printed["personal_data"] == {"email": 1}
    assert recipe.data.redact


@pytest.mark.parametrize(
    "reply",
    [
        assistant,
        call,
        lambda email: assistant(json.dumps({"topic": "a late parcel " * 9, "from": {"to": email}})),
        lambda email: assistant(f"Topic: {'a late parcel ' * 9}\nSender: {email}"),
        lambda email: assistant("Please write to support@example.com."),
        lambda email: assistant(f"**Topic:** a late parcel\n**Email:** {email}"),
        lambda email: assistant(f"<topic>a late parcel</topic><email>{email}</email>"),
        lambda email: assistant(f"SELECT * FROM customers WHERE email = '{email}';"),
        lambda email: assistant(f"The e-mail address that the customer gave is {email}."),
    ],
)
def test_it_leaves_redaction_off_where_the_answers_are_the_values(capsys, reply):
    assert main(["init", chats(reply)]) == 0
    printed = " ".join("".join(capsys.readouterr()).split())
    assert "data.redact is off: 40 of the answers are such values (email)" in printed
    assert "{kinds: [phone, card, iban, ssn, ip, api_key]}" in printed
    assert load_recipe(Path("recipes/chats.yaml")).recipe.data.redact is None


@pytest.mark.parametrize(
    "reply",
    [
        lambda email: assistant("We are sorry, and will send it again.\nEmail: help@example.com"),
        lambda email: assistant("We are sorry, and will send it again today.\nPhone: 415-555-2671"),
        lambda email: assistant(email if email == EMAILS[0] else "We will send it again."),
    ],
)
def test_a_value_in_passing_or_a_stray_answer_is_no_extraction(capsys, reply):
    assert init(capsys, chats(reply))[1].data.redact


def test_it_says_how_many_answers_repeat_a_value_in_passing(capsys):
    file = chats(lambda email: assistant(f"We have sent a new label to {email} just now."))
    assert main(["init", file]) == 0
    assert "where answers have one, as 40 do" in " ".join("".join(capsys.readouterr()).split())
    assert load_recipe(Path("recipes/chats.yaml")).recipe.data.redact


def test_a_number_that_the_answer_writes_otherwise_leaves_it_off(capsys):
    rows = [(f"Tidy up (415) 555-{n}", f"415555{n}") for n in range(2600, 2640)]
    assert init(capsys, table(["question", "answer"], rows))[1].data.redact is None


def test_it_advises_no_empty_list_of_kinds():
    for is_on in (True, False):
        privacy = Privacy(is_on, {"email": 7}, 7, 7, KINDS, is_extraction=True, mentions=7)
        assert "kinds" not in privacy.notices()[0]


def test_an_error_names_redaction_as_its_cause_and_quotes_no_value(capsys):
    def error(*arguments):
        assert main(["init", *arguments]) == 2
        return " ".join("".join(capsys.readouterr()).split())

    senders = table(["text", "category"], zip(EMAILS, ["spam", "ham"] * 20, strict=True))
    assert re.search(r"has 1 different prompts.*data\.redact.*--no-redact", error(senders))
    file = table(["text", "category"], [*PAIRS, ("Who?", EMAILS[0])])
    labelled = [file, "--labels", ",".join({answer for _, answer in PAIRS})]
    assert "has: [EMAIL]. With --no-redact" in error(*labelled)
    assert EMAILS[0] in error(*labelled, "--no-redact")
    rows = [{"messages": [user(q), assistant(a)]} for q, a in PAIRS[:40]]
    write_jsonl(Path("a.jsonl"), [*rows, *[{"Please refund 4111 1111 1111 1111": 1}] * 20])
    assert "its columns: Please refund [CARD]" in error("a.jsonl")


def test_a_rare_label_that_is_an_address_leaves_it_off(capsys):
    rows = [*PAIRS, *((asked, "legal@example.com") for asked in ASKED[:3])]
    data = init(capsys, table(["text", "category"], rows))[1].data
    assert (data.labels, data.redact) == ("auto", None)


def test_the_option_decides_either_way(capsys):
    assert init(capsys, chats(assistant), "--redact")[1].data.redact
    file = chats(lambda email: assistant("We will send it again."))
    assert init(capsys, file, "--no-redact", "--force")[1].data.redact is None
    assert InitOptions(redact=False).command("a.csv") == "xtrain init a.csv --no-redact --force"


def test_the_comments_that_close_the_loop_work_as_written(capsys):
    printed, recipe = init(capsys, table(["text", "category"]))
    assert (recipe.data.redact, recipe.data.mix, recipe.serve.capture) == (None, (), False)
    path = Path(printed["path"])
    path.write_text(re.sub(r"# (redact|mix|quarantine):", r"\1:", path.read_text()))
    data = load_recipe(path).recipe.data
    assert (bool(data.redact), data.mix[0].source, data.quarantine) == (True, "feedback", True)
