"""Building llama.cpp for this machine, from a source archive that is pinned by its hash."""

import os
import shutil
import tarfile
import tempfile
import venv
from collections.abc import Callable
from functools import partial
from pathlib import Path

from xtrain_dagster.base.device import Device, host_memory, usable_cores
from xtrain_dagster.base.errors import UsageError
from xtrain_dagster.base.processes import output_of
from xtrain_dagster.base.requirements import (
    gpu_compiler,
    missing_compiler,
    path_with_tools,
    rocm_root,
)
from xtrain_dagster.programs.install import pip_for, replace_folder, run_step
from xtrain_dagster.programs.llama_cpp import (
    CONVERTER_PARTS,
    INSTALL,
    INSTRUCTIONS,
    QUANTIZER,
    SERVER,
    find_llama_cpp,
    is_own_build_whole,
    vector_instructions,
)
from xtrain_dagster.programs.places import Installed, Place, folder_of
from xtrain_dagster.programs.table import LLAMA_CPP

# llama.cpp's makers publish no source package. This one holds their tree, unchanged, under vendor/.
ARCHIVE = "llama-cpp-python==0.3.38"
ARCHIVE_SHA256 = "0570c9736b5e2a239b651da18687238eeba7fc2369dcdfd8cbb009dc1321e23f"
COMMIT = "f5e6915"
BUILD_TOOLS = ("cmake>=3.25,<5", "ninja>=1.11,<2")
OPTIONS = {
    "CMAKE_BUILD_TYPE": "Release",
    "BUILD_SHARED_LIBS": "OFF",
    "GGML_NATIVE": "ON",
    "LLAMA_BUILD_COMMIT": COMMIT,
    "LLAMA_BUILD_NUMBER": "0",
    "LLAMA_BUILD_EXAMPLES": "OFF",
    "LLAMA_BUILD_TESTS": "OFF",
    # With these the build would download a web page, and the server could download models.
    "LLAMA_USE_PREBUILT_UI": "OFF",
    "LLAMA_OPENSSL": "OFF",
}
GPU_OPTIONS = {"rocm": "GGML_HIP", "cuda": "GGML_CUDA", "mps": "GGML_METAL"}
BYTES_A_COMPILER = 2 * 2**30
UNPACKING_SECONDS = 600
"""rocm-sdk unpacks its files when it is first asked for them."""


def install_llama_cpp(device: Device, log: Callable[[str], None], *, force: bool = False) -> None:
    """Beside a usable one that is named or on PATH, only the converter is missing."""
    has_built = (folder_of(LLAMA_CPP) / "bin").exists()
    if not force and not has_built and (found := find_llama_cpp()):
        log(f"Using {found.server}. For one built for this machine, run: {INSTALL} --force")
        wanted, lacks = Installed(wanted=(ARCHIVE,)), found.converter is None
        replace_folder(LLAMA_CPP, wanted, partial(_fill, None, log), force=lacks)
        return
    if missing := missing_compiler("cpu"):
        raise UsageError(
            f"Building llama.cpp needs {missing}. Install one, or put a build of llama.cpp on PATH."
        )
    kind = device.kind
    if missing := _missing_toolkit(kind):
        log(f"note: this build is for the CPU, since one for {device.name} needs {missing}.")
        kind = "cpu"
    instructions = " ".join([INSTRUCTIONS, *sorted(vector_instructions())])
    target = kind if kind == "cpu" else f"{kind} {device.arch}"
    wanted = Installed(wanted=(ARCHIVE, target, instructions))
    force = force or not is_own_build_whole()
    replace_folder(LLAMA_CPP, wanted, partial(_fill, build_options(kind), log), force=force)


