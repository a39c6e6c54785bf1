"""Releases with a few bytes for weights, put into a real registry."""

import hashlib
from datetime import UTC, datetime

from xtrain_dagster.base.hashing import hash_file
from xtrain_dagster.models.weights import Weights
from xtrain_dagster.releases.decision import Candidate, Evidence
from xtrain_dagster.releases.envelope import Envelope, Signature, statement
from xtrain_dagster.releases.release import Judgement, Release, Training

GATE = "eval_report"
TENSORS = "model/model.safetensors"
TEST = f"reports/{GATE}/accepted.json"


def candidate(weights, live, verdict="pass", bundle="bundle", comparison=None, **fields):
    evidence = Evidence(GATE, comparison or f"{weights}-against-{live}", weights, verdict, live)
    return Candidate("support", weights, (evidence,), served=(weights, bundle), **fields)


def add(registry, asked=None, expected=None, test="{}", **fields):
    """By default, new weights that have passed against the live release."""
    state = expected or registry.snapshot().state
    asked = asked or candidate(f"weights {state.latest + 1}", state.live)
    gate, champion = asked.gates[-1], registry.inspect().champion

    def fill(folder, number):
        files = {TENSORS: gate.weights, TEST: test, "trained_rows.parquet": ""}
        for name, text in files.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_text(text)
        hashes = {name: hashlib.sha256(text.encode()).hexdigest() for name, text in files.items()}
        unsigned = Envelope.around(statement(hashes, "", {}), lambda _: Signature(keyid="", sig=""))
        (folder / "receipt.json").write_bytes(bytes(unsigned))
        references = {"live": gate.live} if gate.live else {}
        references |= {"champion": champion.number} if champion else {}
        usual = {
            "recipe": "support",
            "number": number,
            "created_at": datetime.now(UTC),
            "weights": gate.weights,
            "bundle": asked.served[1],
            "checkpoint": asked.checkpoint,
            "base_model": Weights(name="base", identity="base"),
            "training": Training(question="q", recipe="r"),
            "entries": {GATE: gate.comparison},
            "packaging": "port 8000",
            "judgements": {GATE: Judgement(question=f"q{number}", references=references)},
            "verdict": gate.verdict,
            "scores": {},
            "accepted": hashes[TEST],
            "receipt": hash_file(folder / "receipt.json"),
        }
        return Release(**usual | fields)

    return registry.add(asked, state, fill)
