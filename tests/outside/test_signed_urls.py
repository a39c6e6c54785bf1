"""A URL's query and login reach the server, and nothing else."""

import base64
import hashlib

import pytest

from tests.stages.data import saved_forms as forms
from tests.stages.data.rig import Shards, pairs
from tests.stages.data.servers import serving
from tests.tiny import topic_rows
from xtrain_dagster.base.errors import XtrainError
from xtrain_dagster.stages.data.watch import source_stamp

ROWS = topic_rows(30)
CONTENT = forms.table([*ROWS, ROWS[0]], ",").encode()
QUERIES = [f"?X-Amz-Credential=MARKED%2Fs3%2F{n}&X-Amz-Signature=MARKED{n}%3D" for n in (1, 2)]


def files_with_the_mark(bench):
    home = bench.folder / "home"
    return [
        path
        for path in home.rglob("*")
        if "MARKED" in path.name or (path.is_file() and b"MARKED" in path.read_bytes())
    ]


@pytest.mark.parametrize(
    "tag", [hashlib.md5(CONTENT).hexdigest(), "0x8DC1F2A3B4C5D6E", "65-1f", ""]
)
def test_signing_an_object_anew_is_no_new_data(bench, tag):
    def answer(request):
        is_signed = request.command == "GET" and request.path.removeprefix("/b/rows.csv") in QUERIES
        return (200, CONTENT, {"ETag": f'"{tag}"'}) if is_signed else (403, b"", {})

    with serving(answer) as address:
        first, second = ({"data.path": f"{address}/b/rows.csv{query}"} for query in QUERIES)
        shards = Shards(bench, first)
        assert (shards.said, [*shards.fates]) == (pairs(ROWS), [("rows.csv", 32)])
        assert Shards(bench, second).status("source_rows") == "reused"
        assert source_stamp(bench.invocation(first).file) == source_stamp(
            bench.invocation(second).file
        )
    assert files_with_the_mark(bench) == []
    assert "MARKED" not in repr(bench.transcript)


def test_a_query_that_chooses_another_file_is_new_data(bench):
    def answer(request):
        content = CONTENT.replace(b"fruit", request.path[-5:].encode())
        return 200, content, {"ETag": '"the same size and time"'}

    with serving(answer) as address:
        for word in ("melon", "grape"):
            shards = Shards(bench, {"data.path": f"{address}/?export={word}"})
            assert word in {reply for _, reply in shards.said}


def test_a_login_is_sent_and_not_kept(bench):
    def answer(request):
        is_known = (
            request.headers["Authorization"] == f"Basic {base64.b64encode(b'MARKED:').decode()}"
        )
        return (200, CONTENT, {}) if is_known else (401, b"", {})

    with serving(answer) as address:
        url = f"{address.replace('//', '//MARKED@')}/rows.csv"
        assert Shards(bench, {"data.path": url}).said == pairs(ROWS)
    assert files_with_the_mark(bench) == []


def test_a_glob_over_a_servers_index_sends_the_query_for_each_file(bench):
    def answer(request):
        if "rows.csv" in request.path:
            return (200, CONTENT, {}) if request.path.endswith(QUERIES[0]) else (403, b"", {})
        return 200, b'<a href="rows.csv">rows</a>', {"Content-Type": "text/html"}

    with serving(answer) as address:
        assert Shards(bench, {"data.path": f"{address}/b/*.csv{QUERIES[0]}"}).said == pairs(ROWS)
    assert files_with_the_mark(bench) == []


@pytest.mark.parametrize(
    ("reply", "words"),
    [
        ((403, b"", {}), "may have expired"),
        ((404, b"", {}), "does not exist"),
        ((503, b"", {}), "HTTP 503"),
        ((302, b"", {"Location": f"/rows.csv{QUERIES[1]}"}), "cannot list"),
        ((200, b"PAR1 and no more", {}), "may be damaged"),
    ],
)
def test_no_error_quotes_the_query(bench, waits, reply, words):
    with serving(lambda _: reply) as address, pytest.raises(XtrainError) as caught:
        bench.build("source_rows", {"data.path": f"{address}/rows.csv{QUERIES[0]}"})
    assert words in str(caught.value)
    assert "MARKED" not in f"{caught.value} {caught.value.__context__}"
