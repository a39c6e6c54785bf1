import csv
import io
import json
from pathlib import Path

import pytest

from tests.product import built, run_here, xtrain_json
from tests.stages.data.rig import said
from tests.tiny import shared_data, topic_rows, write_jsonl
from xtrain_dagster.apps.init.draft import InitOptions, draft_for_data
from xtrain_dagster.apps.init.preview import Preview
from xtrain_dagster.apps.init.saving import name_from
from xtrain_dagster.apps.init.scheme import choose_scheme_for
from xtrain_dagster.apps.init.settings import GPU_MODELS
from xtrain_dagster.base.device import Device
from xtrain_dagster.base.home import Home
from xtrain_dagster.cli.main import main
from xtrain_dagster.recipe.load import load_recipe
from xtrain_dagster.stages.data.shards import read_split
from xtrain_dagster.stages.data.tokens import template
from xtrain_dagster.stages.evaluate.report import Report
from xtrain_dagster.stages.train.memory import GIB, estimate_for
from xtrain_dagster.stages.train.shape import shape_of
from xtrain_dagster.store.store import Store

PAIRS = [(row["prompt"], row["completion"]) for row in topic_rows(200)]


def table(header, rows=PAIRS, name="tickets.csv", delimiter=",", encoding="utf-8", above=""):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter).writerows([*([header] if header else []), *rows])
    Path(name).parent.mkdir(exist_ok=True)
    Path(name).write_bytes((above + text.getvalue()).encode(encoding))
    return name


def init(capsys, *arguments):
    code, printed = xtrain_json(capsys, "init", *arguments)
    assert code == 0, printed
    return printed, load_recipe(Path(printed["path"])).recipe


def refusal(capsys, *arguments):
    code, printed = xtrain_json(capsys, "init", *arguments)
    assert code == 2
    return printed["error"]


def held_out(name, model):
    outcome = run_here(name, to="dataset_shards", overrides={"model.name": str(model)})
    sides = (read_split(outcome.stages["dataset_shards"].path, side) for side in ("test", "train"))
    return [{said(row) for row in side} for side in sides]


def test_a_csv_becomes_a_release_and_a_later_export_is_checked_and_tested(capsys, tiny_model):
    rows = [(row["prompt"], row["completion"]) for row in topic_rows(400)]
    table(["text", "category"], rows[:250], "tickets/1.csv")
    printed, recipe = init(capsys, "tickets", "--model", tiny_model)
    assert (printed["recipe"], printed["rows"], printed["test_rows"]) == ("tickets", 250, 50)
    assert recipe.data.labels == "auto"
    # A model with random weights needs more training than init gives a real one.
    longer = {"autotune.enabled": False, "train.optimizer.lr": 0.005, "train.schedule.epochs": 8}
    assert "published_listing" in built(run_here("tickets", overrides=longer))
    tested, trained = held_out("tickets", tiny_model)
    assert (len(tested), len(trained)) == pytest.approx((50, 200), abs=15)
    assert not tested & trained

    table(
        ["text", "category"],
        [(q, a.replace("tool", "fruit")) for q, a in rows[250:]],
        "tickets/2.csv",
    )
    stopped = run_here("tickets", overrides=longer)
    assert "2.csv: release 1 disputes" in stopped.error
    assert "look like 'tool'" in stopped.error

    table(["text", "category"], [(f"{q} wet", "red") for q, _ in rows[250:270]], "tickets/2.csv")
    stages = run_here("tickets", overrides=longer).stages
    assert "The label 'red' is new, with 20 rows" in " ".join(stages["token_shards"].notices)
    report = Report.read(stages["eval_report"].path / "report.json")
    assert [each.value for each in report.tasks[0].slices] == ["animal", "fruit", "red", "tool"]


def test_a_large_data_set_gives_up_a_smaller_share(capsys):
    rows = [(f"{q} {n}", a) for q, a in PAIRS for n in range(40)]
    assert init(capsys, table(["q", "a"], rows))[1].data.test_split == 0.05


