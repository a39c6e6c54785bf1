import httpx2
import pytest

from tests.apps.serving.billing.buyer import PAY_TO, payer, paying_session
from tests.apps.serving.billing.facilitator import Facilitator
from tests.apps.serving.serving import serving
from tests.product import TEST
from xtrain_dagster.apps.serving.billing.terms import Terms, terms_for
from xtrain_dagster.base.errors import UsageError
from xtrain_dagster.base.home import Home
from xtrain_dagster.recipe.load import load_recipe
from xtrain_dagster.recipe.release import X402

NOWHERE = "http://127.0.0.1:9"


def for_sale(bench, **changes):
    """Written as people write it, so that YAML takes the address for a number."""
    fields = {"network": "base", "pay_to": PAY_TO, "facilitator_url": NOWHERE, **changes}
    lines = "".join(f"      {name}: {value}\n" for name, value in fields.items())
    path = bench.folder / "recipes" / "tiny.yaml"
    path = path if path.exists() else bench.recipe()
    path.write_text(f"{path.read_text()}publish:\n  billing:\n    x402:\n{lines}")
    return path


@pytest.mark.parametrize(
    ("price", "tokens", "units"),
    [(0.0002, 1000, 200), (0.0002, 4, 1), (0.0002, 6, 2), (0.0041, 1000, 4100), (0.07, 100, 7000)],
)
def test_a_price_is_whole_units_rounded_up_with_no_float_error(price, tokens, units):
    assert Terms(X402(price_per_1k_tokens=price), None).price(tokens) == units


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"pay_to": PAY_TO.replace("5aA", "5Aa")}, "fails its checksum"),
        ({"pay_to": PAY_TO[:-1]}, "40 hexadecimal digits"),
        ({"network": "algorand"}, "no address on algorand"),
        ({"network": "algorand", "pay_to": "A" * 58}, "fails its checksum"),
        ({"facilitator_url": "null"}, "needs facilitator_url"),
        ({"asset": "EURC"}, "only USDC"),
        ({"price_per_1k_tokens": 0}, "remove pay_to"),
    ],
)
def test_terms_that_would_lose_money_are_refused(bench, changes, message):
    with pytest.raises(UsageError, match=message):
        load_recipe(for_sale(bench, **changes))


def test_a_broken_recipe_stops_serving_only_if_it_may_name_a_price(released):
    home, path = Home.from_environment(), released.folder / "recipes" / "tiny.yaml"
    release, good = home.releases / "tiny" / "live", path.read_text()
    path.write_text("{")
    assert terms_for("tiny", release, home) is None
    path.write_text(good)
    for_sale(released)
    assert terms_for("tiny", release, home).x402.pay_to == PAY_TO
    path.write_text(f"{path.read_text()}{{")
    with pytest.raises(UsageError, match="nothing is served without it"):
        terms_for("tiny", release, home)


@pytest.mark.publishing
def test_xtrain_serve_charges_what_the_real_server_counts(released, tmp_path, monkeypatch):
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    monkeypatch.setenv("TILL_KEY", "its-key")
    messages = [{"role": "user", "content": TEST[0]["prompt"]}]
    questions = {
        "chat/completions": {"messages": messages, "max_tokens": 4, "temperature": 0},
        "completions": {"prompt": TEST[0]["prompt"], "max_tokens": 4},
        "responses": {"input": TEST[0]["prompt"], "max_output_tokens": 4},
    }
    with Facilitator() as facilitator:
        facilitator.key, settled = "its-key", facilitator.settled
        url = facilitator.address
        for_sale(
            released, facilitator_url=url, facilitator_key_env="TILL_KEY", price_per_1k_tokens=0.001
        )
        with serving(tmp_path / "log") as served:
            served.says(f"Charging 0.001 USDC for 1,000 tokens, to {PAY_TO} on base.")
            assert [model.id for model in served.client.models.list()] == ["tiny"]
            for route, question in questions.items():
                url = f"{served.client.base_url}{route}"
                assert httpx2.post(url, json=question).status_code == 402
                reply = paying_session("upto").post(url, json=question)
                assert reply.ok, reply.text
                usage = reply.json()["usage"]
                assert settled[-1] == (payer().address, PAY_TO, usage["total_tokens"])
                streamed = paying_session("exact").post(url, json=question | {"stream": True})
                assert streamed.ok, streamed.text
                assert settled[-1][2] == usage.get("prompt_tokens", usage.get("input_tokens")) + 4
                if route == "chat/completions":
                    assert reply.json()["choices"][0]["message"]["content"] == TEST[0]["completion"]
    assert facilitator.complaints == []
