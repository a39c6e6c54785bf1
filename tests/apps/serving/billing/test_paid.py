"""The paid port, in front of a stand-in for the model's server."""

import base64
import json
import sqlite3
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from http.client import HTTPConnection
from urllib.parse import urlsplit

import httpx2
import pytest

from tests.apps.serving.billing.buyer import (
    PAY_TO,
    decoded,
    payer,
    paying_session,
    payment_for,
    signature,
)
from tests.apps.serving.billing.facilitator import ALGORAND, Facilitator
from tests.apps.serving.public_port import LABELLED, Odds, public_port, release_with
from tests.stages.publish.stand_in import StandIn
from tests.tiny import build_tokenizer
from tests.waiting import wait_for
from xtrain_dagster.apps.serving.billing.terms import Terms
from xtrain_dagster.recipe.release import X402

QUESTION = {"messages": [{"role": "user", "content": "big red apple"}], "max_tokens": 20}
# <|im_start|> user \n big red apple <|im_end|> \n <|im_start|> assistant \n
PROMPT_TOKENS = 11
ZERO_ON_ALGORAND = "A" * 52 + "Y5HFKQ"


class Model(StandIn):
    def __init__(self):
        super().__init__()
        self.asked, self.breaks_off = [], False

    def answer(self, request):
        self.asked.append(body := json.loads(request.body))
        usage = {"prompt_tokens": PROMPT_TOKENS, "completion_tokens": 2}
        usage["total_tokens"] = PROMPT_TOKENS + 2
        if not body.get("stream"):
            choice = {"message": {"content": "fruit"}, "finish_reason": "stop"}
            return 200, {"choices": [choice], "usage": usage}, {"Content-Type": "application/json"}
        assert body["stream_options"] == {"include_usage": True}
        ending = (
            {"error": "out of memory"}
            if self.breaks_off
            else {"choices": [{"finish_reason": "stop"}]}
        )
        events = [
            {"choices": [{"delta": {"content": "fruit"}}]},
            ending,
            {"choices": [], "usage": usage},
        ]
        text = "".join(f"data: {each}\n\n" for each in [*map(json.dumps, events), "[DONE]"])
        return 200, text.encode(), {"Content-Type": "text/event-stream"}


class Shop:
    def __init__(self, stack, release, ledger):
        self.stack, self.folder, self.ledger = stack, release, ledger
        self.model = stack.enter_context(Model())
        self.facilitator = stack.enter_context(Facilitator())

    def open(self, network="base-sepolia", pay_to=PAY_TO, engine="vllm", **answering):
        """At 3 units a token."""
        url = self.facilitator.address
        x402 = X402(network=network, pay_to=pay_to, facilitator_url=url, price_per_1k_tokens=0.003)
        release, terms = release_with(self.folder, **answering), Terms(x402, self.ledger)
        port = public_port(release, engine, self.model.address, Odds(), terms)
        self.url = f"{self.stack.enter_context(port).base_url}chat/completions"
        return self

    def ask(self, payment=None, **changes):
        headers = signature(payment) if payment else {}
        return httpx2.post(self.url, json=QUESTION | changes, headers=headers, timeout=60)

    def required(self, **changes):
        reply = self.ask(**changes)
        assert reply.status_code == 402
        return decoded(reply.headers["PAYMENT-REQUIRED"])

    def refusal(self, payment, **changes):
        reply = self.ask(payment, **changes)
        assert (reply.status_code, "fruit" in reply.text) == (402, False)
        return decoded(reply.headers["PAYMENT-REQUIRED"])["error"]


@pytest.fixture
def shop(_first_release, tmp_path, monkeypatch):
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    with ExitStack() as stack:
        yield (shop := Shop(stack, _first_release, tmp_path / "paid"))
    assert shop.facilitator.complaints == shop.model.complaints == []


