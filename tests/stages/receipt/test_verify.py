import base64
import json
import random
import shutil

import pytest
from click.testing import CliRunner
from model_signing._cli import main as model_signing

from tests.product import xtrain_json
from xtrain_dagster.base.files import files_under
from xtrain_dagster.base.home import Home
from xtrain_dagster.releases.envelope import Envelope
from xtrain_dagster.releases.receipt import read_receipt
from xtrain_dagster.stages.receipt.contents import published_names
from xtrain_dagster.stages.receipt.keys import read_public_key, signing_key
from xtrain_dagster.stages.receipt.verify import verify_folder


@pytest.fixture
def key(_first_release):
    return _first_release / "home" / "keys" / "signing.pub"


@pytest.fixture
def release(_first_release, tmp_path):
    """Far from its home."""
    return shutil.copytree(_first_release / "home" / "releases" / "tiny" / "0001", tmp_path / "r")


@pytest.fixture
def published(release, tmp_path):
    for name, source in published_names(read_receipt(release).files).items():
        (tmp_path / "p" / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(release / source, tmp_path / "p" / name)
    return tmp_path / "p"


@pytest.fixture(params=["release", "published"])
def folder(request):
    return request.getfixturevalue(request.param)


def problems(folder, key):
    found = verify_folder(folder, [read_public_key(key)])
    return {each.file: each.problem for each in found.differences}


def with_byte_changed(content, at):
    return content[:at] + bytes([content[at] ^ 1]) + content[at + 1 :]


def test_one_changed_byte_in_any_file_is_found_and_named(folder, key):
    rng = random.Random(0)
    assert problems(folder, key) == {}
    for path in files_under(folder):
        content = path.read_bytes()
        path.write_bytes(with_byte_changed(content, rng.randrange(len(content))))
        assert list(problems(folder, key)) == [path.relative_to(folder).as_posix()]
        path.write_bytes(content)


@pytest.mark.parametrize("name", ["receipt.json", "listing.json"])
def test_no_byte_around_a_signed_payload_is_free_to_change(release, key, name):
    content = (release / name).read_bytes()
    for at in [*range(70), *range(len(content) - 260, len(content))]:
        (release / name).write_bytes(with_byte_changed(content, at))
        assert name in problems(release, key), content[at - 20 : at + 1]
    (release / name).write_bytes(content.replace(b"\n ", b"\n\t", 1))
    assert problems(release, key) == {name: "changed after it was signed"}


def test_no_field_of_the_receipt_can_change(release, key):
    envelope = json.loads((release / "receipt.json").read_text())
    payload = base64.b64decode(envelope["payload"])
    for field in json.loads(payload)["predicate"]:
        statement = json.loads(payload)
        statement["predicate"][field] = 0
        edited = base64.b64encode(json.dumps(statement, separators=(",", ":")).encode()).decode()
        text = json.dumps(envelope | {"payload": edited}, indent=2)
        (release / "receipt.json").write_text(f"{text}\n")
        assert problems(release, key) == {"receipt.json": "changed after it was signed"}


def test_a_file_that_is_added_or_missing_is_named(folder, key, tmp_path):
    (folder / "deep" / "er").mkdir(parents=True)
    (folder / "deep" / "er" / ".hidden").touch()
    (folder / "link").symlink_to(tmp_path)
    (folder / "README.md").unlink()
    expected = {"deep/er/.hidden": "added", "link": "added", "README.md": "missing"}
    assert problems(folder, key) == expected


def test_a_receipt_and_its_key_swapped_for_anothers_are_refused(folder, key, tmp_path):
    other = signing_key(Home(tmp_path / "elsewhere"))
    statement = read_receipt(folder).as_statement()
    (folder / "receipt.json").write_bytes(bytes(Envelope.around(statement, other.sign)))
    (folder / "signing.pub").write_bytes(other.public.pem)
    assert problems(folder, key)["receipt.json"].startswith("signed by another key")


def test_the_model_signing_tool_accepts_the_weights_in_both_layouts(release, published, key):
    def accepts(weights, signature):
        options = ["--signature", str(signature), "--public_key", str(key)]
        result = CliRunner().invoke(model_signing, ["verify", "key", str(weights), *options])
        return result.exit_code == 0 and "Verification succeeded" in result.output

    for weights, folder in ((release / "model", release), (published, published)):
        assert accepts(weights, folder / "model.sig")
        tensors = weights / "model.safetensors"
        tensors.write_bytes(with_byte_changed(tensors.read_bytes(), 9000))
        assert not accepts(weights, folder / "model.sig")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_the_command_takes_a_key_however_it_was_saved(release, key, tmp_path, capsys, encoding):
    (tmp_path / "key.pem").write_bytes(key.read_text().replace("\n", " \r\n").encode(encoding))
    code, found = xtrain_json(capsys, "verify", release, "--key", "key.pem")
    assert (code, found["ok"], found["receipt"]["recipe_name"]) == (0, True, "tiny")


def test_the_command_trusts_the_local_key_and_never_the_one_in_the_folder(release, request, capsys):
    code, refused = xtrain_json(capsys, "verify", release)
    assert (code, "no key to trust" in refused["error"]) == (2, True)
    request.getfixturevalue("released")
    assert xtrain_json(capsys, "verify", "tiny")[0] == 0
    (release / "bundle" / "serve.sh").write_text("other")
    code, found = xtrain_json(capsys, "verify", release)
    assert (code, found["differences"]) == (1, [{"file": "bundle/serve.sh", "problem": "changed"}])
