"""What goes where, and what never does."""

import tracemalloc
from dataclasses import replace

import httpx2
import pytest

from tests.product import MORE, built, run_here, xtrain_json
from tests.stages.publish.hub import REPO
from tests.stages.publish.services import ANOTHER, US
from tests.tiny import write_jsonl
from xtrain_dagster.base.cid import folder_cid
from xtrain_dagster.base.errors import UsageError
from xtrain_dagster.base.retrying import retry_after
from xtrain_dagster.recipe.load import load_recipe
from xtrain_dagster.stages.publish.destinations.lighthouse import upload_form
from xtrain_dagster.stages.publish.destinations.table import publishers_of
from xtrain_dagster.stages.publish.ens import namehash
from xtrain_dagster.stages.publish.stages import check_sending
from xtrain_dagster.stages.publish.wire import status_error

FIVE = ["hf", "lighthouse", "mindx", "agenticplace", "bankon"]


def only(*names):
    return set(FIVE) - set(names)


def listing(outcome):
    assert outcome.ok, outcome.error
    return outcome.stages["published_listing"].metrics


@pytest.mark.publishing
def test_one_run_reaches_all_five_and_what_comes_back_verifies_and_loads(world, kubo, capsys):
    import torch
    from huggingface_hub import ModelCard, snapshot_download
    from peft import PeftModel
    from transformers import AutoModelForCausalLM

    outcome = run_here(world.recipe({"data.system_prompt": "big red"}), send=True)
    assert listing(outcome)["sent"] == FIVE
    url, cid = f"{world.hub.address}/{REPO}", world.ledger["lighthouse"]["where"]
    assert world.mindx.records == [
        {"run_id": "tiny-1", "hf_url": url, "cid": cid, "capability": "chat"}
    ]
    assert world.mindx.fallbacks == ["the old one"]
    assert world.agenticplace.records[0]["price_usdc_per_million_tokens"] == 0.2
    assert world.bankon.claims == ["tiny.bankon.eth"]
    assert world.ledger["bankon"]["answer"]["tx_id"] == "0xabc"

    hub, ipfs = world.bench.folder / "from-hub", world.bench.folder / "from-ipfs"
    snapshot_download(REPO, endpoint=world.hub.address, local_dir=hub, cache_dir="cache")
    kubo.ipfs("get", cid, "-o", ipfs)
    released = AutoModelForCausalLM.from_pretrained(world.release / "model")
    tokens = torch.tensor([[5, 6, 7]])
    for folder in (hub, ipfs, world.release):
        code, found = xtrain_json(capsys, "verify", folder)
        assert (code, found["differences"]) == (0, [])
    for folder in (hub, ipfs):
        assert AutoModelForCausalLM.from_pretrained(folder)(tokens).logits.equal(
            released(tokens).logits
        )
    base = AutoModelForCausalLM.from_pretrained(world.bench.model)
    adapted = PeftModel.from_pretrained(base, hub / "adapter")
    torch.testing.assert_close(adapted(tokens).logits, released(tokens).logits, atol=1e-3, rtol=0)
    assert not [name for name in world.hub.files if "report" in name or "rows" in name]

    usage = ModelCard.load(hub / "README.md").text.split("```\n")[1]
    exec(usage.replace(repr(REPO), repr(str(hub))), {})
    assert capsys.readouterr().out.strip() in ("fruit", "tool", "animal")


@pytest.mark.publishing
def test_an_upload_to_lighthouse_holds_one_piece_at_a_time(tmp_path):
    with (path := tmp_path / "weights").open("wb") as file:
        file.truncate(200 << 20)
    tracemalloc.start()
    try:
        folder_cid({"weights": path})
        with upload_form("http://127.0.0.1:9", "release", {"weights": path}) as form:
            assert sum(map(len, form.stream)) == int(form.headers["Content-Length"]) > 200 << 20
        assert tracemalloc.get_traced_memory()[1] < 4 << 20
    finally:
        tracemalloc.stop()


def test_only_what_is_missing_is_sent_and_nothing_without_send(released, world, capsys):
    world.recipe(without=["lighthouse"])
    assert listing(world.send(send=False))["destinations"]["hf"]["status"] == "not_sent"
    code, plan = xtrain_json(capsys, "plan", "tiny", "--send")
    assert (code, plan["stages"]["published_listing"]["action"]) == (0, "build")
    assert plan["destinations"]["hf"]["address"] == f"{world.hub.address}/{REPO}"
    assert "0.2 USDC" in plan["destinations"]["agenticplace"]["reason"]
    assert world.requests() == []

    world.mindx.faults["POST"] = ["400"]
    failed = world.send()
    assert (failed.exit_code, "mindx: HTTP 400" in failed.error) == (1, True)
    assert [name for name, sent in world.ledger.items() if sent["status"] != "published"] == [
        "mindx"
    ]
    world.requests()
    assert built(world.send()) == ["published_listing"]
    assert world.requests() == ["POST /v1/agents"]
    assert (built(world.send()), world.requests()) == ([], [])

    world.recipe({"publish.billing.x402.price_per_1k_tokens": 0.0041}, without=["lighthouse"])
    assert listing(world.send())["sent"] == ["agenticplace"]
    assert world.agenticplace.records[-1]["price_usdc_per_million_tokens"] == 4.1
    assert xtrain_json(capsys, "verify", "tiny")[0] == 0


