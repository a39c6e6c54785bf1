import csv
import os
import pickle
import random
import subprocess
import sys

import numpy as np
import pytest

from tests.bench import CPU, Bench
from tests.stages.data.rig import Shards, prose, qa
from tests.tiny import shared_data, topic_rows, write_jsonl
from xtrain_dagster.stages.data.dedupe.embedder import Embedder
from xtrain_dagster.stages.data.dedupe.vectors import rounded, similar_rows

MINILM = "sentence-transformers/all-MiniLM-L6-v2"


def clustered(count, seed=0):
    """Rows in topics, of which every third is a noisy copy of an earlier one."""
    rng = np.random.default_rng(seed)
    vectors = rng.normal(size=(40, 96))[rng.integers(40, size=count)] + rng.normal(size=(count, 96))
    for row in range(3, count, 3):
        vectors[row] = vectors[rng.integers(row)] + rng.normal(size=96) * rng.uniform(0.2, 0.6)
    return rounded(vectors)


def dropped(vectors, threshold, **options):
    return {row for row, _, _ in similar_rows(vectors, threshold, **options)}


def test_the_exact_search_equals_a_plain_loop():
    vectors = clustered(2500)
    unit = vectors / np.linalg.norm(vectors.astype(float), axis=1, keepdims=True)
    cosines, kept = unit @ unit.T, np.zeros(len(unit), bool)
    for row in range(len(unit)):
        kept[row] = not (cosines[row, kept] >= 0.95).any()
    assert dropped(vectors, 0.95) == set(np.flatnonzero(~kept))
    assert 200 < (~kept).sum() < 800


def test_the_index_finds_what_the_exact_search_does():
    vectors = clustered(8000)
    exact = dropped(vectors, 0.95)
    assert len(dropped(vectors, 0.95, exact_up_to=0) & exact) >= 0.98 * len(exact)


def test_new_rows_cost_only_themselves_and_give_the_shards_of_a_run_from_nothing(
    tmp_path, tiny_model, monkeypatch
):
    from xtrain_dagster.stages.data.dedupe import near
    from xtrain_dagster.stages.data.tokens import build

    work = {"embedded": [], "signed": [], "tokenised": []}
    embed, sign, tokenise = Embedder.embed, near.signatures, build.example_of
    monkeypatch.setattr("xtrain_dagster.stages.data.parallel.usable_cores", lambda: 1)
    monkeypatch.setattr(Embedder, "embed", lambda s, t: work["embedded"].extend(t) or embed(s, t))
    monkeypatch.setattr(near, "signatures", lambda t: work["signed"].extend(t) or sign(t))
    monkeypatch.setattr(build, "example_of", lambda *a: work["tokenised"].append(1) or tokenise(*a))
    semantic = {"model": str(tiny_model), "threshold": 0.9}
    changes = {"data.dedupe": {"minhash": True, "semdedup": semantic}, "data.eval_split": 0.2}
    grown, fresh = (Bench(tmp_path / name, tiny_model) for name in ("grown", "fresh"))
    old, new = topic_rows(150), [qa("?!", "#"), qa("1234", "5")]

    write_jsonl(grown.data / "1.jsonl", old)
    assert Shards(grown, changes, "token_shards").metrics["dropped"]["semantic_duplicate"]
    for each in work.values():
        each.clear()
    write_jsonl(grown.data / "2.jsonl", new)
    second = Shards(grown, changes, "token_shards")
    assert [len(each) for each in work.values()] == [2, 2, 2]

    write_jsonl(fresh.data / "1.jsonl", old)
    write_jsonl(fresh.data / "2.jsonl", new)
    from_nothing = Shards(fresh, changes, "token_shards")
    assert second.dropped == from_nothing.dropped
    for stage in ("dataset_shards", "token_shards"):
        assert second.files(stage) == from_nothing.files(stage)


@pytest.mark.slow
def test_minilm_drops_a_paraphrase_and_keeps_rows_that_only_open_alike(bench):
    opening = " ".join(["The library opens at nine and lends books to every resident."] * 40)
    rows = [
        qa("How do I reset my password?", "Open Settings, choose Security, then select Reset."),
        qa("How can I reset my password?", "Go to Settings, choose Security and select Reset."),
        qa(f"{opening} Does the kitchen serve vegetarian soup on Fridays?", "Yes."),
        qa(f"{opening} Can visitors park a motorbike behind the stadium?", "Yes."),
        qa("What is 12 times 12?", "144"),
        qa("What is 12 times 12 ?", "145"),
        *(qa(prose(n, 4), str(n)) for n in range(10)),
    ]
    write_jsonl(bench.data / "a.jsonl", rows)
    shards = Shards(bench, {"data.dedupe.semdedup": True})
    assert shards.fates == {("a.jsonl", 2): "semantic_duplicate"}


@pytest.mark.slow
def test_the_index_finds_what_the_exact_search_does_among_real_queries(bench):
    with shared_data("banking77/train.csv").open(newline="", encoding="utf-8") as file:
        queries = [row["text"] for row in csv.DictReader(file)]
    random.Random(0).shuffle(queries)
    embedder = Embedder(bench.invocation().model(MINILM, "model"), CPU)
    vectors = rounded(embedder.model.encode(queries, batch_size=64))
    for threshold in (0.9, 0.95):
        exact = dropped(vectors, threshold)
        share = len(dropped(vectors, threshold, exact_up_to=0) & exact) / len(exact)
        print(f"at {threshold}: {share:.2%} of {len(exact)}")
        assert len(exact) > 500
        assert share >= 0.98


LOADING = """
import os, pickle, sys
cores = os.sched_getaffinity(0)
pickle.load(sys.stdin.buffer).model
assert os.sched_getaffinity(0) == cores
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="only Linux binds threads to cores")
def test_loading_the_model_leaves_every_core_to_embed_on(bench):
    embedder = Embedder(bench.invocation().base_model(), CPU)
    bound = os.environ | {"OMP_PROC_BIND": "close", "OMP_PLACES": "cores"}
    command = [sys.executable, "-c", LOADING]
    subprocess.run(command, input=pickle.dumps(embedder), env=bound, check=True)