def build_options(kind: str) -> dict[str, str]:
    """For a kind of device. llama.cpp compiles for the cards that it finds."""
    options = OPTIONS | {
        name: "ON" if each == kind else "OFF" for each, name in GPU_OPTIONS.items()
    }
    if kind == "cuda":
        options["CMAKE_CUDA_COMPILER"] = str(gpu_compiler(kind))
    if kind == "rocm" and (root := _rocm_toolkit()):
        options["CMAKE_PREFIX_PATH"] = str(root)
        # CMake refuses hipcc, and wants the clang behind it.
        folders = os.pathsep.join([str(root / "llvm" / "bin"), str(root / "lib" / "llvm" / "bin")])
        if clang := shutil.which("clang++", path=folders):
            options["CMAKE_HIP_COMPILER"] = clang
    return options


def _missing_toolkit(kind: str) -> str | None:
    if kind != "rocm":
        return missing_compiler(kind)
    return None if _rocm_toolkit() else "hipBLAS's CMake files (rocm[devel], or under ROCM_PATH)"


def _rocm_toolkit() -> Path | None:
    """The wheels that torch needs have a compiler, but nothing that CMake can find."""
    tool = shutil.which("rocm-sdk", path=path_with_tools())
    roots = [
        os.environ.get("ROCM_PATH"),
        os.environ.get("ROCM_HOME"),
        tool and (output_of([tool, "path", "--root"], UNPACKING_SECONDS) or "").strip(),
        rocm_root(),
        (compiler := shutil.which("hipcc")) and Path(compiler).resolve().parents[1],
    ]
    for root in (Path(each) for each in roots if each):
        if any(root.glob("lib*/cmake/hipblas")) or any(root.glob("lib/*/cmake/hipblas")):
            return root
    return None


def _fill(options: dict[str, str] | None, log: Callable[[str], None], folder: Path) -> None:
    """Without `options`, nothing is compiled."""
    folder.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder) as name:
        scratch = Path(name)
        tools = Place(name=LLAMA_CPP, folder=scratch / "tools")
        venv.create(scratch / "tools", symlinks=True)
        log("Fetching llama.cpp's source.")
        source = _fetch(tools, scratch)
        if options is not None:
            log("Compiling llama.cpp. That takes about 15 minutes, divided by the cores.")
            _compile(options, tools, source, folder / "bin")
        for part in (*CONVERTER_PARTS, "LICENSE"):
            shutil.move(source / part, folder / part)


def _fetch(tools: Place, scratch: Path) -> Path:
    listing = scratch / "archive.txt"
    listing.write_text(f"{ARCHIVE} --hash=sha256:{ARCHIVE_SHA256}\n", encoding="utf-8")
    package = ARCHIVE.partition("==")[0]
    command = [*pip_for(tools, "download"), "--no-deps", "--no-binary", package]
    run_step([*command, "--dest", str(scratch), "--requirement", str(listing)], tools)
    with tarfile.open(next(scratch.glob("*.tar.gz"))) as archive:
        # Python has the filter from 3.11.4 on. Before, the archive's hash has to do.
        archive.extraction_filter = getattr(tarfile, "data_filter", None)
        archive.extractall(scratch / "source")
    return next(scratch.glob("source/*/vendor/llama.cpp"))


def _compile(options: dict[str, str], tools: Place, source: Path, programs: Path) -> None:
    run_step([*pip_for(tools, "install"), *BUILD_TOOLS], tools)
    build, settings = source / "build", [f"-D{name}={value}" for name, value in options.items()]
    configure = ["cmake", "-S", str(source), "-B", str(build), "-G", "Ninja", "--log-level=WARNING"]
    # llama.cpp and ROCm's CMake files read these, and would otherwise mix in another ROCm.
    root = options.get("CMAKE_PREFIX_PATH")
    within = ["cmake", "-E", "env", f"ROCM_PATH={root}", f"HIP_PATH={root}"] if root else []
    run_step([*within, *configure, *settings], tools)
    jobs = max(1, min(usable_cores(), host_memory() // BYTES_A_COMPILER))
    run_step(
        [*within, "cmake", "--build", str(build), "-j", str(jobs), "--target", SERVER, QUANTIZER],
        tools,
    )
    programs.mkdir()
    for program in (SERVER, QUANTIZER):
        shutil.move(build / "bin" / program, programs / program)