@pytest.mark.parametrize("network", ["base", "base-sepolia"])
@pytest.mark.parametrize(("scheme", "tokens"), [("upto", 2), ("exact", 20)])
def test_the_official_client_pays_and_gets_a_completion(shop, network, scheme, tokens):
    reply = paying_session(scheme).post(shop.open(network).url, json=QUESTION)
    assert reply.json()["choices"][0]["message"]["content"] == "fruit"
    units = 3 * (PROMPT_TOKENS + tokens)
    assert shop.facilitator.settled == [(payer().address, PAY_TO, units)]
    assert decoded(reply.headers["PAYMENT-RESPONSE"])["success"] is True
    with closing(sqlite3.connect(shop.ledger)) as ledger:
        rows = ledger.execute("SELECT status, tokens, units FROM payments").fetchall()
    assert rows == [("settled", PROMPT_TOKENS + 2, units)]


@pytest.mark.parametrize(
    ("status", "charges", "told"),
    [("held", 0, "Nothing was"), ("settling", 0, "Nothing was"), ("settled", 1, "transaction '0x")],
)
def test_what_the_ledger_cannot_record_is_not_served(shop, status, charges, told):
    payment = payment_for(shop.open().required(), "exact")
    with closing(sqlite3.connect(shop.ledger)) as ledger:
        change = "INSERT" if status == "held" else "UPDATE"
        ledger.execute(
            f"CREATE TRIGGER fault BEFORE {change} ON payments WHEN NEW.status = '{status}' "
            "BEGIN SELECT json('{'); END"
        )
    reply = shop.ask(payment)
    assert (reply.status_code, reply.json()["error"]["code"]) == (503, "not_recorded")
    assert (told in reply.text, len(shop.facilitator.settled)) == (True, charges)


@pytest.mark.parametrize("scheme", ["exact", "upto"])
def test_an_unpaid_underpaid_or_forged_request_never_reaches_the_model(shop, scheme):
    required = shop.open().required()
    assert "not an x402 payment" in shop.refusal({"accepted": 1})
    cheap = payment_for(shop.required(max_tokens=19), scheme)
    assert "not on the terms" in shop.refusal(cheap)
    right = payment_for(required, scheme)
    assert "less than the price" in shop.refusal(cheap | {"accepted": right["accepted"]})
    forged = right["payload"] | {"signature": cheap["payload"]["signature"]}
    assert "invalid_signature" in shop.refusal(right | {"payload": forged})
    assert shop.model.asked == shop.facilitator.settled == []
    assert shop.ask(right).is_success


@pytest.mark.parametrize("scheme", ["exact", "upto"])
def test_a_payment_buys_one_answer_at_once_respelt_or_after_a_restart(shop, scheme):
    payment = payment_for(shop.open().required(), scheme)
    with ThreadPoolExecutor(4) as pool:
        statuses = [reply.status_code for reply in pool.map(shop.ask, [payment] * 4)]
    assert sorted(statuses) == [200, 402, 402, 402]
    (signed,) = (each for each in payment["payload"].values() if isinstance(each, dict))
    signed.update(
        {"from": signed["from"].lower(), "nonce": signed["nonce"].upper().replace("X", "x")}
    )
    assert shop.open().refusal(payment) == "This payment has been used."
    assert len(shop.model.asked) == len(shop.facilitator.settled) == 1


def test_a_failed_generation_is_not_charged_and_its_payment_still_holds(shop):
    payment = payment_for(shop.open().required())
    shop.model.faults["POST"], shop.model.breaks_off = ["500", "400", "cut after"], True
    statuses = [shop.ask(payment).status_code for _ in range(3)]
    broken = shop.ask(payment, stream=True)
    assert (statuses, broken.status_code, "fruit" in broken.text) == ([500, 400, 502], 502, False)
    assert shop.facilitator.settled == []
    assert shop.ask(payment).is_success


