import os
import subprocess
import zipfile
from importlib.metadata import PathDistribution

import pytest

from tests.paths import ROOT
from tests.product import xtrain_json
from tests.stages.train.backends.rig import empty_environment
from xtrain_dagster.base.errors import StageError, UsageError
from xtrain_dagster.inference.programs import find_program
from xtrain_dagster.programs import install, shared_torch
from xtrain_dagster.programs.places import folder_of, locate
from xtrain_dagster.programs.table import PROGRAMS, Program


def metadata(name, version, *requirements):
    lines = ["Metadata-Version: 2.1", f"Name: {name}", f"Version: {version}"]
    return "\n".join([*lines, *(f"Requires-Dist: {each}" for each in requirements)]) + "\n"


def wheel(folder, name, *requirements):
    with zipfile.ZipFile(folder / f"{name}-1.0-py3-none-any.whl", "w") as file:
        file.writestr(f"{name}-1.0.dist-info/METADATA", metadata(name, "1.0", *requirements))
        file.writestr(f"{name}-1.0.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n")
        file.writestr(f"{name}-1.0.dist-info/RECORD", "")
        file.writestr(f"{name}.py", "")


@pytest.fixture
def rocm_machine(tmp_path, monkeypatch):
    """xtrain beside a ROCm torch, and a folder of wheels as pip's only source."""
    site, wheels = tmp_path / "own" / "lib" / "python3" / "site-packages", tmp_path / "wheels"
    libraries = {
        "torch": (
            "9.0+rocm7",
            ["triton-rocm"],
            {"torch.py": "BUILD = 'rocm'", "../../../bin/torchrun": "#!/old/python\n"},
        ),
        "triton-rocm": ("3.0", [], {"triton.py": "BUILD = 'rocm'"}),
    }
    found = {}
    for name, (version, requirements, files) in libraries.items():
        info = f"{name.replace('-', '_')}-{version}.dist-info"
        files |= {f"{info}/METADATA": metadata(name, version, *requirements)}
        for file, content in (files | {f"{info}/RECORD": ",,\n".join(files) + ",,\n"}).items():
            (site / file).parent.mkdir(parents=True, exist_ok=True)
            (site / file).write_text(content)
        found[name] = PathDistribution(site / info)

    def distribution(name):
        if name not in found:
            raise shared_torch.PackageNotFoundError(name)
        return found[name]

    monkeypatch.setattr(shared_torch, "distribution", distribution)
    monkeypatch.setattr(install, "version", lambda name: found[name].version)
    wheels.mkdir()
    for name, value in {"NO_INDEX": "1", "FIND_LINKS": wheels, "CONFIG_FILE": os.devnull}.items():
        monkeypatch.setenv(f"PIP_{name}", str(value))
    return wheels


def test_an_environment_gets_this_torch_and_not_pypis(rocm_machine):
    wheel(rocm_machine, "axolotl", "torch>=2", "kernels", "xformers", "plots; extra == 'more'")
    wheel(rocm_machine, "kernels", "triton>=1")
    wheel(rocm_machine, "triton")
    program, said = Program("axolotl", ("axolotl==1.0",), left_out=("xformers",)), []
    place = install.install(program, said.append)
    assert place == locate("axolotl")
    assert place.versions() == {"axolotl": "1.0", "torch": "9.0+rocm7"}
    script = "import axolotl, kernels, torch, triton; assert torch.BUILD == triton.BUILD == 'rocm'"
    subprocess.run([place.python, "-I", "-c", script], check=True)
    assert (place.folder / "bin" / "torchrun").read_text() == f"#!{place.python}\n"
    install.install(program, said.append)
    assert len(said) == 1


def test_a_failed_install_keeps_the_environment_that_there_was(rocm_machine, monkeypatch):
    def fail(program, place, folder):
        (folder / "half").mkdir(parents=True)
        raise StageError("pip failed")

    monkeypatch.setattr(install, "_make_environment", lambda *_: None)
    install.install(PROGRAMS["axolotl"], print)
    monkeypatch.setattr(install, "_make_environment", fail)
    for name in ("axolotl", "unsloth"):
        with pytest.raises(StageError):
            install.install(PROGRAMS[name], print, force=True)
    assert locate("axolotl")
    assert not (folder_of("axolotl") / "half").exists()
    assert not folder_of("unsloth").exists()


