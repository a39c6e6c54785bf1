import random
from types import SimpleNamespace

import pytest

from tests.kubo import offline_kubo
from tests.stages.data import saved_forms as forms
from tests.stages.data.rig import Shards, pairs, qa, refusal
from tests.stages.data.servers import serving
from tests.tiny import topic_rows, write_jsonl
from xtrain_dagster.base.cid import file_cid
from xtrain_dagster.base.errors import StageError

ROWS = topic_rows(60)


def source(cid, gateway):
    return {"data.source": "lighthouse", "data.cid": cid, "data.gateway": gateway}


@pytest.fixture
def block(tmp_path):
    """A small file is one block, whose CID is the hash of its bytes."""
    path = write_jsonl(tmp_path / "rows", ROWS)
    return SimpleNamespace(cid=file_cid(path), content=path.read_bytes())


def test_a_cid_is_fetched_once_even_from_a_gateway_that_stumbles(bench, block):
    answers = [(503, b"", {})]
    with serving(lambda _: answers.pop() if answers else (200, block.content, {})) as gateway:
        assert Shards(bench, source(block.cid, gateway)).said == pairs(ROWS)
    assert Shards(bench, source(f"ipfs://{block.cid}", gateway)).status("source_rows") == "reused"


@pytest.mark.parametrize(
    ("status", "message"), [(200, "does not match that CID"), (404, "HTTP 404")]
)
def test_other_bytes_than_the_cids_are_refused(bench, block, status, message):
    with serving(lambda _: (status, block.content.replace(b"tool", b"fool"), {})) as gateway:
        assert message in refusal(bench, source(block.cid, gateway), error=StageError)


@pytest.mark.parametrize("cid", ["Qm0", "bafy", "rows.jsonl", "b\u00e9"])
def test_a_mistyped_cid_is_refused_before_any_request(bench, cid):
    with serving(lambda _: (500, b"", {})) as gateway:
        assert f"{cid} is not a CID" in refusal(bench, source(cid, gateway))


@pytest.fixture(scope="module")
def kubo(tmp_path_factory):
    sharding = {"Import.UnixFSHAMTDirectorySizeThreshold": "1KiB"}
    with offline_kubo(tmp_path_factory.mktemp("kubo"), sharding) as started:
        yield started


@pytest.mark.services
@pytest.mark.parametrize(
    "options", [["--cid-version=0"], ["--cid-version=1"], ["--chunker=size-2000"], ["--trickle"]]
)
def test_a_file_of_many_blocks_comes_from_kubo(bench, kubo, options):
    rng = random.Random(0)
    rows = [qa(rng.randbytes(3000).hex(), "ok") for _ in range(100)]
    cid = kubo.add(*options, write_jsonl(bench.folder / "rows.jsonl", rows))
    assert Shards(bench, source(cid, kubo.gateway)).said == pairs(rows)
    if options == ["--cid-version=1"]:
        assert cid == file_cid(bench.folder / "rows.jsonl")


@pytest.mark.services
@pytest.mark.parametrize("files", [2, 40], ids=["plain", "sharded"])
def test_a_folder_or_one_of_its_files_comes_from_kubo(bench, kubo, files):
    folder = bench.folder / "upload"
    for number in range(files):
        write_jsonl(folder / "days" / f"day-{number}.jsonl", [ROWS[number], ROWS[0]])
    (folder / "more.parquet").write_bytes(forms.parquet(ROWS[40:]))
    (folder / "README.md").write_text("Not rows.")
    cid = kubo.add(folder)
    shards = Shards(bench, source(cid, kubo.gateway))
    assert shards.said == pairs(ROWS[:files] + ROWS[40:])
    assert set(shards.fates) == {(f"days/day-{number}.jsonl", 2) for number in range(files)}
    link = f"{kubo.gateway}/ipfs/{cid}/more.parquet"
    assert Shards(bench, source(link, kubo.gateway)).said == pairs(ROWS[40:])
