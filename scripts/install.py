"""Sets up .venv with the tested versions, keeping a ROCm or CUDA torch that is already there."""

import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
PYTHON = ROOT / ".venv" / "bin" / "python"
EXTRAS = "quantize,qlora,s3,billing,k8s,dev"
TORCH = "torch==2.13.0"
"""Not in constraints.txt, where it would replace the GPU build that a machine came with."""

GPU_TORCH = (
    "import torch; "
    "print(torch.__version__ if torch.version.hip or torch.version.cuda else '', torch.__path__[0])"
)


def gpu_torch(python: Path | str) -> tuple[str, Path] | None:
    """The version of this interpreter's torch and the folder it is in, if it is a GPU build."""
    probe = subprocess.run(
        [python, "-c", GPU_TORCH], capture_output=True, text=True, encoding="utf-8"
    )
    version, _, package = probe.stdout.rstrip("\n").rpartition("\n")[2].partition(" ")
    return (version, Path(package).parent) if version else None


def pip_install(*arguments: str) -> None:
    if subprocess.run([PYTHON, "-m", "pip", "install", "--quiet", *arguments], cwd=ROOT).returncode:
        sys.exit("The install failed. pip's output is above.")


def main() -> None:
    if not (3, 11) <= sys.version_info[:2] <= (3, 13):
        sys.exit("AMD Quark needs Python 3.11 to 3.13. Choose one: make PYTHON=python3.12 ...")
    print("Installing into .venv. The first time takes a few minutes.", flush=True)
    if not PYTHON.exists():
        venv.create(ROOT / ".venv", with_pip=True, symlinks=True)
    if not gpu_torch(PYTHON) and (outside := gpu_torch(sys.executable)):
        # --system-site-packages would miss a torch that is itself in a virtual environment,
        # as it is in AMD's images.
        packages = next((ROOT / ".venv").glob("lib/python*/site-packages"))
        (packages / "gpu-torch.pth").write_text(f"{outside[1]}\n", encoding="utf-8")
    if kept := gpu_torch(PYTHON):
        print(f"Keeping torch {kept[0]}.", flush=True)
    else:
        pip_install(TORCH)
    pip_install("--constraint", "constraints.txt", "--editable", f".[{EXTRAS}]")


if __name__ == "__main__":
    main()
