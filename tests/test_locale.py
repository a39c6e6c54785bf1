"""xtrain's own files are UTF-8, whatever the locale."""

import ast
import json
from pathlib import Path

from tests.product import xtrain
from tests.stages.data.rig import qa
from tests.tiny import topic_rows, write_jsonl

ROOT = Path(__file__).parents[1]
ASCII = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}


def test_the_data_stages_pass_in_an_ascii_locale(bench):
    write_jsonl(bench.data / "a.jsonl", [qa("zmienić hasło", "konto")] * 2 + topic_rows(20))
    recipe = bench.recipe({"data.dedupe.minhash": True, "data.system_prompt": "Odpowiedz krótko."})
    done = xtrain("run", recipe, "--to", "token_shards", "--json", **ASCII)
    assert done.returncode == 0, done.stderr
    shards = Path(json.loads(done.stdout)["stages"]["dataset_shards"]["path"])
    assert "zmienić hasło" in (shards / "summary.md").read_text("utf-8")


def test_no_text_file_is_read_or_written_in_the_locales_encoding():
    arguments = {"read_text": 0, "write_text": 1}
    files = [
        path
        for top in ("assets", "resources", "xtrain_dagster")
        for path in (ROOT / top).rglob("*.py")
    ]
    bare = [
        f"{path}:{node.lineno}"
        for path in files
        for node in ast.walk(ast.parse(path.read_bytes()))
        if isinstance(node, ast.Call)
        and arguments.get(getattr(node.func, "attr", None)) == len(node.args)
        and "encoding" not in {each.arg for each in node.keywords}
    ]
    assert len(files) > 100
    assert bare == []
