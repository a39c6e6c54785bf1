"""Files, folders and globs, on disk or in a bucket."""

import glob
import os
import re
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path
from stat import S_ISDIR, S_ISREG

from xtrain_dagster.base.errors import TransientError, UsageError
from xtrain_dagster.base.numbers import first_few
from xtrain_dagster.core.invocation import Invocation
from xtrain_dagster.recipe.data import Source
from xtrain_dagster.recipe.load import RecipeFile
from xtrain_dagster.stages.data.readers.record import Hints, Records
from xtrain_dagster.stages.data.readers.suffixes import (
    DOCUMENTS,
    OTHER_DOCUMENTS,
    PROSE,
    READERS,
    is_document,
    is_table,
    type_suffix,
)
from xtrain_dagster.stages.data.sources import bucket, urls
from xtrain_dagster.stages.data.sources.pinned import Found, Listing, SourceFile, Wanted
from xtrain_dagster.stages.data.sources.slices import require_one_file, sliced
from xtrain_dagster.store.store import Store

FIELDS = ("path", "split", "window_days", "sample_by")
HALF_WRITTEN = (".tmp", ".part", ".partial", ".crdownload", "~")
# What `datasets` saves beside its Arrow files.
BOOKKEEPING = ("dataset_info.json", "dataset_infos.json", "dataset_dict.json", "state.json")
TEST_SET = re.compile(r"(^|[^a-z])(test|val|valid|validation|eval)([^a-z]|$)")
# Suffixes that say that a broken link led to neither rows nor a folder.
OTHER_FILES = (
    *(".log", ".out", ".err", ".lock", ".pid", ".sock", ".swp", ".crc", ".md5", ".sha256"),
    *(".py", ".ipynb", ".sh", ".sql", ".yaml", ".yml", ".toml", ".ini", ".cfg", ".xml", ".html"),
    *(".pdf", ".docx", ".pptx", ".png", ".jpg", ".jpeg", ".gif", ".svg", ".mp3", ".mp4", ".wav"),
    *(".zip", ".tar", ".tgz", ".db", ".sqlite", ".pkl", ".npy", ".pt", ".bin", ".safetensors"),
)

Folders = frozenset[Path]
"""The real paths of the folders that a walk is inside, since links may form a loop."""
IsMissed = Callable[[str, bool], bool]
"""Given a broken link's name and whether it may be a folder: could rows have come through it?"""


def pin(spec: Source, field: str, invocation: Invocation, kind: Wanted) -> Listing:
    files, notices = data_files(spec, field, invocation.file, kind)
    tests = [each.name for each in files if TEST_SET.search(each.name.lower())]
    if kind == "documents":
        tests = [*filter(is_table, tests)]
    if tests and len(tests) < len(files) and field.endswith(".path"):
        notices.append(f"{field} includes {first_few(tests)}. If that is a test set, move it out.")
    return Listing(items=with_digests(files, invocation.store), notices=tuple(notices))


def stamp(spec: Source, field: str, file: RecipeFile, kind: Wanted) -> object:
    return [(each.name, each.stamp) for each in data_files(spec, field, file, kind)[0]]


def records(item: SourceFile, spec: Source, hints: Hints, store: Store) -> Records:
    return sliced(hints.split, lambda name: _whole(item, spec, replace(hints, split=name), store))


def _whole(item: SourceFile, spec: Source, hints: Hints, store: Store) -> Records:
    from xtrain_dagster.stages.data.readers.file import read_records

    changed = TransientError(f"{item.location} changed during the run. Run it again.")
    if urls.is_url(item.location):
        with bucket.open_file(item, changed, str(spec.path)) as file:
            yield from read_records(file, item.name, hints)
        return
    try:
        with open(item.location, "rb", buffering=0) as file:
            yield from read_records(file, item.name, hints)
    except FileNotFoundError:
        raise changed from None
    finally:  # Also when max_samples ends the reading early.
        path = Path(item.location)
        if path.exists() and store.digests([path]) != [item.digest]:
            raise changed


def scan(path: str, field: str, file: RecipeFile, is_missed: IsMissed | None = None) -> list[Found]:
    """Every file that the path names, in order of their names, without opening one."""
    if urls.is_url(path):
        found = bucket.scan(path, field)
    else:
        try:
            found = list(_scan_disk(path, field, file, is_missed or _may_hold_rows))
        except OSError as error:
            raise UsageError(f"{field}: cannot read {error.filename}: {error.strerror}.") from None
    visible = [each for each in found if each.chosen or is_visible(each.name)]
    return sorted(visible, key=lambda each: name_order(each.name))


