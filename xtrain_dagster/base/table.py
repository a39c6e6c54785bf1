"""The one form of a table of plug-ins: stages, sources, methods, destinations and the rest."""

from collections.abc import Iterator, Mapping
from pkgutil import resolve_name
from typing import TypeVar

T = TypeVar("T")


class Table(Mapping[str, T]):
    """Each line is `name: "module"` or `name: "module:attribute"`, relative to `package`.

    A plug-in is imported when it is looked up, so naming one loads none of its libraries.
    """

    def __init__(self, package: str | None, lines: Mapping[str, str]) -> None:
        self.package, self.lines = package, lines

    def __getitem__(self, name: str) -> T:
        place = self.lines[name]
        # Without a colon, resolve_name would hide a module's ImportError.
        return resolve_name(f"{self.package}.{place}" + ("" if ":" in place else ":"))

    def __contains__(self, name: object) -> bool:
        return name in self.lines

    def __iter__(self) -> Iterator[str]:
        return iter(self.lines)

    def __len__(self) -> int:
        return len(self.lines)