def test_no_weight_goes_to_a_public_repository_when_the_recipe_says_private(released, world):
    world.hub.private = False
    world.recipe({"publish.hf.private": True})
    outcome = world.send()
    assert f"{REPO} is public" in outcome.error
    assert "mindx: it waits for hf" in outcome.error
    assert world.hub.requests == ["POST /api/repos/create", f"GET /api/models/{REPO}"]
    assert world.lighthouse.requests == world.mindx.requests == []


@pytest.mark.parametrize(("before", "after"), [(None, True), (False, False), (True, True)])
def test_a_new_repository_is_private_and_an_old_one_stays_as_it_is(released, world, before, after):
    world.hub.private = before
    world.recipe({"publish.hf": {"repo": REPO}}, only("hf"))
    assert listing(world.send())["sent"] == ["hf"]
    assert world.hub.private is after


@pytest.mark.parametrize("says_so", ["the recipe", "the Hub"])
def test_a_private_model_is_never_mirrored(released, world, says_so):
    world.hub.private = True if says_so == "the Hub" else None
    world.recipe({"publish.hf.private": says_so == "the recipe"}, only("hf", "lighthouse", "mindx"))
    assert listing(world.send())["destinations"]["lighthouse"]["status"] == "withheld"
    assert (world.hub.private, world.mindx.records[0]["cid"]) == (True, "")
    world.recipe(without=only("lighthouse"))
    assert listing(world.send())["sent"] == world.lighthouse.requests == []


@pytest.mark.publishing
def test_a_repository_that_has_become_private_is_not_mirrored_later(released, world):
    world.recipe(without=only("hf"))
    listing(world.send())
    world.hub.private = True
    for named in (["lighthouse"], ["hf", "lighthouse"]):
        world.recipe(without=only(*named))
        assert f"{REPO} is no longer open to all" in world.send().error
    world.hub.private, world.hub.gated = False, "manual"
    assert f"{REPO} is no longer open to all" in world.send().error
    asked_again = listing(world.send(force=["published_listing"]))
    assert asked_again["destinations"]["lighthouse"]["status"] == "withheld"
    assert len(world.hub.commits) == 1
    assert world.lighthouse.requests == []


def test_a_cid_other_than_the_local_one_is_a_failure(released, world):
    world.lighthouse.wrong_cid = "bafkreihdwdcefgh4dqkjv67uzcmw7ojee6xedzdetojuzjevtenxquvyku"
    world.recipe(without=only("lighthouse", "mindx"))
    assert f"it gave the CID {world.lighthouse.wrong_cid}" in world.send().error
    assert (world.ledger["lighthouse"]["status"], world.mindx.requests) == ("failed", [])


@pytest.mark.parametrize("wrapped", [False, True], ids=["plain", "wrapped"])
def test_another_owners_name_is_left_alone(released, world, wrapped):
    world.bankon.give("tiny.bankon.eth", ANOTHER, wrapped)
    world.recipe({"publish.bankon.owner": US} if wrapped else {}, only("bankon"))
    assert f"tiny.bankon.eth belongs to {ANOTHER}" in world.send().error
    world.recipe({"publish.bankon.owner": ANOTHER}, only("bankon"))
    assert listing(world.send())["destinations"]["bankon"]["where"] == "tiny.bankon.eth"
    assert world.bankon.claims == []


@pytest.mark.publishing
def test_a_node_of_another_chain_cannot_say_that_a_name_is_free(released, world):
    world.bankon.chain = "0xaa36a7"
    world.recipe(without=only("bankon"))
    assert "ENS is on mainnet" in world.send().error
    assert world.bankon.claims == []


