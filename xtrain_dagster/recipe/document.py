"""YAML parsed within limits, remembering the line of every key."""

from dataclasses import dataclass, field

import yaml

from xtrain_dagster.base.errors import UsageError

MAX_BYTES = 1 << 20
MAX_DEPTH = 64

Place = tuple[str | int, ...]


class _Loader(getattr(yaml, "CSafeLoader", yaml.SafeLoader)):  # type: ignore[misc]
    """No field is a date, so what looks like one stays text."""

    yaml_constructors = {
        **yaml.SafeLoader.yaml_constructors,
        "tag:yaml.org,2002:timestamp": yaml.SafeLoader.construct_yaml_str,
    }


@dataclass
class Document:
    content: object = None
    lines: dict[Place, int] = field(default_factory=dict)
    typed: dict[Place, str] = field(default_factory=dict)
    """Each scalar as it was typed, before YAML made a number or a date of it."""
    notices: list[str] = field(default_factory=list)

    def line_of(self, place: Place) -> int | None:
        """The line of this key, or of the nearest enclosing one that the file has."""
        while place and place not in self.lines:
            place = place[:-1]
        return self.lines.get(place)


def parse(text: str, source: str) -> Document:
    document = Document()
    try:
        _check_limits(text, source)
        loader = _Loader(text)
        if (root := loader.get_single_node()) is not None:
            _index(root, (), document, source)
            document.content = loader.construct_document(root)
    except yaml.MarkedYAMLError as error:
        if "nesting depth" in (error.problem or ""):  # The scanner reads ahead of the limit below.
            raise _too_deep(source) from None
        mark = error.problem_mark or error.context_mark
        line = mark.line if mark else 0
        hint = " Indent with spaces, not tabs." if _starts_with_tab(text, line) else ""
        if "\xa0" in text:
            spaced = text.count("\n", 0, text.index("\xa0")) + 1
            hint += f" Line {spaced} has a no-break space, which YAML does not take for a space."
        elif text.lstrip().startswith("```"):
            hint += " Remove the lines of backticks."
        cause = ", ".join(filter(None, [error.context, error.problem]))
        raise UsageError(f"{source}:{line + 1}: not valid YAML: {cause}.{hint}") from None
    except (yaml.YAMLError, ValueError) as error:
        raise UsageError(f"{source}: not valid YAML: {' '.join(str(error).split())}") from None
    return document


def _too_deep(source: str) -> UsageError:
    return UsageError(f"{source}: a recipe may nest {MAX_DEPTH} levels deep.")


def _starts_with_tab(text: str, line: int) -> bool:
    return any(row.lstrip(" ").startswith("\t") for row in text.splitlines()[line : line + 1])


def _check_limits(text: str, source: str) -> None:
    """Add up what aliases expand to from the event stream, without expanding them."""
    total = 0
    anchors: dict[str, int] = {}
    opened: list[tuple[str | None, int]] = []
    for event in yaml.parse(text, Loader=_Loader):
        if isinstance(event, yaml.ScalarEvent):
            total += len(event.value) + 1
            if event.anchor:
                anchors[event.anchor] = len(event.value) + 1
        elif isinstance(event, yaml.CollectionStartEvent):
            opened.append((event.anchor, total))
            total += 1
            if event.anchor:  # An alias to a collection that is still open never ends.
                anchors[event.anchor] = MAX_BYTES
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, start = opened.pop()
            if anchor:
                anchors[anchor] = total - start
        elif isinstance(event, yaml.AliasEvent):
            total += anchors.get(event.anchor or "", 0)
        if total > MAX_BYTES:
            raise UsageError(f"{source}: a recipe may hold 1 MiB, with its aliases expanded.")
        if len(opened) > MAX_DEPTH:
            raise _too_deep(source)


def _index(node: yaml.Node, place: Place, document: Document, source: str) -> None:
    if len(place) > MAX_DEPTH:
        raise _too_deep(source)
    children: list[tuple[str | int, yaml.Node, yaml.Node]]
    if isinstance(node, yaml.SequenceNode):
        children = [(index, item, item) for index, item in enumerate(node.value)]
    elif isinstance(node, yaml.MappingNode):
        children = [(k.value, k, v) for k, v in node.value if isinstance(k, yaml.ScalarNode)]
    else:
        document.typed[place] = node.value
        return
    seen: dict[str | int, int] = {}
    for name, key, value in children:
        here, line = (*place, name), key.start_mark.line + 1
        if name in seen and name != "<<":
            document.notices.append(
                f"{source}:{line}: {'.'.join(map(str, here))} is set twice, "
                f"so the one on line {seen[name]} does not apply."
            )
        document.lines[here] = seen[name] = line
        _index(value, here, document, source)
