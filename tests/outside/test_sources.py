"""Buckets, web servers and gateways that are busy."""

import hashlib
import re

import pytest

from tests.stages.data import saved_forms as forms
from tests.stages.data.rig import Shards, pairs
from tests.stages.data.servers import serving
from tests.tiny import topic_rows, write_jsonl
from xtrain_dagster.base.cid import file_cid
from xtrain_dagster.base.errors import TransientError, XtrainError
from xtrain_dagster.stages.data.watch import source_stamp

ROWS = topic_rows(30)
CONTENT = forms.jsonl(ROWS).encode()


def s3_error(status, code, message, **headers):
    body = f"<Error><Code>{code}</Code><Message>{message}</Message></Error>"
    return status, body.encode(), headers


SLOW_DOWN = s3_error(503, "SlowDown", "Please reduce your request rate.")


class Object:
    """One file, as S3 serves it. `faults` befall the next requests of a method."""

    def __init__(self, content=CONTENT, **faults):
        self.content, self.faults, self.asked = content, faults, 0

    def __call__(self, request):
        self.asked += 1
        if self.faults.get(request.command):
            return self.faults[request.command].pop(0)
        headers = {"ETag": f'"{hashlib.md5(self.content).hexdigest()}"'}
        if span := re.fullmatch(r"bytes=(\d+)-(\d+)", request.headers.get("Range", "")):
            return 206, self.content[int(span[1]) : int(span[2]) + 1], headers
        return 200, self.content, headers


@pytest.fixture
def in_bucket(monkeypatch, tmp_path):
    def point_at(address, name="rows.jsonl"):
        for variable, value in {
            "AWS_ENDPOINT_URL": address,
            "AWS_ENDPOINT_URL_S3": address,
            "AWS_ACCESS_KEY_ID": "made-up-key",
            "AWS_SECRET_ACCESS_KEY": "made-up-secret",
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_CONFIG_FILE": str(tmp_path / "none"),
            "AWS_SHARED_CREDENTIALS_FILE": str(tmp_path / "none"),
        }.items():
            monkeypatch.setenv(variable, value)
        monkeypatch.delenv("AWS_PROFILE", raising=False)
        return {"data.path": f"s3://exports/{name}"}

    return point_at


def failure(bench, changes):
    with pytest.raises(XtrainError) as caught:
        bench.build("source_rows", changes)
    return caught.value


def test_a_bucket_that_says_slow_down_is_read_after_a_pause(bench, in_bucket, waits):
    patient = s3_error(503, "SlowDown", "Please reduce your request rate.", **{"Retry-After": 20})
    with serving(Object(HEAD=[SLOW_DOWN], GET=[SLOW_DOWN, patient])) as address:
        assert Shards(bench, in_bucket(address)).said == pairs(ROWS)
    assert waits == [0.5, 1, 20]


@pytest.mark.parametrize(
    ("name", "content"),
    [("rows.jsonl", CONTENT), ("rows.parquet", forms.parquet(ROWS))],
    ids=["jsonl", "parquet"],
)
def test_a_bucket_that_stays_slow_is_no_damaged_file(bench, in_bucket, waits, name, content):
    with serving(Object(content, GET=[SLOW_DOWN] * 4)) as address:
        error = failure(bench, in_bucket(address, name))
        assert (error.transient, waits) == (True, [1, 4, 15])
        assert "reduce your request rate" in str(error)
        assert "damaged" not in str(error)
        assert Shards(bench, in_bucket(address, name)).said == pairs(ROWS)


@pytest.mark.parametrize(
    ("fault", "transient", "words"),
    [
        (s3_error(403, "AccessDenied", "Access Denied"), False, "Check the address and the cred"),
        (s3_error(412, "PreconditionFailed", "One of the pre-conditions"), True, "changed during"),
    ],
)
def test_what_no_pause_would_mend_is_not_asked_again(
    bench, in_bucket, waits, fault, transient, words
):
    with serving(Object(GET=[fault])) as address:
        error = failure(bench, in_bucket(address))
    assert (error.transient, words in str(error), waits) == (transient, True, [])


def test_a_sensor_keeps_a_long_wait_from_tick_to_tick(bench, waits):
    with serving(server := Object(GET=[(429, b"", {"Retry-After": 3600})])) as address:
        file = bench.invocation({"data.path": f"{address}/rows.jsonl"}).file
        for _ in range(3):
            with pytest.raises(TransientError):
                source_stamp(file)
        assert (server.asked, waits) == (1, [])
        waits.append(3600)
        source_stamp(file)
        assert server.asked == 2


@pytest.fixture
def on_ipfs(tmp_path):
    path = write_jsonl(tmp_path / "block", ROWS)
    return path.read_bytes(), {"data.source": "lighthouse", "data.cid": file_cid(path)}


def test_a_gateway_is_given_the_time_that_it_asks_for(bench, on_ipfs, waits):
    block, source = on_ipfs
    with serving(Object(block, GET=[(429, b"", {"Retry-After": 45}), (504, b"", {})])) as gateway:
        assert Shards(bench, source | {"data.gateway": gateway}).said == pairs(ROWS)
    assert waits == [45, 4]


@pytest.mark.parametrize(("status", "transient", "wait"), [(429, True, 900), (410, False, 0)])
def test_a_gateways_long_wait_is_left_to_a_later_run(
    bench, on_ipfs, waits, status, transient, wait
):
    block, source = on_ipfs
    with serving(server := Object(block, GET=[(status, b"", {"Retry-After": 900})])) as gateway:
        with_key = gateway.replace("//", "//me:MARKED@") + "?token=MARKED"
        error = failure(bench, source | {"data.gateway": with_key})
    assert (error.transient, error.retry_after, server.asked, waits) == (transient, wait, 1, [])
    assert ("MARKED" in str(error), error.__context__) == (False, None)