@pytest.mark.parametrize(
    ("header", "arrange", "columns"),
    [
        (["Question", "Answer"], lambda n, q, a: [q, a], {}),
        (["Frage", "Thema"], lambda n, q, a: [q, a], {"input": "Frage", "output": "Thema"}),
        (["Thema", "Frage"], lambda n, q, a: [a, q], {"input": "Frage", "output": "Thema"}),
        (["question", "team"], lambda n, q, a: [q, a], {"input": "question", "output": "team"}),
        (
            ["Ticket ID", "opened", "Customer message", "agent", "Intent"],
            lambda n, q, a: [n, f"2026-01-{n % 28 + 1:02}", q, f"agent {n % 3}", a],
            {"input": "Customer message", "output": "Intent"},
        ),
        (["a: b #c", "[x, y]"], lambda n, q, a: [q, a], {"input": "a: b #c", "output": "[x, y]"}),
        (["no", "1.10"], lambda n, q, a: [q, a], {"input": "no", "output": "1.10"}),
        (
            ["two\nlines", "{{ y }}"],
            lambda n, q, a: [q, a],
            {"input": "two\nlines", "output": "{{ y }}"},
        ),
        (None, lambda n, q, a: [q, a], {"input": "0", "output": "1"}),
        (
            ["What broke?", "Team"],
            lambda n, q, a: [q, a],
            {"input": "What broke?", "output": "Team"},
        ),
    ],
)
def test_the_columns_are_found(capsys, tiny_model, header, arrange, columns):
    rows = [arrange(n, *pair) for n, pair in enumerate(PAIRS)]
    printed, recipe = init(capsys, table(header, rows))
    assert (recipe.data.columns, printed["rows"]) == (columns, 200)
    assert set() < held_out("tickets", tiny_model)[0] < {*PAIRS}


@pytest.mark.parametrize(
    "saved",
    [
        {"delimiter": ";", "encoding": "utf-8-sig"},
        {"delimiter": "\t", "encoding": "utf-16"},
        {"above": "Tickets of 2026\r\n\r\n"},
        {"rows": PAIRS[::-1]},
    ],
)
def test_a_file_as_people_save_it_gives_the_same_recipe_and_test(capsys, tiny_model, saved):
    def written():
        return Path("recipes/tickets.yaml").read_text(), held_out("tickets", tiny_model)[0]

    init(capsys, table(["Frage", "Thema"]))
    clean = written()
    init(capsys, table(["Frage", "Thema"], **saved), "--force")
    assert written() == clean


@pytest.mark.parametrize(
    ("row", "method", "metric"),
    [
        (lambda q, a: {"prompt": q, "completion": f"It is a {a}, as {q} shows."}, "lora", "loss"),
        (lambda q, a: {"prompt": q, "completion": json.dumps({"a": a})}, "lora", "json_match"),
        (lambda q, a: {"text": q, "target": {"role": a}}, "lora", "json_match"),
        (lambda q, a: {"prompt": q, "chosen": a, "rejected": "no"}, "orpo", "exact_match"),
        (lambda q, a: {"prompt": q, "completion": a, "label": a != "tool"}, "kto", "exact_match"),
        (lambda q, a: {"body": f"{q} is a {a}"}, "cpt", "loss"),
        (lambda q, a: {"text": f"{q} is a {a}. " * 30, "origin": a}, "cpt", "loss"),
    ],
)
def test_the_method_and_the_metric_suit_the_rows(capsys, tmp_path, row, method, metric):
    _, recipe = init(capsys, write_jsonl(tmp_path / "rows.jsonl", [row(*pair) for pair in PAIRS]))
    assert (recipe.train.method.kind, recipe.eval.suites[0].metric) == (method, metric)


@pytest.mark.parametrize(
    ("name", "called", "method", "metric"),
    [
        ("banking77/train.csv", "banking77", "lora", "exact_match"),
        ("gsm8k/train.jsonl", "gsm8k", "lora", "loss"),
        ("preference/pairs.jsonl", "pairs", "orpo", "loss"),
        ("text", "text", "cpt", "loss"),
    ],
)
def test_public_data_sets_are_recognised(capsys, name, called, method, metric):
    printed, _ = init(capsys, shared_data(name))
    assert (printed["recipe"], printed["method"], printed["metric"]) == (called, method, metric)


def test_it_asks_where_two_columns_are_as_likely_and_takes_the_answer(capsys):
    file = table(["text", "label", "team"], [(q, a, a.upper()) for q, a in PAIRS])
    assert "'text', 'label', 'team'" in refusal(capsys, file)
    assert "no column taem" in refusal(capsys, file, "--input", "text", "--output", "taem")
    assert not Path("recipes").exists()
    _, recipe = init(capsys, file, "--input", "text", "--output", "team")
    assert recipe.data.columns == {"input": "text", "output": "team"}