def name_order(name: str) -> tuple[str, str]:
    """Numbers count as numbers, so that export-9 comes before export-10."""
    return re.sub(r"[0-9]+", lambda digits: digits[0].zfill(24), name), name


def is_visible(name: str) -> bool:
    hidden = any(part.startswith((".", "~$", "__MACOSX")) for part in name.split("/"))
    return not hidden and not name.lower().endswith(HALF_WRITTEN)


def is_data(name: str, kind: Wanted) -> bool:
    """Notes beside the rows are not rows, unless the method trains on plain text."""
    suffix, base = type_suffix(name), name.rpartition("/")[2].lower()
    if kind == "documents" and is_document(name):
        return True
    takes_prose = kind == "text" or (kind == "prompts" and suffix == ".txt")
    is_note = suffix in PROSE and (not takes_prose or base.startswith(("readme.", "license.")))
    return suffix in READERS and not is_note and base not in BOOKKEEPING


def data_files(
    spec: Source, field: str, file: RecipeFile, kind: Wanted
) -> tuple[list[Found], list[str]]:
    """The files to read, and a notice of those that are not."""
    files = scan(str(spec.path), field, file, partial(_may_hold_rows, kind=kind))
    data = [each for each in files if each.chosen or is_data(each.name, kind)]
    # Where there is nothing else, read the prose, and let the refusal name its kind.
    data = data or [each for each in files if type_suffix(each.name) in PROSE]
    held = f" It holds {first_few([each.name for each in files])}." if files else ""
    if kind == "documents" and all(is_table(each.name) for each in data):
        types = ", ".join(suffix[1:] for suffix in DOCUMENTS)
        raise UsageError(f"{field}: {urls.bare(str(spec.path))} has no document ({types}).{held}")
    if not data:
        types = ", ".join(suffix[1:] for suffix in READERS)
        raise UsageError(f"{field}: {urls.bare(str(spec.path))} has no data file ({types}).{held}")
    read = {each.name for each in data}
    others = [each.name for each in files if each.name not in read]
    data = recent(data, spec, field)
    require_one_file(spec, field, len(data))
    return data, not_read(others, field, kind)


def not_read(names: list[str], field: str, kind: Wanted) -> list[str]:
    if not names:
        return []
    if kind != "documents":
        what = "rows or prompts" if kind == "prompts" else f"{kind} data"
        return [f"{field}: not read, because they are not {what}: {first_few(names)}."]
    # Every document that is passed over is named, and only a few of the pictures beside them.
    other = [name for name in names if type_suffix(name) in OTHER_DOCUMENTS]
    rest = [name for name in names if type_suffix(name) not in OTHER_DOCUMENTS]
    notices = []
    if other:
        notices.append(f"{field}: not read until saved as .docx or PDF: {', '.join(other)}.")
    if rest:
        notices.append(f"{field}: not read, because they are no documents: {first_few(rest)}.")
    return notices


def recent(files: list[Found], spec: Source, field: str) -> list[Found]:
    if spec.window_days is None:
        return files
    since = time.time() - spec.window_days * 86400
    if kept := [each for each in files if each.modified is None or each.modified >= since]:
        return kept
    raise UsageError(
        f"{field}: none of the {len(files)} files in {urls.bare(str(spec.path))} was modified in "
        f"the last {spec.window_days:g} days. Add data, or raise window_days."
    )


def with_digests(files: list[Found], store: Store) -> tuple[SourceFile, ...]:
    on_disk = [each.location for each in files if not urls.is_url(each.location)]
    try:
        digests = dict(zip(on_disk, store.digests([*map(Path, on_disk)]), strict=True))
    except OSError as error:
        raise UsageError(f"Cannot read {error.filename}: {error.strerror}.") from None
    return tuple(
        SourceFile(
            name=each.name,
            location=each.location,
            digest=digests.get(each.location, each.stamp),
            bytes=each.bytes,
        )
        for each in files
    )


def _may_hold_rows(name: str, may_be_folder: bool, kind: Wanted = "text") -> bool:
    return may_be_folder or is_data(name, kind)


