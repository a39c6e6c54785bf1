"""Buckets on a real S3 server, SeaweedFS."""

import gzip
import json
import socket
from contextlib import ExitStack, suppress

import pytest

from tests.stages.data import saved_forms as forms
from tests.stages.data.rig import Shards, pairs, refusal
from tests.stages.data.servers import program, running
from tests.tiny import topic_rows
from tests.waiting import wait_for
from xtrain_dagster.stages.data.watch import source_stamp

pytestmark = pytest.mark.services

ROWS = topic_rows(60)
KEY, SECRET = "made-up-key", "made-up-secret"


@pytest.fixture(scope="module")
def s3(tmp_path_factory):
    import s3fs

    with ExitStack() as held:  # All at once, or two could be the same.
        sockets = [held.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(8)]
        port, *ports = (each.getsockname()[1] for each in sockets)
    folder = tmp_path_factory.mktemp("seaweed")
    credentials = [{"accessKey": KEY, "secretKey": SECRET}]
    identity = {"name": "tests", "credentials": credentials, "actions": ["Admin"]}
    (folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
    command = [program("weed"), "server", "-ip=127.0.0.1", "-ip.bind=127.0.0.1", f"-dir={folder}"]
    command += ["-master.telemetry=false", "-master.volumeSizeLimitMB=16", "-volume.max=50"]
    command += ["-s3", "-s3.config=s3.json", f"-s3.port={port}", f"-s3.port.grpc={ports.pop()}"]
    command += ["-s3.port.iceberg=0", "-s3.localSocket=s3.sock", "-filer.localSocket=filer.sock"]
    for part in ("master", "volume", "filer"):
        command += [f"-{part}.port={ports.pop()}", f"-{part}.port.grpc={ports.pop()}"]
    with pytest.MonkeyPatch.context() as patch, running(command, folder):
        for name, value in {
            "AWS_ENDPOINT_URL": f"http://127.0.0.1:{port}",
            "AWS_ACCESS_KEY_ID": KEY,
            "AWS_SECRET_ACCESS_KEY": SECRET,
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_CONFIG_FILE": str(folder / "none"),
            "AWS_SHARED_CREDENTIALS_FILE": str(folder / "none"),
        }.items():
            patch.setenv(name, value)
        for name in ("AWS_ENDPOINT_URL_S3", "AWS_PROFILE", "AWS_SESSION_TOKEN"):
            patch.delenv(name, raising=False)
        files = s3fs.S3FileSystem(key=KEY, secret=SECRET, endpoint_url=f"http://127.0.0.1:{port}")

        def has_bucket():
            with suppress(Exception):
                files.mkdir("exports")
            with suppress(Exception):
                files.pipe("exports/ready", b"yes")
                return True

        wait_for(has_bucket, 90)
        yield files


def test_every_file_type_comes_from_a_bucket(bench, s3):
    s3.pipe("exports/all/a.jsonl.gz", gzip.compress(forms.jsonl(ROWS[:10]).encode()))
    s3.pipe("exports/all/b c.csv", forms.table(ROWS[10:20], ";").encode("utf-16"))
    s3.pipe("exports/all/deep/d.parquet", forms.parquet(ROWS[20:30]))
    s3.pipe("exports/all/e.xlsx", forms.workbook(forms.cells(ROWS[30:40])))
    for name in ("all/f.jsonl.part", "all/.g.jsonl", "all-others/h.jsonl"):
        s3.pipe(f"exports/{name}", forms.jsonl(ROWS[40:]).encode())
    for path, rows in (("", ROWS[:40]), ("/*.gz", ROWS[:10]), ("/deep/d.parquet", ROWS[20:30])):
        assert Shards(bench, {"data.path": f"s3://exports/all{path}"}).said == pairs(rows)


def test_an_object_is_read_again_only_when_its_bytes_change(bench, s3):
    changes, content = (
        {"data.path": "s3://exports/day/", "data.window_days": 1},
        forms.jsonl(ROWS).encode(),
    )
    s3.pipe("exports/day/a.jsonl", content)
    Shards(bench, changes)
    stamp = source_stamp(bench.invocation(changes).file)
    s3.pipe("exports/day/a.jsonl", content)
    assert Shards(bench, changes).status("source_rows") == "reused"
    s3.pipe("exports/day/a.jsonl", content.replace(b"fruit", b"FRUIT"))
    assert "FRUIT" in {reply for _, reply in Shards(bench, changes).said}
    assert source_stamp(bench.invocation(changes).file) != stamp


def test_a_wrong_path_or_secret_is_refused_without_showing_the_secret(bench, s3, monkeypatch):
    assert "does not exist" in refusal(bench, {"data.path": "s3://exports/nowhere"})
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "another-secret")
    message = refusal(bench, {"data.path": "s3://exports"})
    assert "Check the address and the credentials" in message
    assert "another-secret" not in message