@pytest.mark.parametrize(
    ("header", "first", "columns"),
    [
        (["message", "category"], ("why is it red", "question"), ["message", "category"]),
        (None, ("I cannot open the document", "tool"), ["0", "1"]),
    ],
)
def test_a_row_with_a_word_that_names_columns_is_still_a_row(capsys, header, first, columns):
    printed, recipe = init(capsys, table(header, [first, *PAIRS]))
    assert ([*recipe.data.columns.values()], printed["rows"]) == (columns, 201)


def test_a_title_with_a_comma_is_no_header(capsys):
    printed, recipe = init(capsys, table(["ticket", "answer"], above="Tickets, March\r\n"))
    assert (recipe.data.columns, printed["rows"]) == ({"input": "ticket", "output": "answer"}, 200)


def test_excels_unicode_text_is_a_table(capsys):
    file = table(["question", "answer"], name="tickets.txt", delimiter="\t", encoding="utf-16")
    printed, _ = init(capsys, file)
    assert (printed["kind"], printed["rows"]) == ("conversation", 200)


def test_conversations_with_unknown_roles_do_not_pass_for_prose(capsys, tmp_path):
    turns = [[{"role": "customer", "content": q}, {"role": "desk", "content": a}] for q, a in PAIRS]
    file = write_jsonl(tmp_path / "chats.jsonl", [{"messages": each} for each in turns])
    assert "customer" in refusal(capsys, file)


def test_a_column_that_becomes_the_system_prompt_is_named(capsys):
    file = table(["ticket", "System", "team"], [(q, "SAP", a) for q, a in PAIRS])
    assert main(["init", file]) == 0
    assert "gives the system prompt" in capsys.readouterr().err


def test_a_name_loses_its_accents_and_is_asked_for_if_nothing_is_left(capsys):
    assert init(capsys, table(["q", "a"], name="Übersicht.csv"))[0]["recipe"] == "Ubersicht"
    assert "--name" in refusal(capsys, table(["q", "a"], name="数据.csv"))


def test_force_leaves_a_test_file_alone(capsys):
    init(capsys, table(["q", "a"]))
    Path("recipes/tickets.test.jsonl").write_text("my own cases")
    init(capsys, "tickets.csv", "--force")
    assert Path("recipes/tickets.test.jsonl").read_text() == "my own cases"


def test_nothing_is_replaced_unasked(capsys):
    init(capsys, table(["q", "a"]), "--name", "my-bot")
    Path("recipes/my-bot.yaml").write_text("edited")
    assert "--force" in refusal(capsys, "tickets.csv", "--name", "my-bot")
    assert "already has this name" in refusal(capsys, "tickets.csv", "--name", "my_bot", "--force")
    assert Path("recipes/my-bot.yaml").read_text() == "edited"


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["missing.csv"], "missing.csv does not exist"),
        (["few.csv"], "has 5 different prompts"),
        (["empty.csv"], "has no rows"),
        (["."], "holds the recipes folder"),
        (["tickets.csv", "--name", "../out"], "use letters"),
        (["tickets.csv", "--name", "scaling-studies"], "is reserved"),
        (["tickets.csv", "--method", "sft"], "the methods are lora"),
        (["tickets.csv", "--method", "dpo"], "is not preference data"),
        (["tickets.csv", "--output", "a"], "together"),
        (["tickets.csv", "--split", "test"], "for a Hub data set"),
        ([], "Give DATA"),
    ],
)
def test_a_refusal_names_its_cause(capsys, arguments, cause):
    table(["q", "a"]), table(["q", "a"], PAIRS[:5], "few.csv"), table(None, [], "empty.csv")
    assert cause in refusal(capsys, *arguments)


def test_the_project_can_be_moved(capsys, tmp_path):
    init(capsys, table(["q", "a"], name="support tickets/train.csv"))
    file = load_recipe(tmp_path / "recipes" / "support-tickets.yaml")
    assert file.recipe.data.path == "../support tickets/train.csv"


# Hidden size, feed-forward size, layers, heads and tied embeddings.
QWEN3 = {
    "Qwen/Qwen3-8B": (4096, 12288, 36, 32, False),
    "Qwen/Qwen3-4B": (2560, 9728, 36, 32, True),
    "Qwen/Qwen3-1.7B": (2048, 6144, 28, 16, True),
    "Qwen/Qwen3-0.6B": (1024, 3072, 28, 16, True),
}