def _scan_disk(given: str, field: str, file: RecipeFile, is_missed: IsMissed) -> Iterator[Found]:
    path, parts = file.resolve(given), Path(given).expanduser().parts
    fixed = next((n for n, part in enumerate(parts) if glob.has_magic(part)), len(parts))
    # Looked at first, or a folder of that name in the working directory would take its place.
    _require_links(file.path.parent.joinpath(*parts), field)
    if path.is_file():
        yield _found(path, Path(given).name, chosen=True)
        return
    if path.is_dir():
        yield from _Tree(path, field, is_missed).files(path, frozenset())
        return
    for base in (file.path.parent, Path.cwd()):
        tree = _Tree(base.joinpath(*parts[:fixed]), field, is_missed)
        _require_links(tree.root, field)
        if parts[fixed:] and (matches := dict(tree.matches(tree.root, parts[fixed:], frozenset()))):
            yield from {each for match in matches.items() for each in tree.files(*match)}
            return
    what = "matches no file" if glob.has_magic(given) else "does not exist"
    raise UsageError(f"{field}: {given} {what} (looked in {path.parent}). Check the path.")


@dataclass(frozen=True)
class _Tree:
    """`glob` hides broken links and unreadable folders, and goes round a loop of links."""

    root: Path
    field: str
    is_missed: IsMissed

    def matches(
        self, path: Path, pattern: tuple[str, ...], above: Folders
    ) -> Iterator[tuple[Path, Folders]]:
        mode = self._mode(path, as_folder=bool(pattern))
        if mode and not pattern:
            yield path, above
        if not pattern or not S_ISDIR(mode):
            return
        part, rest = pattern[0], pattern[1:]
        if not glob.has_magic(part):
            yield from self.matches(path / part, rest, above)
        elif part != "**":
            for child in _children(path):
                if fnmatchcase(child.name, part):
                    yield from self.matches(child, rest, above)
        elif not rest:
            yield path, above
        elif (real := path.resolve()) not in above:
            yield from self.matches(path, rest, above | {real} if rest[0] != "**" else above)
            for child in _children(path):
                yield from self.matches(child, pattern, above | {real})

    def files(self, path: Path, above: Folders) -> Iterator[Found]:
        mode = self._mode(path, as_folder=False)
        if S_ISREG(mode):
            with suppress(FileNotFoundError):  # An exporter has just renamed it.
                yield _found(path, path.relative_to(self.root).as_posix())
        elif S_ISDIR(mode) and (real := path.resolve()) not in above:
            for child in _children(path):
                yield from self.files(child, above | {real})

    def _mode(self, path: Path, *, as_folder: bool) -> int:
        """0 where nothing is, and for a broken link through which no rows could have come."""
        try:
            return path.stat().st_mode
        except OSError as error:
            if os.path.islink(path):
                name, is_folder = path.relative_to(self.root).as_posix(), _may_be_folder(path)
                is_in_reach = is_visible(name) and (is_folder or not as_folder)
                if is_in_reach and self.is_missed(name, is_folder):
                    raise _broken_link(path, self.field, error) from None
            elif not isinstance(error, FileNotFoundError | NotADirectoryError):
                raise
            return 0


def _children(folder: Path) -> list[Path]:
    return sorted(child for child in folder.iterdir() if not child.name.startswith("."))


def _may_be_folder(link: Path) -> bool:
    """Only the names can tell, and a folder's may hold a dot: v1.2, or Spark's rows.parquet."""
    suffixes = {type_suffix(link.name), type_suffix(os.readlink(link))} - {".parquet"}
    return suffixes.isdisjoint([*READERS, *OTHER_FILES])


def _require_links(path: Path, field: str) -> None:
    for each in (*reversed(path.parents), path):
        if os.path.islink(each):
            try:
                each.stat()
            except OSError as error:
                raise _broken_link(each, field, error) from None


def _broken_link(link: Path, field: str, error: OSError) -> UsageError:
    return UsageError(
        f"{field}: {link} is a link to {os.readlink(link)}, which cannot be reached "
        f"({error.strerror}). Restore or mount what it points to, or remove the link."
    )


def _found(path: Path, name: str, *, chosen: bool = False) -> Found:
    stat = path.stat()
    marks = f"{stat.st_size}:{stat.st_mtime_ns}:{stat.st_ctime_ns}:{stat.st_ino}"
    name = os.fsencode(name).decode(errors="backslashreplace")
    return Found(name, str(path), stat.st_size, stat.st_mtime, marks, chosen)
