"""A secret has MARKED in it, and may be nowhere. What has LOCAL in it may not leave the machine."""

import base64
import json
import shutil

import pytest
import yaml

from tests.product import TEST, TRAIN, run_here, xtrain, xtrain_json
from tests.stages.publish.hub import REPO
from tests.stages.publish.stand_in import StandIn
from tests.stages.publish.test_secrets import readings
from tests.tiny import write_jsonl
from xtrain_dagster.assets import assembly
from xtrain_dagster.base.files import files_under
from xtrain_dagster.releases.receipt import read_receipt
from xtrain_dagster.resources.launcher import InProcessLauncher

SIGNED = "X-Amz-Credential=MARKED%2Fs3&code=MARKED-code"
PATH_KEY = "MARKED-0123456789abcdef"


class Bucket(StandIn):
    def answer(self, request):
        assert request.query["code"] == "MARKED-code"
        return 200, "\n".join(map(json.dumps, TRAIN[:20])).encode(), {"ETag": f'"{"0" * 32}"'}


@pytest.fixture
def bucket():
    with Bucket() as server:
        yield server


@pytest.fixture
def marked(world, bucket, monkeypatch):
    """The recipe, and all that the destinations will be sent."""
    bench, sent = world.bench, []
    local = bench.folder / "LOCAL"
    model = shutil.copytree(bench.model, local / "base")
    (model / "README.md").write_text("---\nlicense: llama3.2\n---\n")
    write_jsonl(local / "rows" / "rows.jsonl", TRAIN)
    write_jsonl(local / "test.jsonl", TEST)
    (local / "rows" / "LOCAL-salaries.pdf").write_bytes(b"%PDF")
    (local / "excluded.txt").touch()
    login = world.mindx.address.replace("//", "//me:MARKED-login@")
    for name in ("PLACE_KEY", "UNRELATED", "DATABASE_URL"):
        monkeypatch.setenv(name, f"MARKED-{name}")
    monkeypatch.setenv("XTRAIN_CONTAINER_DIGEST", "sha256:0a")
    world.agenticplace.key = "MARKED-PLACE_KEY"
    for server in world.servers:

        def recording(request, answer=server.answer):
            sent.append(request.body)
            return answer(request)

        server.answer = recording
    changes = {
        "model.name": str(model),
        "autotune.plan_path": str(local / "plan.json"),
        "data.path": str(local / "rows"),
        "data.exclude": str(local / "excluded.txt"),
        "data.gateway": f"{login}/{PATH_KEY}",
        "data.mix": [{"path": f"{bucket.address}/more.jsonl?{SIGNED}", "weight": 0.1}],
        "train.env": {
            "SLACK_WEBHOOK": f"{world.mindx.address}/services/{PATH_KEY}",
            "ETH_RPC_URL": f"{world.bankon.address}/v3/{PATH_KEY}",
            "ANY_NAME": "MARKED-value",
            "NCCL_MIN_NCHANNELS": "8",
        },
        "eval.suites": [{"name": "topics", "path": str(local / "test.jsonl")}],
        "eval.regression.baseline": str(model),
        "serve.image": "LOCAL.example/server:1",
        "publish.hf": {"repo": REPO},
        "publish.lighthouse.gateway": f"{world.lighthouse.address}/{PATH_KEY}",
        "publish.mindx.api_url": f"{world.mindx.address}/v1/agents?{SIGNED}",
        "publish.agenticplace.api_url": f"{world.agenticplace.address}/v1/listings?{SIGNED}",
        "publish.agenticplace.api_key_env": "PLACE_KEY",
        "publish.agenticplace.chain_map_url": f"{world.agenticplace.address}/{PATH_KEY}",
        "publish.bankon.api_url": f"{world.bankon.address}/v1/subname?{SIGNED}",
        "publish.billing.x402.facilitator_url": f"{login}/{PATH_KEY}",
        "receipt.output": str(local / "receipt.json"),
        "telemetry.custom_metadata": {"customer": "LOCAL"},
        "telemetry.session_tag": "LOCAL",
    }
    return world.recipe(changes), sent


def test_no_secret_and_nothing_local_is_sent_or_signed(world, marked, capsys, monkeypatch):
    _, sent = marked
    outcome = run_here("tiny", send=True)
    assert outcome.ok, outcome.error
    assert outcome.stages["published_listing"].metrics["sent"] == [
        *("hf", "mindx", "agenticplace", "bankon")
    ]
    statement = base64.b64decode(json.loads(world.hub.files["receipt.json"])["payload"])
    public = {**world.hub.files, "statement": statement, **dict(enumerate(sent))}
    marks = (b"MARKED", b"LOCAL", str(world.bench.folder).encode())
    assert [name for name, text in public.items() if any(mark in text for mark in marks)] == []

    receipt, card = read_receipt(world.release), world.hub.files["README.md"].decode()
    assert receipt.recipe["train"]["env"]["NCCL_MIN_NCHANNELS"] == "8"
    assert list(receipt.stages["source_rows"].ingredients.pinned["the data"]) == ["rows.jsonl"]
    assert "license" not in yaml.safe_load(card.split("---\n")[1])
    assert "| Base model's licence | llama3.2 |" in card
    adapter = json.loads(world.hub.files["adapter/adapter_config.json"])
    assert (adapter["base_model_name_or_path"], world.hub.private) == ("base", True)
    assert world.lighthouse.requests == []

    copy = world.bench.folder / "copy"
    for name, content in world.hub.files.items():
        (copy / name).parent.mkdir(parents=True, exist_ok=True)
        (copy / name).write_bytes(content)
    monkeypatch.setattr(assembly, "launcher_resource", InProcessLauncher)
    code, found = xtrain_json(capsys, "verify", copy, "--rerun")
    assert (code, found["differences"], found["rerun"]["reproduced"]) == (0, [], True)
    assert "The recipe set ANY_NAME, whose value" in " ".join(found["rerun"]["conditions"])


@pytest.mark.publishing
def test_no_secret_is_stored_logged_or_shown(world, marked, bucket):
    recipe, _ = marked
    world.agenticplace.faults["POST"] = ["503"]  # The error repeats the key and the address.
    commands = [("run", "tiny", "--send"), ("plan", "tiny", "--send"), ("check", "tiny")]
    commands += [("status",), ("releases", "tiny"), ("verify", "tiny"), ("doctor", "tiny")]
    runs = [xtrain(*command, "--json") for command in commands]
    assert [run.returncode for run in runs] == [0] * len(runs), [run.stderr for run in runs]
    bucket.faults["/more.jsonl"] = ["403"] * 20  # The address has expired.
    runs.append(xtrain("run", "tiny"))
    assert runs[-1].returncode == 2
    shown = [run.args[3:] for run in runs if "MARKED" in run.stdout + run.stderr]
    files = files_under(world.bench.folder)
    stored = {path for path in files for text in readings(path) if b"MARKED" in text}
    assert (shown, stored) == ([], {recipe})
