import random
import tracemalloc

import pytest

from tests.kubo import offline_kubo
from xtrain_dagster.base import cid
from xtrain_dagster.base.cid import CHUNK_BYTES, MAX_LINKS, file_cid, folder_cid
from xtrain_dagster.base.files import files_under


@pytest.mark.parametrize(
    ("size", "from_kubo"),
    [
        (0, "bafkreihdwdcefgh4dqkjv67uzcmw7ojee6xedzdetojuzjevtenxquvyku"),
        (262145, "bafybeiexg2oqkfnj56l7fcmawswqbijt5shq4b5rg6a546uwpkqqzwjioi"),
        (45613057, "bafybeib4y7ghw2rq7bracc4xwtxrbzo7cfvagdpte2tmrkgwl6dyard3cm"),
    ],
)
def test_a_files_cid_equals_kubos(tmp_path, size, from_kubo):
    path = tmp_path / "file"
    path.write_bytes((bytes(range(251)) * (size // 251 + 1))[:size])
    assert file_cid(path) == from_kubo


def test_memory_does_not_grow_with_the_file(tmp_path, monkeypatch):
    monkeypatch.setattr(cid, "CHUNK_BYTES", 1)  # So that a small file has many leaves.

    def peak(leaves):
        (tmp_path / "file").write_bytes(bytes(leaves))
        tracemalloc.start()
        try:
            folder_cid({"a/file": tmp_path / "file"})
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    # The count is the whole process's, so another thread can only add to it.
    assert min(peak(12_000) for _ in range(3)) < 1.5 * peak(1000)


@pytest.fixture(scope="module")
def kubo(tmp_path_factory):
    with offline_kubo(tmp_path_factory.mktemp("kubo")) as started:
        yield started


@pytest.mark.publishing
@pytest.mark.parametrize(
    ("chunk", "size"),
    [
        *((CHUNK_BYTES, size) for size in (1, CHUNK_BYTES, CHUNK_BYTES * MAX_LINKS)),
        *((16, 16 * leaves) for leaves in (MAX_LINKS + 1, 2 * MAX_LINKS, MAX_LINKS**2)),
        (16, 16 * MAX_LINKS**2 + 1),
    ],
)
def test_each_depth_of_tree_is_as_kubo_builds_it(kubo, tmp_path, monkeypatch, chunk, size):
    monkeypatch.setattr(cid, "CHUNK_BYTES", chunk)
    (path := tmp_path / "file").write_bytes(random.Random(0).randbytes(size))
    assert file_cid(path) == kubo.add("-n", "--cid-version=1", f"--chunker=size-{chunk}", path)


@pytest.mark.publishing
def test_a_folders_cid_equals_kubos(kubo, tmp_path):
    rng, folder = random.Random(0), tmp_path / "folder"
    sizes = {"b": 0, "B": 9, "a.json": 70, "a/z": CHUNK_BYTES + 1, "a/b/é ü": 5, "a-b": 800_000}
    for name, size in sizes.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(rng.randbytes(size))
    files = {path.relative_to(folder).as_posix(): path for path in files_under(folder)}
    assert folder_cid(files) == kubo.add("-n", "--cid-version=1", folder)
