import hashlib
import io
import os
import shutil
import tarfile

import pytest

from tests.product import xtrain_json
from xtrain_dagster.base.device import Device
from xtrain_dagster.base.errors import StageError, UsageError
from xtrain_dagster.programs import llama_cpp, llama_cpp_build
from xtrain_dagster.programs.llama_cpp import NEEDED_FLAGS, find_llama_cpp, require_llama_cpp
from xtrain_dagster.programs.llama_cpp_build import build_options, install_llama_cpp
from xtrain_dagster.programs.places import folder_of

CPU = Device(kind="cpu", name="a CPU")
BACKEND = """
import pathlib
def prepare_metadata_for_build_wheel(folder, config_settings=None):
    info = pathlib.Path(folder, "llama_cpp_python-0.3.38.dist-info")
    info.mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\\nName: llama-cpp-python\\nVersion: 0.3.38\\n")
    return info.name
"""  # noqa: E501


def made_up_build(folder, version="9300 (abc)", flags=NEEDED_FLAGS, converter=False):
    folder.mkdir(parents=True)
    script = f'[ "$1" = --version ] && echo "version: {version}" >&2 || echo {" ".join(flags)}'
    for name in ("llama-server", "llama-quantize"):
        (folder / name).write_text(f"#!/bin/sh\n{script}\n")
        (folder / name).chmod(0o755)
    if converter:
        add_converter(folder)
    return folder


def add_converter(folder):
    (folder / "conversion").mkdir()
    for name in ("convert_hf_to_gguf.py", "conversion/__init__.py"):
        (folder / name).touch()


@pytest.fixture(autouse=True)
def on_path(tmp_path, monkeypatch):
    """The one folder on PATH that can hold a llama.cpp."""
    folders = os.environ["PATH"].split(os.pathsep)
    others = [each for each in folders if not os.path.exists(f"{each}/llama-server")]
    monkeypatch.setenv("PATH", os.pathsep.join([str(tmp_path / "a/b/bin"), *others]))
    return tmp_path / "a/b/bin"


@pytest.fixture
def archive(tmp_path, monkeypatch):
    """A source archive as pip's only package."""
    files = {
        "pyproject.toml": '[build-system]\nrequires=[]\nbuild-backend="it"\nbackend-path=["."]',
        "it.py": BACKEND,
        **dict.fromkeys(("vendor/llama.cpp/LICENSE", "vendor/llama.cpp/gguf-py/gguf.py"), ""),
        "vendor/llama.cpp/conversion/__init__.py": "",
        "vendor/llama.cpp/convert_hf_to_gguf.py": "# the converter",
    }
    path = tmp_path / "index" / "llama_cpp_python-0.3.38.tar.gz"
    path.parent.mkdir()
    with tarfile.open(path, "w:gz") as file:
        for name, text in files.items():
            member = tarfile.TarInfo(f"llama_cpp_python-0.3.38/{name}")
            member.size = len(text)
            file.addfile(member, io.BytesIO(text.encode()))
    settings = {"NO_INDEX": "1", "FIND_LINKS": path.parent, "CONFIG_FILE": os.devnull}
    for name, value in settings.items():
        monkeypatch.setenv(f"PIP_{name}", str(value))
    return path


def test_without_one_the_refusal_says_how_to_get_it(capsys):
    with pytest.raises(UsageError, match=r"Serving needs llama.cpp.*backend install llama.cpp"):
        require_llama_cpp("Serving")
    listed = xtrain_json(capsys, "backend", "list")[1]["backends"]
    assert (listed[-1]["name"], listed[-1]["status"]) == ("llama.cpp", "not installed")


@pytest.mark.parametrize("version", ["9222 (abc)", "1 (abc)", "1.0.0 (build 0, commit abc)"])
def test_one_on_path_is_used_if_it_is_new_enough(on_path, version):
    made_up_build(on_path, version, converter=True)
    found = require_llama_cpp("Exporting", converts=True)
    assert (found.server, found.version) == (on_path / "llama-server", version)


@pytest.mark.parametrize(
    ("build", "cause"),
    [
        ({"version": "5649 (abc)"}, "is build 5649"),
        ({"version": "0.9.0 (build 9100, commit abc)"}, "is build 9100"),
        ({"version": "1 (abc)", "flags": NEEDED_FLAGS[1:]}, f"too old to have {NEEDED_FLAGS[0]}"),
    ],
)
def test_one_that_is_too_old_is_refused(on_path, build, cause):
    made_up_build(on_path, **build)
    with pytest.raises(UsageError, match=cause):
        require_llama_cpp("Serving")


