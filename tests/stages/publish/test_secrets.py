"""Every secret here has MARKED in it."""

import base64
import json
import sqlite3
import zlib
from contextlib import closing, suppress

import pytest

from tests.product import xtrain, xtrain_json
from xtrain_dagster.base.files import files_under
from xtrain_dagster.base.redaction import text_without_secrets


def readings(path):
    """Its bytes, and all that it holds encoded or compressed."""
    yield (content := path.read_bytes())
    if path.name == "receipt.json":
        yield base64.b64decode(json.loads(content)["payload"])
    if content.startswith(b"SQLite format 3"):
        with closing(sqlite3.connect(path)) as database:
            tables = database.execute("SELECT name FROM sqlite_master WHERE type = 'table'")
            for (table,) in tables.fetchall():
                for row in database.execute(f'SELECT * FROM "{table}"'):
                    yield repr(row).encode()
                    for cell in row:
                        with suppress(TypeError, zlib.error):
                            yield zlib.decompress(cell)


@pytest.mark.publishing
def test_no_secret_reaches_the_store_the_logs_the_receipt_or_dagster(world, kubo, monkeypatch):
    world.agenticplace.key = "MARKED-place"
    monkeypatch.setenv("PLACE_KEY", world.agenticplace.key)
    login = world.mindx.address.replace("//", "//me:MARKEDpassword@")
    recipe = world.recipe(
        {
            "train.env": {"WANDB_API_KEY": "MARKED-wandb", "PGPASSWORD": "MARKED-pg"},
            "publish.mindx.fallback_model": "tiny",
            "publish.agenticplace.api_url": f"{world.agenticplace.address}/v1/listings?key=MARKED",
            "publish.agenticplace.api_key_env": "PLACE_KEY",
            "publish.billing.x402.facilitator_url": login,
        }
    )
    # Each of these errors repeats the key that came with the request, and its address.
    world.hub.faults["/commit/"], world.lighthouse.faults["POST"] = ["500"], ["500"]
    world.agenticplace.faults["POST"], world.mindx.faults["PATCH"] = ["503"], ["403"]
    world.bankon.faults["/node/"] = ["500", "403"]
    runs = [xtrain("run", "tiny", "--send", *more) for more in ([], ["--json"])]
    runs.append(xtrain("run", "tiny", "--set", "train.env.HF_TOKEN=MARKED-override"))
    runs.append(xtrain("plan", "tiny", "--send"))
    assert [run.returncode for run in runs] == [1, 0, 2, 0], [run.stderr for run in runs]
    assert "for Bearer <hidden>" in runs[0].stderr
    assert world.ledger["agenticplace"]["answer"]["asked"]["as"] == "Bearer <hidden>"

    home, key = world.bench.folder / "home", world.bench.folder / "home" / "keys" / "signing.key"
    secrets = [b"MARKED", key.read_bytes().splitlines()[2]]
    searched = set(files_under(world.bench.folder))
    assert all(
        any(path.is_relative_to(home / part) for path in searched)
        for part in ("store", "logs", "dagster")
    )
    holders = {
        path
        for path in searched
        if path.exists()
        for text in readings(path)
        for s in secrets
        if s in text
    }
    assert holders == {recipe, key}
    assert not [run.args for run in runs if "MARKED" in run.stdout + run.stderr]
    assert not [name for name, content in world.hub.files.items() if b"MARKED" in content]


@pytest.mark.parametrize(
    "assignment",
    [
        "train.env.HF_TOKEN=MARKED-1",
        "train.env.openai_apikey=MARKED-4",
        "train.env={AWS_SECRET_ACCESS_KEY: MARKED-2}",
        "publish.lighthouse.api_key_env=MARKED.3",
        "train.env.SLACK_WEBHOOK=https://127.0.0.1/MARKED",
        "data.path=https://127.0.0.1/rows.csv?code=MARKED",
    ],
)
def test_a_secret_where_it_would_be_kept_is_refused_and_not_repeated(bench, capsys, assignment):
    code, refusal = xtrain_json(capsys, "run", bench.recipe(), "--set", assignment)
    assert (code, "secret" in refusal["error"], "MARKED" in refusal["error"]) == (2, True, False)


def test_keys_are_hidden_in_text_and_in_json_that_stays_json():
    text = json.dumps({"at": "https://me:pw@127.0.0.1/a?page=2&api_key=k1", "key": 'se"cret'})
    assert json.loads(text_without_secrets(text, ['se"cret', ""])) == {
        "at": "https://<hidden>@127.0.0.1/a?page=2&api_key=<hidden>",
        "key": "<hidden>",
    }
