"""Finding llama.cpp: a build that the user names, the one that xtrain made, or one on PATH."""

import os
import re
import shutil
import subprocess
from functools import cache
from pathlib import Path

from xtrain_dagster.base.errors import UsageError
from xtrain_dagster.base.hashing import hash_file, hash_value
from xtrain_dagster.base.processes import run_captured
from xtrain_dagster.base.record import Record
from xtrain_dagster.programs.places import folder_of, read_installed, setting_of
from xtrain_dagster.programs.table import LLAMA_CPP

INSTALL = f"xtrain backend install {LLAMA_CPP}"
SERVER, QUANTIZER, CONVERTER = "llama-server", "llama-quantize", "convert_hf_to_gguf.py"
CONVERTER_PARTS = (CONVERTER, "conversion", "gguf-py")
OLDEST_BUILD = 9222
"""The oldest that has been tested."""
UNCOUNTED_BUILDS = (0, 1)
"""What a build calls itself that was made without the repository's history, as conda-forge's."""
NEEDED_FLAGS = (
    *("--cache-ram", "--fit", "--jinja", "--no-cache-idle-slots", "--no-kv-unified", "--no-ui"),
    *("--no-prefill-assistant", "--offline", "--skip-chat-parsing", "--swa-full"),
)
INSTRUCTIONS = "instructions:"
VECTOR_FLAGS = ("amx", "asimd", "avx", "bf16", "bmi", "f16c", "fma", "i8mm", "sse", "sve")
ANSWER_SECONDS = 60


class LlamaCpp(Record):
    server: Path
    quantizer: Path
    converter: Path | None
    """Serving needs none, and few packages of llama.cpp have one."""
    version: str

    @property
    def converter_digest(self) -> str:
        assert self.converter is not None, "require_llama_cpp has checked that"
        modules = sorted(self.converter.with_name("conversion").glob("*.py"))
        return hash_value([hash_file(path) for path in (self.converter, *modules)])


def require_llama_cpp(needed_by: str, *, converts: bool = False) -> LlamaCpp:
    try:
        found = _find()
    except UsageError as error:
        remedy = f"Mend {setting_of(LLAMA_CPP)}, or unset it and run" if _named() else "Run"
        raise UsageError(f"{needed_by} needs llama.cpp: {error}. {remedy}: {INSTALL}") from None
    if converts and found.converter is None:
        raise UsageError(
            f"{needed_by} needs llama.cpp's converter, and {found.server} came without it. "
            f"To add just that, run: {INSTALL}"
        )
    return found


def find_llama_cpp(*, converts: bool = False) -> LlamaCpp | None:
    try:
        return require_llama_cpp(LLAMA_CPP, converts=converts)
    except UsageError:
        return None


def is_present() -> bool:
    """Whether there is one at all, usable or not."""
    return bool(_named() or folder_of(LLAMA_CPP).exists() or shutil.which(SERVER))


def newer_build() -> str:
    """Advice, to end a sentence."""
    first = f"unset {setting_of(LLAMA_CPP)} and " if _named() else ""
    return f"{first}build a newer llama.cpp with `{INSTALL} --force`"


def is_own_build_whole() -> bool:
    try:
        return _in_folder(folder_of(LLAMA_CPP) / "bin").converter is not None
    except UsageError:
        return False


def _on_path() -> LlamaCpp:
    if (server := shutil.which(SERVER)) is None:
        raise UsageError("it is not installed")
    return _in_folder(Path(server).resolve().parent)


def vector_instructions() -> set[str]:
    """This CPU's, where Linux lists them."""
    listing = Path("/proc/cpuinfo")
    text = listing.read_text(encoding="utf-8") if listing.exists() else ""
    line = re.search(r"^(?:flags|Features)\s*:(.*)", text, re.M)
    return {flag for flag in line[1].split() if flag.startswith(VECTOR_FLAGS)} if line else set()


def _named() -> str:
    return os.environ.get(setting_of(LLAMA_CPP), "").strip()


def _find() -> LlamaCpp:
    if chosen := _named():
        folder = Path(chosen).expanduser().absolute()
        return _in_folder(folder / "bin" if (folder / "bin" / SERVER).exists() else folder)
    own = folder_of(LLAMA_CPP)
    installed = read_installed(own)
    if installed is None or not (own / "bin" / SERVER).exists():
        return _on_path()
    # A home may be shared by several machines, and the program would die of a signal on this one.
    used = next((each for each in installed.wanted if each.startswith(INSTRUCTIONS)), "")
    if lacking := {*used.split()[1:]} - vector_instructions():
        raise UsageError(f"{own} was built for another CPU, and this one lacks {min(lacking)}")
    return _in_folder(own / "bin")


def _in_folder(folder: Path) -> LlamaCpp:
    server, quantizer = folder / SERVER, folder / QUANTIZER
    for program in (server, quantizer):
        if not program.is_file():
            raise UsageError(f"{folder} has no {program.name}")
    # Homebrew puts it beside the programs, and a checkout has it above build/bin.
    places = [folder, *folder.parents[:2]]
    if read_installed(folder_of(LLAMA_CPP)):
        places.append(folder_of(LLAMA_CPP))
    converter = next((each / CONVERTER for each in places if _has_converter(each)), None)
    version = _version(server, server.stat().st_mtime_ns)
    return LlamaCpp(server=server, quantizer=quantizer, converter=converter, version=version)


def _has_converter(folder: Path) -> bool:
    """Some packages ship the script without its modules, and older ones have another layout."""
    return (folder / CONVERTER).is_file() and (folder / "conversion" / "__init__.py").is_file()


@cache
def _version(server: Path, _changed_at: int) -> str:
    """Refuses one that is too old."""
    said = _says(server, "--version")
    if (line := re.search(r"^version: (.*)", said, re.M)) is None:
        raise UsageError(f"{server} does not run")
    number = re.search(r"^\d+(?= )|(?<=build )\d+", line[1])
    if number and int(number[0]) not in UNCOUNTED_BUILDS and int(number[0]) < OLDEST_BUILD:
        raise UsageError(f"{server} is build {number[0]}, and the oldest usable is {OLDEST_BUILD}")
    flags = set(re.findall(r"--[\w-]+", _says(server, "--help")))
    if lacking := [flag for flag in NEEDED_FLAGS if flag not in flags]:
        raise UsageError(f"{server} is too old to have {lacking[0]}")
    return line[1].strip()


def _says(server: Path, flag: str) -> str:
    try:
        done = run_captured([str(server), flag], ANSWER_SECONDS)
    except (OSError, subprocess.TimeoutExpired):
        return ""
    return done.stdout + done.stderr
