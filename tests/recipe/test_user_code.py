"""A key covers all the code behind a user's function, and that code is what runs."""

import sys

import pytest

from tests.product import built, gated_recipe, run_here
from tests.stages.data.rig import Shards, qa
from tests.tiny import topic_rows, write_jsonl
from xtrain_dagster.base.errors import UsageError
from xtrain_dagster.recipe import user_code
from xtrain_dagster.recipe.functions import load_function
from xtrain_dagster.recipe.user_code import read_code
from xtrain_dagster.stages.train.rewards import pin_rewards


def write(folder, **files):
    for name, text in files.items():
        path = folder / f"{name.replace('__', '/', name.count('__') - 2 * ('init' in name))}.py"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)


@pytest.mark.parametrize(
    "body",
    [
        "import middle\ndef f(): return middle.VALUE",
        "def f():\n    from middle import VALUE\n    return VALUE",
        "from box import inner\ndef f(): return inner.VALUE",
        "import box.inner as it\ndef f(): return it.VALUE",
        "from loose.part import VALUE\ndef f(): return VALUE",
        "import importlib\ndef f(): return importlib.import_module('middle').VALUE",
        "from box import *\ndef f(): return inner.VALUE",
    ],
    ids=[
        "two deep",
        "inside a function",
        "relative",
        "dotted",
        "namespace package",
        "by name",
        "star",
    ],
)
def test_an_edit_at_any_depth_changes_the_digest_and_the_result(tmp_path, body):
    write(
        tmp_path,
        own=body,
        middle="from leaf import VALUE",
        box____init__="__all__ = ['inner']",
        box__inner="from .deep import VALUE",
        box__deep="from leaf import VALUE",
        loose__part="from leaf import VALUE",
        unused="",
    )
    seen = []
    for value in (1, 2):
        write(tmp_path, leaf=f"VALUE = {value}")
        code = read_code("own:f", tmp_path / "own.py", "here")
        seen.append((code.digest, load_function("own:f", tmp_path / "own.py", "here")))
    assert seen[0][0] != seen[1][0]
    assert [function() for _, function in seen] == [1, 2], "each keeps its own version"
    write(tmp_path, unused="x = 1")
    assert read_code("own:f", tmp_path / "own.py", "here").digest == seen[1][0]
    assert "leaf" not in sys.modules


def test_a_module_in_a_folder_that_the_code_adds_to_the_path_counts(tmp_path):
    write(tmp_path, own="import sys\nsys.path.append('lib')\nimport far", lib__far="import near")
    digests = set()
    for value in (1, 2):
        write(tmp_path, lib__near=f"VALUE = {value}")
        digests.add(read_code("own:f", tmp_path / "own.py", "here").digest)
    assert len(digests) == 2


def test_a_package_can_read_its_own_files(tmp_path):
    body = "import box, importlib.resources as r\nf = lambda: (r.files(box) / 'x.txt').read_text()"
    write(tmp_path, own=body, box____init__="")
    (tmp_path / "box" / "x.txt").write_text("inside")
    assert load_function("own:f", tmp_path / "own.py", "here")() == "inside"


def test_the_versions_of_packages_count_and_the_standard_library_does_not(tmp_path, monkeypatch):
    write(tmp_path, own="import json, yaml\nfrom numpy.linalg import norm")
    code = read_code("own:f", tmp_path / "own.py", "here")
    assert ([*code.sources], code.installed) == (["own"], ("numpy", "yaml"))
    before, real = code.digest, user_code.metadata.version
    monkeypatch.setattr(user_code.metadata, "version", lambda n: "9" if n == "PyYAML" else real(n))
    assert code.digest != before


def test_a_helper_that_does_not_parse_is_named(tmp_path):
    write(tmp_path, own="import helper", helper="def (")
    with pytest.raises(UsageError, match=r"here: .*helper\.py cannot be imported"):
        read_code("own:f", tmp_path / "own.py", "here")


def test_a_name_added_to_a_transforms_helper_leaves_the_shards(bench):
    write_jsonl(bench.data / "a.jsonl", [qa("ask Ann", "ok"), *topic_rows(10)])
    edit = "import names\ndef f(row): return row | {'prompt': names.hide(row['prompt'])}"
    write(bench.data.parent, edit=edit, names="hide = str")
    assert ("ask Ann", "ok") in Shards(bench, {"data.transform": "edit:f"}).said
    write(bench.data.parent, names="hide = lambda text: text.replace('Ann', 'X')")
    assert ("ask X", "ok") in Shards(bench, {"data.transform": "edit:f"}).said


def test_a_rewards_helper_is_in_its_key(bench):
    method = {"train.method": {"kind": "grpo", "rewards": ["pay:f"]}}
    bench.recipe()
    write(bench.data.parent, pay="from rates import f", rates="f = min")
    before = pin_rewards(bench.invocation(method).file)
    write(bench.data.parent, rates="f = max")
    assert pin_rewards(bench.invocation(method).file) != before


def test_after_a_metrics_helper_is_mended_both_models_are_marked_by_the_same_code(bench):
    recipe = gated_recipe(bench, {"eval.suites.0.metric": "marks:f"})
    faulty = "f = lambda answer, reference: answer == reference != 'tool'"
    write(bench.data.parent, marks="from helper import f", helper=faulty)
    first = run_here(recipe).stages["eval_report"].metrics["tasks"]["topics"]["score"]
    write(bench.data.parent, helper="f = lambda answer, reference: answer == reference")
    outcome = run_here(recipe)
    scores = outcome.stages["eval_report"].metrics["tasks"]["topics"]
    assert scores["live"] == scores["score"] > first + 15
    assert "published_listing" not in built(outcome)


def test_force_reads_and_scores_again_past_every_cache(bench):
    """What these functions read is in no key."""
    write_jsonl(bench.data / "a.jsonl", topic_rows(20))
    write_jsonl(bench.data.parent / "test.jsonl", topic_rows(3, seed=9))
    code = (
        "from pathlib import Path\nword = Path(__file__).with_name('word').read_text\n"
        "def edit(row): return row | {'completion': word()}\n"
        "def mark(answer, reference): return len(word()) / 10\n"
    )
    write(bench.data.parent, own=code)
    suite = {"name": "own", "path": "test.jsonl", "metric": "own:mark", "transform": False}
    changes = {"data.transform": "own:edit", "eval.suites": [suite], "eval.max_new_tokens": 1}

    def marked(**options):
        bench.transcript.lines.clear()
        shards = Shards(bench, changes, "baseline_report", **options)
        return {answer for _, answer in shards.said}, any(
            "Scoring" in x for x in bench.transcript.lines
        )

    (bench.data.parent / "word").write_text("old")
    assert marked() == ({"old"}, True)
    (bench.data.parent / "word").write_text("newer")
    assert marked() == ({"old"}, False)
    assert marked(force=["source_rows"]) == ({"newer"}, False)
    assert marked(force=["baseline_report"]) == ({"newer"}, True)