def test_a_folder_that_xtrain_did_not_make_is_left_alone():
    (folder_of("axolotl") / "mine").mkdir(parents=True)
    with pytest.raises(UsageError, match="was not made by xtrain"):
        install.install(PROGRAMS["axolotl"], print, force=True)
    assert (folder_of("axolotl") / "mine").exists()


@pytest.mark.parametrize(
    ("name", "build", "ending"),
    [
        ("primus", "hip", ["docker", "pull", "rocm/primus:v26.7"]),
        ("sglang", "cuda", ["sglang==1.0.1"]),
        ("vllm", "hip", [PROGRAMS["vllm"].rocm_index, "vllm==0.35.0+rocm100"]),
    ],
)
def test_an_image_is_pulled_and_a_server_comes_in_its_own_build(monkeypatch, name, build, ending):
    commands = []
    monkeypatch.setattr(install, "torch_build", lambda: {build: "1.0"})
    monkeypatch.setattr(install, "run_step", lambda command, _: commands.append(command))
    monkeypatch.setattr(install.sysconfig, "get_python_version", lambda: "3.12")
    assert install.install(PROGRAMS[name], print) == locate(name)
    assert [command[-len(ending) :] for command in commands] == [ending]


def test_vllm_for_rocm_gets_the_python_of_its_wheels_or_is_refused(monkeypatch, tmp_path):
    commands, python = [], tmp_path / "python3.12"
    monkeypatch.setattr(install, "torch_build", lambda: {"hip": "1.0"})
    monkeypatch.setattr(install.sysconfig, "get_python_version", lambda: "3.11")
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(UsageError, match=r"for Python 3\.12 only, and xtrain runs on 3\.11"):
        install.install(PROGRAMS["vllm"], print)
    assert locate("vllm") is None

    python.touch(0o755)
    monkeypatch.setattr(install, "run_step", lambda command, _: commands.append(command))
    place = install.install(PROGRAMS["vllm"], print)
    making, filling = commands
    assert making == [str(python), "-m", "venv", "--without-pip", str(place.folder)]
    assert filling[filling.index("--python") + 1] == place.python


def test_the_rocm_image_has_the_python_of_vllms_wheels_and_a_user_who_may_open_a_card():
    text = (ROOT / "docker/rocm.Dockerfile").read_text()
    assert f"_py{PROGRAMS['vllm'].rocm_python}_" in text
    assert "--groups render,video" in text
    assert "\nUSER 10001\n" in text


def test_the_list_tells_ready_broken_and_missing_apart(tmp_path, monkeypatch, capsys):
    own = empty_environment(tmp_path / "own", "vllm", monkeypatch)
    monkeypatch.setenv("XTRAIN_BACKEND_AXOLOTL", str(own / "bin" / "python"))
    monkeypatch.setenv("XTRAIN_BACKEND_PRIMUS", str(own))
    monkeypatch.setenv("XTRAIN_BACKEND_UNSLOTH", "image:--privileged")
    rows = {row["name"]: row for row in xtrain_json(capsys, "backend", "list")[1]["backends"]}
    assert (rows["vllm"]["status"], rows["vllm"]["version"]) == ("ready", "1.0")
    assert rows["torchtune"]["status"] == "not installed"
    assert "does not have it" in rows["axolotl"]["problem"]
    assert "another program" in rows["primus"]["problem"]
    assert "has no bin/python" in rows["unsloth"]["problem"]
    assert find_program("vllm") == own / "bin" / "vllm"
    code, result = xtrain_json(capsys, "backend", "install", "axolotol")
    assert code == 2
    assert "none of axolotl" in result["error"]


def test_installing_leaves_setuptools_importable_for_quarks_kernels(rocm_machine, monkeypatch):
    def trip():
        pytest.fail("setuptools took this process for pip")

    monkeypatch.setattr("_distutils_hack.clear_distutils", trip)
    wheel(rocm_machine, "axolotl")
    assert install.install(Program("axolotl", ("axolotl==1.0",)), print) == locate("axolotl")
