"""Stand-ins for the other destinations. None spots a repeat, so each repeat shows."""

import json

import httpx2

from tests.stages.publish.stand_in import StandIn, json_body
from xtrain_dagster.stages.publish.ens import namehash

US, ANOTHER = "0x" + "1a" * 20, "0x" + "2b" * 20
REGISTRY = "0x00000000000C2E074eC69A0dFb2997BA6C7d2e1e".lower()
WRAPPER = "0xD4416b13d2b3a9aBae7AcD5D6C2BbDBE25686401".lower()


class Lighthouse(StandIn):
    """Checks the key, which kubo does not, and passes the upload on to it."""

    key = "MARKED.lighthouse"

    def __init__(self, kubo=None):
        super().__init__()
        self.kubo, self.uploads, self.wrong_cid = kubo, 0, None

    def answer(self, request):
        assert (request.route, request.query) == ("POST /api/v0/add", {"cid-version": "1"})
        self.uploads += 1
        if self.wrong_cid:
            return 200, {"Name": "tiny-1", "Hash": self.wrong_cid, "Size": "1"}
        headers = {"Content-Type": request.headers["Content-Type"]}
        url = self.kubo.api + request.path
        reply = httpx2.post(url, content=request.body, headers=headers, timeout=60)
        return reply.status_code, reply.content


class Directory(StandIn):
    def __init__(self):
        super().__init__()
        self.records, self.can_be_asked = [], True

    def answer(self, request):
        if request.route == f"POST {self.route}":
            self.records.append(json_body(request, **self.fields))
            return 201, self.reply(request)
        assert request.route == f"GET {self.route}"
        found = [each for each in self.records if each["run_id"] == request.query["run_id"]]
        return (200, {"items": found}) if self.can_be_asked else (405, {})


class Mindx(Directory):
    key, route = "MARKED-mindx", "/v1/agents"
    fields = {"run_id": str, "hf_url": str, "cid": str, "capability": str}

    def __init__(self):
        super().__init__()
        self.fallbacks = ["the old one"]

    def needs_key(self, request):
        return request.command == "PATCH"

    def reply(self, request):
        return {"id": len(self.records)}

    def answer(self, request):
        if request.route == "GET /v1/config/fallback-model":
            return 200, {"provider": request.query["provider"], "default_model": self.fallbacks[-1]}
        if request.route != "PATCH /v1/config/fallback-model":
            return super().answer(request)
        body = json_body(request, provider=str, model=str)
        assert body["provider"] in ("vllm", "ollama")
        self.fallbacks.append(body["model"])
        return 200, {"success": True, "previous": self.fallbacks[-2], "current": body["model"]}


class AgenticPlace(Directory):
    route = "/v1/listings"
    fields = {"run_id": str, "hf_url": str, "title": str, "price_usdc_per_million_tokens": float}

    def reply(self, request):
        asked = {"as": request.headers["Authorization"], "at": request.path}
        return {"listing_url": f"{self.address}/l/{len(self.records)}", "asked": asked}


class Bankon(StandIn):
    """Overwrites a name as ENS does, and is the Ethereum node too."""

    rpc_path = "/node/MARKEDrpc"

    def __init__(self):
        super().__init__()
        self.claims, self.chain, self.owners = [], "0x1", {REGISTRY: {}, WRAPPER: {}}

    def give(self, name, owner, wrapped=False):
        self.owners[REGISTRY][namehash(name).hex()] = WRAPPER if wrapped else owner
        self.owners[WRAPPER][namehash(name).hex()] = owner if wrapped else "0x"

    def answer(self, request):
        if request.route == "POST /v1/subname":
            body = json_body(request, parent=str, subname=str)
            self.claims.append(full := f"{body['subname']}.{body['parent']}")
            self.give(full, US)
            return 200, {**body, "full": full, "tx_id": "0xabc"}
        assert request.route == f"POST {self.rpc_path}"
        question = json.loads(request.body)
        if question["method"] == "eth_chainId":
            return 200, {"result": self.chain}
        assert question["method"] == "eth_call"
        call, _ = question["params"]
        assert call["data"][:10] == {REGISTRY: "0x02571be3", WRAPPER: "0x6352211e"}[call["to"]]
        owner = self.owners[call["to"]].get(call["data"][10:], "0x")
        return 200, {"result": f"0x{owner[2:]:0>64}"}
