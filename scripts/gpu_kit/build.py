"""Downloads the wheels with which the GPU tests and benchmarks run on a machine with no network."""

import shutil
import subprocess
import sys
import tempfile
import zipfile
from fnmatch import fnmatch
from pathlib import Path

HERE = Path(__file__).resolve().parent
MIB = 2**20
LIMIT_BYTES = 55 * MIB
PLATFORMS = [*(f"manylinux_2_{glibc}_x86_64" for glibc in range(17, 32)), "manylinux2014_x86_64"]
"""llguidance has no wheel for a glibc before 2.31."""
UNUSED = (
    "pandas/tests/*",
    "lm_eval/tasks/*/*",
    "bitsandbytes/libbitsandbytes_cuda1[12]*",
    "bitsandbytes/libbitsandbytes_cuda13[1-9]*",
    "bitsandbytes/libbitsandbytes_rocm*",
    "bitsandbytes/libbitsandbytes_xpu*",
)
"""bitsandbytes keeps its kernels for the CPU and for CUDA 13.0, which torch 2.11 has."""


def download(folder: Path) -> None:
    command = [
        *(sys.executable, "-m", "pip", "download", "--quiet", "--no-deps", "--only-binary=:all:"),
        *("--python-version=3.12", *(f"--platform={name}" for name in PLATFORMS)),
        f"--requirement={HERE / 'wheels.txt'}",
        f"--constraint={HERE.parents[1] / 'constraints.txt'}",
        f"--dest={folder}",
    ]
    if subprocess.run(command).returncode:
        sys.exit("The kit's wheels could not be downloaded. pip's output is above.")


def is_unused(name: str) -> bool:
    return any(fnmatch(name, pattern) for pattern in UNUSED)


def trim(wheel: Path) -> None:
    """Takes the unused files out of a wheel and out of its RECORD, so that it stays valid."""
    trimmed = wheel.with_suffix(".trimmed")
    with zipfile.ZipFile(wheel) as whole:
        kept = [member for member in whole.infolist() if not is_unused(member.filename)]
        if len(kept) == len(whole.infolist()):
            return
        with zipfile.ZipFile(trimmed, "w") as out:
            for member in kept:
                content = whole.read(member)
                if member.filename.endswith(".dist-info/RECORD"):
                    lines = content.decode().splitlines(keepends=True)
                    content = "".join(line for line in lines if not is_unused(line)).encode()
                out.writestr(member, content)
    trimmed.replace(wheel)


def pack(downloaded: Path, kit: Path) -> str:
    """Makes the kit of these wheels. An earlier kit stays unless the new one is small enough."""
    for wheel in list(downloaded.glob("*.whl")):
        trim(wheel)
    sizes = {wheel.name: wheel.stat().st_size for wheel in downloaded.glob("*.whl")}
    size = f"{sum(sizes.values()) / MIB:.1f} MiB"
    if sum(sizes.values()) >= LIMIT_BYTES:
        largest = sorted(sizes, key=sizes.__getitem__, reverse=True)[:3]
        sys.exit(
            f"The kit would take {size}, and must stay under {LIMIT_BYTES / MIB:.0f}. Take a "
            f"package out of {HERE / 'wheels.txt'}. The largest are {', '.join(largest)}."
        )
    kit.mkdir(parents=True, exist_ok=True)
    for old in kit.glob("*.whl"):
        old.unlink()
    for name in sizes:
        shutil.move(downloaded / name, kit / name)
    return f"{kit} holds {len(sizes)} wheels, {size}."


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        download(Path(scratch))
        print(pack(Path(scratch), Path(sys.argv[1])))
