"""A stand-in for Ollama, which knows the tiny model's prompts and answers."""

import hashlib
import json

from tokenizers import Tokenizer

from tests.stages.publish.stand_in import StandIn


class Ollama(StandIn):
    def __init__(self, release):
        super().__init__()
        probes = json.loads((release / "reports/quantized_weights/probes.json").read_bytes())
        self.answers = {each["messages"][-1]["content"]: each["answer"] for each in probes["items"]}
        self.tokenizer = Tokenizer.from_file(str(release / "model/tokenizer.json"))
        self.blobs, self.models, self.flaw = set(), {}, None

    def answer(self, request):
        if request.route == "GET /api/tags":
            digests = {name: _sha256(json.dumps(m).encode()) for name, m in self.models.items()}
            return 200, {
                "models": [{"name": f"{n}:latest", "digest": d} for n, d in digests.items()]
            }
        if "/api/blobs/" in request.route:
            digest = request.route.rpartition("/")[2]
            if request.command == "POST":
                assert digest == f"sha256:{_sha256(request.body)}"
                self.blobs.add(digest)
            return (200 if digest in self.blobs else 404), b""
        body = json.loads(request.body)
        name = body.pop("model")
        if request.route == "POST /api/create":
            assert body["files"]["model.gguf"] in self.blobs
            self.models[name] = body
            return 200, {"status": "success"}
        if name not in self.models:
            return 404, {"error": f"model {name!r} not found"}
        if request.route == "POST /api/show":
            blob = self.models[name]["files"]["model.gguf"].replace(":", "-")
            return 200, {"modelfile": f"# FROM {name}\n\nFROM /models/blobs/{blob}\n"}
        if request.route == "DELETE /api/delete":
            del self.models[name]
            return 200, b""
        if request.route == "POST /api/generate":
            return 200, {"done_reason": "unload"}
        assert request.route == "POST /api/chat"
        return 200, self._chat(body)

    def _chat(self, body):
        turns = [f"<|im_start|>{m['role']}\n{m['content']}<|im_end|>\n" for m in body["messages"]]
        prompt = "".join(turns) + ("" if self.flaw == "template" else "<|im_start|>assistant\n")
        if body.get("_debug_render_only"):
            return {"_debug_info": {"rendered_template": prompt}}
        said = (
            "no idea" if self.flaw == "answers" else self.answers[body["messages"][-1]["content"]]
        )
        count = len(self.tokenizer.encode(prompt)) + (self.flaw == "second BOS")
        return {"message": {"role": "assistant", "content": said}, "prompt_eval_count": count}


def _sha256(content):
    return hashlib.sha256(content).hexdigest()