def test_a_buyer_who_hangs_up_during_the_generation_is_not_charged(shop):
    payment, shop.model.faults["POST"] = payment_for(shop.open().required()), ["stall"]
    buyer = HTTPConnection(urlsplit(shop.url).netloc)
    buyer.request("POST", urlsplit(shop.url).path, json.dumps(QUESTION), signature(payment))
    wait_for(lambda: shop.model.requests)
    buyer.close()
    wait_for(lambda: shop.ask(payment).is_success)
    assert len(shop.model.asked) == len(shop.facilitator.settled) == 1


def price(shop, route, **body):
    reply = httpx2.post(shop.url.replace("chat/completions", route), json=body)
    return int(decoded(reply.headers["PAYMENT-REQUIRED"])["accepts"][0]["amount"]) // 3


@pytest.mark.parametrize("engine", ["llama.cpp", "vllm", "sglang", "transformers"])
def test_the_price_counts_the_system_prompt_that_is_added_and_the_releases_cap(shop, engine):
    shop.open(engine=engine, system_prompt="big red", max_new_tokens=4)
    system = len(build_tokenizer().encode("<|im_start|>system\nbig red<|im_end|>\n"))
    assert price(shop, "chat/completions", **QUESTION) == system + PROMPT_TOKENS + 20
    assert price(shop, "responses", input="big red apple") == system + PROMPT_TOKENS + 5
    assert price(shop, "responses", input="big red apple", instructions="") == PROMPT_TOKENS + 5
    assert price(shop, "completions", prompt="big red apple") == 3 + 5
    assert shop.ask(payment_for(shop.required())).is_success


def test_a_tools_result_and_an_image_are_priced_too(shop):
    result = {"type": "function_call_output", "call_id": "1", "output": "apple " * 100}
    assert price(shop.open(), "responses", input=[result], max_output_tokens=1) > 100
    image = {"type": "input_image", "image_url": "data:image/png;base64," + "A" * 100_000}
    assert price(shop, "responses", input=[image], max_output_tokens=1) == 1024
    turns = [{"role": "user", "content": [image]}]
    assert shop.ask(payment_for(shop.required(messages=turns), "upto"), messages=turns).is_success
    assert shop.model.asked[0]["max_tokens"] == QUESTION["max_tokens"]
    assert shop.facilitator.settled[0][2] == 3 * (PROMPT_TOKENS + 2)


@pytest.mark.parametrize("stream", [False, True])
def test_a_label_is_charged_by_its_tokens_and_a_refusal_is_free(shop, stream):
    payment = payment_for(shop.open(**LABELLED).required(), "upto")
    assert shop.ask(payment, max_tokens=1).status_code == 400
    assert shop.facilitator.settled == []
    assert '"red apple"' in shop.ask(payment, stream=stream).text
    assert shop.facilitator.settled[0][2] == 3 * (PROMPT_TOKENS + 3)


def test_no_answer_goes_out_unless_its_own_settlement_succeeded(shop):
    required, facilitator = shop.open().required(), shop.facilitator
    facilitator.is_broke = True
    assert "insufficient_funds" in shop.refusal(payment_for(required), stream=True)
    facilitator.is_broke, facilitator.faults["/settle"] = False, ["cut after"]
    lost = shop.ask(payment := payment_for(required))
    assert (lost.status_code, "fruit" in lost.text) == (502, False)
    assert shop.refusal(payment) == "This payment has been used."
    facilitator.transaction = "0xsame"
    assert shop.ask(payment_for(required)).is_success
    assert shop.refusal(payment_for(required)) == "This payment has been used."


PENDING = (200, "settlement_pending", "0xsent")


