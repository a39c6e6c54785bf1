"""vLLM's and SGLang's replies as their sources write them. test_parsers.py checks the requests."""

import json
import math
from types import SimpleNamespace

import pytest

from tests.stages.publish.stand_in import StandIn
from xtrain_dagster.base.errors import StageError
from xtrain_dagster.inference.engine import Choice
from xtrain_dagster.inference.served_choosers import SglangChooser, VllmChooser


class Server(StandIn):
    """A token's probability is in proportion to its id."""

    is_old = False

    def answer(self, request):
        body = json.loads(request.body)
        if request.route == "POST /generate":
            scored = [[math.log(t / 1e6), t, None] for t in sorted(body["token_ids_logprob"])]
            reply = {"meta_info": {"output_token_ids_logprobs": [scored]}}
        else:
            given = [] if self.is_old else body.get("logprob_token_ids", [])
            assert (body["model"], len(given) <= 256) == ("mine", True)
            top = {f"token_id:{token}": math.log(token / 1e6) for token in [999, *given]}
            read = [{token: {"logprob": math.log(token / 1e6)}} for token in body["prompt"]]
            reply = {"choices": [{"logprobs": {"top_logprobs": [top]}, "prompt_logprobs": read}]}
        return 200, reply, {"Content-Type": "application/json"}


@pytest.mark.parametrize(("engine", "count"), [("vllm", 300), ("old vllm", 3), ("sglang", 300)])
def test_options_get_their_chances_among_themselves_in_the_order_asked(engine, count):
    with Server() as server:
        server.is_old = engine == "old vllm"
        process = SimpleNamespace(url=server.address, failure=StageError)
        chooser = SglangChooser(process) if engine == "sglang" else VllmChooser(process, "mine")
        many = (*range(count, 0, -1),)
        few, each = chooser.choose([Choice((5,), (3, 1)), Choice((5, 6), many)])
        assert [*map(math.exp, few)] == pytest.approx([0.75, 0.25])
        assert [*map(math.exp, each)] == pytest.approx([token / sum(many) for token in many])
        server.faults["POST"] = ["500"]
        with pytest.raises(StageError, match="failed a request: 500"):
            chooser.choose([Choice((5,), (3, 1))])
