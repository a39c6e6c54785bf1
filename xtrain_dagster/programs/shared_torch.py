"""Giving a new environment this one's torch, be it a ROCm, CUDA or CPU build, with no download."""

from collections.abc import Iterable
from importlib.metadata import Distribution, PackageNotFoundError, distribution
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from xtrain_dagster.base.errors import UsageError
from xtrain_dagster.base.files import link_file

BUILT_FOR_TORCH = ("torch", "torchvision", "torchaudio", "xformers", "flash-attn", "amd-aiter")
"""Compiled against one torch, so PyPI's build may not replace them."""
LARGE = ("numpy", "scipy", "pandas", "pyarrow", "pillow", "bitsandbytes")
"""Linked to save time and disk. pip replaces one that a program needs in another version."""


def link_torch(packages: Path, python: Path) -> list[str]:
    """Hard-link the libraries into `packages`, and return the pins that keep pip off them."""
    linked = _with_requirements((*BUILT_FOR_TORCH, *LARGE))
    for library in linked.values():
        _link(library, packages, python)
    tritons = [name for name in linked if "triton" in name.split("-")]
    if tritons and "triton" not in tritons:
        _declare_triton(linked[tritons[0]].version, packages)
    pinned = [name for name in linked if name in (*BUILT_FOR_TORCH, *tritons)]
    return [f"{name}=={linked[name].version}" for name in pinned]


def requirements_of(library: Distribution, extras: Iterable[str] = ()) -> list[Requirement]:
    """Those that apply on this machine."""
    return [
        each
        for each in map(Requirement, library.requires or ())
        if not each.marker or any(each.marker.evaluate({"extra": e}) for e in ("", *extras))
    ]


def _with_requirements(names: Iterable[str]) -> dict[str, Distribution]:
    found: dict[str, Distribution] = {}
    waiting, seen = [*map(Requirement, names)], set()
    while waiting:
        wanted = waiting.pop()
        name = canonicalize_name(wanted.name)
        if (name, *sorted(wanted.extras)) in seen:
            continue
        seen.add((name, *sorted(wanted.extras)))
        try:
            found[name] = distribution(name)
        except PackageNotFoundError:
            continue
        waiting += requirements_of(found[name], wanted.extras)
    return found


def _link(library: Distribution, packages: Path, python: Path) -> None:
    if not library.files:
        raise UsageError(
            f"{library.name} was installed with no list of its files, so xtrain cannot share it. "
            "Make the environment yourself: see xtrain backend list --help."
        )
    for file in library.files:
        source = Path(str(file.locate()))
        is_script = file.parts[0] == ".." and file.parent.name == "bin"
        target = python.parent / file.name if is_script else packages / file
        if not source.is_file() or target.exists() or (file.parts[0] == ".." and not is_script):
            continue
        target.parent.mkdir(parents=True, exist_ok=True)
        if is_script:
            _copy_script(source, target, python)
        else:
            link_file(source, target)


def _copy_script(source: Path, target: Path, python: Path) -> None:
    """`torchrun` must start the new environment's Python."""
    content = source.read_bytes()
    first, _, rest = content.partition(b"\n")
    is_python = first.startswith(b"#!") and b"python" in first
    target.write_bytes(b"#!" + bytes(python) + b"\n" + rest if is_python else content)
    target.chmod(0o755)


def _declare_triton(version: str, packages: Path) -> None:
    """ROCm's Triton has another name, so pip would write NVIDIA's over it."""
    folder = packages / f"triton-{version}.dist-info"
    folder.mkdir()
    (folder / "METADATA").write_text(
        f"Metadata-Version: 2.1\nName: triton\nVersion: {version}\n", encoding="utf-8"
    )