@pytest.mark.parametrize(
    ("script", "status", "recorded"),
    [
        ([PENDING, (200, None, "0xsent")], 200, "settled"),
        ([(500, *PENDING[1:]), (200, None, "0xsent")], 200, "settled"),
        ([PENDING, PENDING], 502, "settling"),
        ([PENDING, (400, "nonce_already_used", "")], 502, "settling"),
        ([PENDING, (200, "transaction_failed", "0xsent")], 402, "refused"),
    ],
)
def test_a_pending_settlement_is_asked_for_again_and_keeps_its_hash(shop, script, status, recorded):
    payment, shop.facilitator.script = payment_for(shop.open().required()), [*script]
    reply = shop.ask(payment)
    assert (reply.status_code, "fruit" in reply.text) == (status, status == 200)
    assert shop.facilitator.requests.count("POST /settle") == 2
    with closing(sqlite3.connect(shop.ledger)) as ledger:
        rows = ledger.execute("SELECT status, tx FROM payments").fetchall()
    assert rows == [(recorded, "0xsent")]


def test_a_busy_facilitator_is_given_the_time_that_it_asks_for(shop):
    shop.facilitator.faults.update({"/supported": ["503"], "/verify": ["429"], "/settle": ["429"]})
    assert shop.ask(payment_for(shop.open().required())).is_success
    assert len(shop.facilitator.settled) == 1


@pytest.mark.parametrize("asks", [False, True])
def test_a_stream_is_metered_and_shows_its_usage_only_if_asked(shop, asks):
    options = {"stream": True, "stream_options": {"include_usage": asks}}
    reply = paying_session("upto").post(shop.open().url, json=QUESTION | options)
    assert reply.headers["Content-Type"] == "text/event-stream"
    assert ("fruit" in reply.text, "total_tokens" in reply.text) == (True, asks)
    assert shop.facilitator.settled[0][2] == 3 * (PROMPT_TOKENS + 2)


def test_a_request_cannot_get_more_than_was_priced(shop):
    unbounded = shop.open().required(max_tokens=None)
    assert unbounded["accepts"][0]["amount"] == str(3 * (PROMPT_TOKENS + 256))
    assert shop.ask(payment_for(unbounded), max_tokens=None).is_success
    assert shop.ask(payment_for(shop.required()), max_completion_tokens=999).is_success
    assert [{k: v for k, v in body.items() if "max" in k} for body in shop.model.asked] == [
        {"max_tokens": 256},
        {"max_tokens": 20},
    ]
    parts = [{"role": "user", "content": [{"type": "text", "text": "apple " * 100}]}]
    assert int(shop.required(messages=parts)["accepts"][0]["amount"]) > 3 * 100
    for unpriced in (
        {"n": 2},
        {"max_tokens": -1},
        {"max_tokens": "9"},
        {"generation_config": "{}"},
        {"chat_template_kwargs": {"chat_template": ""}},
    ):
        assert shop.ask(**unpriced).status_code == 400


def test_on_algorand_the_payment_is_passed_on_for_a_fixed_price(shop):
    (offer,) = shop.open("algorand", ZERO_ON_ALGORAND).required()["accepts"]
    assert (offer["scheme"], offer["network"], offer["amount"]) == ("exact", ALGORAND, "93")

    def payment(units, fee=b"fee"):
        group = [fee, f"{units} to {ZERO_ON_ALGORAND}".encode()]
        payload = {"paymentGroup": [base64.b64encode(t).decode() for t in group], "paymentIndex": 1}
        return {"x402Version": 2, "accepted": offer, "payload": payload}

    assert "refused" in shop.refusal(payment(92))
    assert shop.ask(payment(93)).is_success
    assert shop.refusal(payment(93, b"another fee")) == "This payment has been used."
    assert shop.facilitator.settled == [("ALGO", ZERO_ON_ALGORAND, 93)]


def test_deep_json_is_still_an_error_and_no_crash_once_the_payment_schemes_are_loaded():
    script = (
        "from xtrain_dagster.apps.serving.billing.facilitator import evm_scheme; "
        "evm_scheme('exact'); import json; json.loads('[' * 10**6)"
    )
    ended = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (ended.returncode, "RecursionError" in ended.stderr) == (1, True)