@pytest.mark.parametrize(
    ("rows", "method", "warm"), [(200, "lora", False), (1200, "lora", True), (1200, "grpo", False)]
)
def test_warm_starts_are_on_where_a_full_run_is_long(capsys, rows, method, warm):
    file = table(["q", "a"], [(f"ticket number {n}", "ab"[n % 2]) for n in range(rows)])
    assert init(capsys, file, "--method", method)[1].train.warm_start.enabled is warm


@pytest.mark.parametrize("method", ["lora", "full"])
@pytest.mark.parametrize("row", GPU_MODELS)
def test_the_model_for_a_card_fits_it_with_the_longest_rows(tmp_path, row, method):
    gibibytes, model = row[method == "full"], row[2]
    card = Device(kind="rocm", name="a card", memory_bytes=gibibytes * GIB)
    file, path = table(["q", "a"], [(q, a * 3000) for q, a in PAIRS]), tmp_path / "r" / "new.yaml"
    draft = draft_for_data(file, path, InitOptions(method=method), card, Home.from_environment())
    Path("new.yaml").write_text(draft.recipe)
    recipe = load_recipe(Path("new.yaml")).recipe
    assert (recipe.model.name, recipe.data.seq_len) == (model, 8192)
    names = ["hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads"]
    config = dict(zip([*names, "tie_word_embeddings"], QWEN3[model], strict=True))
    shape = shape_of(config | {"head_dim": 128, "num_key_value_heads": 8, "vocab_size": 151936})
    peak = estimate_for(recipe, shape, card, "bfloat16").peak(8192, recompute=True)
    assert peak < card.usable_bytes


@pytest.mark.parametrize(
    "url",
    [
        "http://127.0.0.1/tickets?token=s3cret",
        "http://127.0.0.1/tickets.csv?signature=s3/cret",
        "s3://s3cret@tickets/train.csv",
    ],
)
def test_no_credential_in_a_url_becomes_the_recipes_name(url):
    assert name_from(url) == "tickets"


def test_fp8_is_left_off_on_a_card_where_vllm_would_refuse_it(tmp_path):
    def scheme(name, arch):
        card = Device(kind="cuda", name=name, arch=arch)
        return choose_scheme_for(card, None, Store(tmp_path), Preview())

    assert "8.9" in scheme("A100", "sm_80").why_none
    assert scheme("L4", "sm_89").name == "quark_fp8"


def test_without_a_gpu_or_llama_cpp_it_says_how_to_get_that(capsys, tiny_model, monkeypatch):
    monkeypatch.setenv("XTRAIN_BACKEND_LLAMA_CPP", "nowhere")
    assert main(["init", table(["text", "label"]), "--model", str(tiny_model)]) == 0
    assert "xtrain backend install llama.cpp" in capsys.readouterr().err
    assert load_recipe(Path("recipes/tickets.yaml")).recipe.quantize.applied_scheme is None


@pytest.mark.llama
def test_gguf_is_left_off_where_llama_cpp_cannot_read_the_filled_template(
    capsys, tiny_model, monkeypatch
):
    monkeypatch.setattr(template, "_AS_TEXT", "{% set size = 1000 | filesizeformat %}")
    tools = [{"type": "function", "function": {"name": "find", "parameters": {}}}]
    chats = (
        [{"role": "user", "content": f"item {n}"}, {"role": "assistant", "content": f"shelf {n}"}]
        for n in range(200)
    )
    lines = (json.dumps({"messages": turns, "tools": tools}) for turns in chats)
    Path("chats.jsonl").write_text("\n".join(lines))
    assert main(["init", "chats.jsonl", "--model", str(tiny_model)]) == 0
    written = Path("recipes/chats.yaml")
    assert "cannot read the chat template" in written.read_text()
    assert load_recipe(written).recipe.quantize.applied_scheme is None


@pytest.mark.llama
def test_without_a_gpu_it_picks_llama_cpp_where_that_is_installed(capsys, tiny_model):
    _, recipe = init(capsys, table(["text", "label"]), "--model", str(tiny_model))
    assert (recipe.quantize.applied_scheme, recipe.serve.backend) == ("gguf_q8_0", "llama.cpp")