@pytest.mark.publishing
def test_a_later_release_replaces_the_first_and_one_rolled_back_is_not_sent(
    released, world, capsys
):
    world.hub.files |= {"pytorch_model.bin": b"older", "model_v1/w.safetensors": b"the owner's"}
    world.recipe({"publish.mindx.fallback_model": REPO}, without=["lighthouse"])
    assert "also holds model_v1/w" in world.send().stages["published_listing"].notices[-1]
    assert world.ledger["mindx_fallback"]["answer"]["previous"] == "the old one"
    assert "pytorch_model.bin" not in world.hub.files
    assert "model_v1/w.safetensors" in world.hub.files
    write_jsonl(released.data / "more.jsonl", MORE)
    built(run_here("tiny"))
    xtrain_json(capsys, "rollback", "tiny")
    world.requests()
    assert listing(world.send())["destinations"]["hf"]["reason"] == "release 2 is not live"
    assert world.requests() == []
    xtrain_json(capsys, "rollback", "tiny", "--to", 2)
    for force in ([], ["published_listing"]):
        listing(world.send(force=force))
        assert world.ledger["mindx_fallback"]["answer"]["previous"] == "the old one"
    assert world.hub.files["receipt.json"] == (world.release / "receipt.json").read_bytes()
    assert [each["run_id"] for each in world.mindx.records] == ["tiny-1", "tiny-2"]
    assert (world.bankon.claims, len(world.mindx.fallbacks)) == (["tiny.bankon.eth"], 2)
    world.bankon.give("tiny.bankon.eth", ANOTHER)
    assert f"belongs to {ANOTHER}" in world.send(only=[], overrides={"serve.port": 9001}).error


def test_a_release_that_is_not_as_it_was_signed_stays(released, world):
    (world.release / "model" / "extra.py").touch()
    world.recipe()
    assert "model/extra.py: added" in world.send().error
    assert world.requests() == []


@pytest.mark.publishing
def test_a_release_that_turns_out_ungated_stays(released, world):
    recipe = world.recipe({"eval.regression.per_task.topics": "report_only", "serve.port": 9001})
    outcome = run_here(recipe, send=True)
    assert (outcome.exit_code, "Release 2 is made, and was not sent" in outcome.error) == (3, True)
    assert world.requests() == []


def test_a_missing_credential_stops_the_run_before_any_data_is_read(world, monkeypatch, capsys):
    missing = ["HF_TOKEN", "LIGHTHOUSE_API_KEY", "MINDXTRAIN_API_KEY", "ETH_RPC_URL"]
    for name in missing:
        monkeypatch.delenv(name)
    monkeypatch.setenv("XTRAIN_SEND", "1")
    outcome = run_here(world.recipe({"publish.mindx.fallback_model": REPO}))
    assert (outcome.exit_code, [name for name in missing if name in outcome.error]) == (2, missing)
    assert not (world.bench.folder / "home" / "store" / "source_rows").exists()
    code, plan = xtrain_json(capsys, "plan", "tiny")
    assert (code, plan["error"], plan["destinations"]["hf"]["status"]) == (2, outcome.error, "due")
    assert world.requests() == []


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"bankon.subname": "mindx-qwen3-1.5b"}, "has a dot.*would be mindx-qwen3-1-5b"),
        ({"bankon.subname": "my_model"}, "not a valid ENS name.*would be my-model"),
        ({"bankon.subname": "ab"}, "3 to 255 bytes"),
        ({"bankon.ens_parent": "bankon..eth"}, "ens_parent: .* not a valid ENS name"),
        ({"hf.repo": "a/b/c"}, "no repository's name"),
        ({"hf": None}, "lists a Hub repository"),
        ({"mindx.api_url": "127.0.0.1/v1/agents"}, "must be an address"),
    ],
)
def test_what_cannot_be_sent_is_refused_up_front_and_only_when_sending(world, changes, message):
    invocation = world.bench.invocation()
    file = load_recipe(world.recipe({f"publish.{name}": value for name, value in changes.items()}))
    check_sending(replace(invocation, file=file))
    with pytest.raises(UsageError, match=message):
        check_sending(replace(invocation, file=file, send=True))


def test_defaults_alone_name_nobody_and_a_variable_moves_a_default_route(bench, monkeypatch):
    assert publishers_of(bench.invocation({"publish.enabled": True}).recipe) == []
    monkeypatch.setenv("LIGHTHOUSE_BASE_URL", "http://127.0.0.1:9/")
    (lighthouse,) = publishers_of(bench.invocation({"publish.lighthouse": {}}).recipe)
    assert (lighthouse.address, lighthouse.gateway) == ("http://127.0.0.1:9/api/v0/add", None)


def test_namehash_gives_the_example_of_eip_137():
    expected = "de9b09fd7c5f901e23a3f19fecc54828e9c848539801e86591bd9801b019f84f"
    assert namehash("foo.eth").hex() == expected


def test_retry_after_is_seconds_or_a_date_and_nonsense_is_no_wait():
    headers = [
        "7",
        "Fri, 31 Dec 2199 23:59:59 GMT",
        "Sun, 06 Nov 1994 08:49:37 GMT",
        "-1",
        "nan",
        "",
    ]
    assert [*map(retry_after, headers)] == [7, 86400, 0, 0, 0, 0]
    assert status_error(httpx2.Response(503, headers={"Retry-After": "3"})).retry_after == 3


def test_a_validation_set_is_no_judge_of_a_preference_method(world):
    changes = {"eval.suites": [], "data.eval_split": 0.2, "train.method.kind": "dpo"}
    outcome = run_here(world.recipe(changes), send=True)
    assert (outcome.exit_code, "Nothing would judge" in outcome.error) == (2, True)