def test_a_named_checkout_goes_before_path_and_has_its_own_converter(
    on_path, tmp_path, monkeypatch
):
    made_up_build(on_path)
    made_up_build(tmp_path / "checkout/build/bin")
    add_converter(tmp_path / "checkout")
    monkeypatch.setenv("XTRAIN_BACKEND_LLAMA_CPP", str(tmp_path / "checkout/build"))
    assert require_llama_cpp("It").converter == tmp_path / "checkout/convert_hf_to_gguf.py"


def test_beside_one_on_path_only_the_converter_is_fetched_and_by_its_hash(
    on_path, archive, monkeypatch
):
    (made_up_build(on_path) / "convert_hf_to_gguf.py").touch()  # Without its modules.
    monkeypatch.delattr(tarfile, "data_filter", raising=False)  # As before Python 3.11.4.
    with pytest.raises(UsageError, match="came without it"):
        require_llama_cpp("Exporting", converts=True)
    with pytest.raises(StageError, match="failed"):
        install_llama_cpp(CPU, print)
    assert not folder_of("llama.cpp").exists()
    digest = hashlib.sha256(archive.read_bytes()).hexdigest()
    monkeypatch.setattr(llama_cpp_build, "ARCHIVE_SHA256", digest)
    install_llama_cpp(CPU, print)
    found = require_llama_cpp("Exporting", converts=True)
    assert (found.server.parent, found.converter.read_text()) == (on_path, "# the converter")


@pytest.fixture
def builds(monkeypatch):
    """The folders that were compiled into. Nothing is fetched."""
    made = []

    def fill(options, _log, folder):
        folder.mkdir()
        add_converter(folder)
        if options is not None:
            made.append(made_up_build(folder / "bin"))

    monkeypatch.setattr(llama_cpp_build, "_fill", fill)
    return made


def test_beside_a_named_build_nothing_is_compiled(builds, tmp_path, monkeypatch):
    monkeypatch.setenv("XTRAIN_BACKEND_LLAMA_CPP", str(made_up_build(tmp_path / "x/y/theirs")))
    install_llama_cpp(CPU, print)
    assert (builds, find_llama_cpp(converts=True).server.parent.name) == ([], "theirs")


def test_a_build_that_no_longer_runs_is_made_again(builds):
    install_llama_cpp(CPU, print)
    (builds[0] / "llama-server").write_text("#!/bin/sh\nexit 127\n")
    install_llama_cpp(CPU, print)
    assert (len(builds), find_llama_cpp() is not None) == (2, True)


def test_rocm_is_one_that_cmake_can_find_or_the_build_is_for_the_cpu(builds, tmp_path, monkeypatch):
    monkeypatch.setenv("ROCM_PATH", str(tmp_path / "core"))
    monkeypatch.delenv("ROCM_HOME", raising=False)
    tool = tmp_path / "tools/rocm-sdk"
    tool.parent.mkdir()
    tool.write_text(f"#!/bin/sh\necho {tmp_path}/devel\n")
    tool.chmod(0o755)
    monkeypatch.setattr(
        shutil, "which", lambda name, path=None: {"rocm-sdk": str(tool), "c++": name}.get(name)
    )
    monkeypatch.delenv("CXX", raising=False)
    said = []
    install_llama_cpp(Device(kind="rocm", name="MI300X", arch="gfx942"), said.append)
    assert ("for the CPU" in said[0], "rocm[devel]" in said[0], len(builds)) == (True, True, 1)
    (tmp_path / "devel/lib/cmake/hipblas").mkdir(parents=True)
    assert build_options("rocm")["CMAKE_PREFIX_PATH"] == str(tmp_path / "devel")


def test_a_build_is_made_once_and_again_for_a_cpu_that_lacks_its_instructions(builds, monkeypatch):
    def cpu_has(*flags):
        for module in (llama_cpp, llama_cpp_build):
            monkeypatch.setattr(module, "vector_instructions", lambda: {*flags})

    cpu_has("avx2", "avx512f")
    install_llama_cpp(CPU, print)
    install_llama_cpp(CPU, print)
    assert [find_llama_cpp().server.parent] == builds
    cpu_has("avx2")
    with pytest.raises(UsageError, match="another CPU, and this one lacks avx512f"):
        require_llama_cpp("Serving")
    install_llama_cpp(CPU, print)
    assert (len(builds), find_llama_cpp() is not None) == (2, True)


@pytest.mark.parametrize(
    ("kind", "wanted"),
    [("cpu", []), ("rocm", ["GGML_HIP"]), ("cuda", ["GGML_CUDA"]), ("mps", ["GGML_METAL"])],
)
def test_a_build_is_for_the_machines_own_kind_of_gpu(kind, wanted, monkeypatch):
    monkeypatch.setattr(llama_cpp_build, "gpu_compiler", lambda _: "/toolkit/bin/compiler")
    turned_on = [name for name, value in build_options(kind).items() if value == "ON"]
    assert turned_on == ["GGML_NATIVE", *wanted]
