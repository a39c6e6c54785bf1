"""Changes to a recipe for one run: `--set a.b=value`, or `overrides` in Dagster's launchpad."""

from collections.abc import Iterable, Mapping
from typing import Any

from xtrain_dagster.base.errors import UsageError
from xtrain_dagster.base.redaction import without_secrets
from xtrain_dagster.recipe.document import parse


def parse_assignments(assignments: Iterable[str]) -> dict[str, str]:
    pairs = {}
    for assignment in assignments:
        name, equals, value = assignment.partition("=")
        if not equals or not name.strip():
            raise UsageError(f"--set {assignment}: expected a.b=value, as in serve.port=8001.")
        pairs[name.strip()] = value
    return pairs


def refuse_secrets(overrides: Mapping[str, object]) -> None:
    """Dagster keeps each run's overrides, and shows them in its UI."""
    for name, value in overrides.items():
        content: Any = apply_overrides({}, {name: value})
        if without_secrets(content) != content:
            raise UsageError(
                f"override {name}: it may hold a secret, and the run's history would keep it. "
                "Put a variable in the environment, which workers inherit, and an address in "
                "the recipe's file."
            )


def apply_overrides(content: object, overrides: Mapping[str, object]) -> object:
    """Set each dotted name. A value given as text is read as YAML, as it would be in the file."""
    for name, value in overrides.items():
        parsed = parse(value, f"override {name}").content if isinstance(value, str) else value
        content = with_value(content, name.split("."), parsed, name)
    return content


def with_value(node: object, path: list[str], value: object, name: str) -> object:
    """A changed copy, since YAML aliases share their nodes."""
    if not path:
        return value
    head, *rest = path
    if isinstance(node, list):
        if not head.isdecimal() or int(head) >= len(node):
            raise UsageError(f"override {name}: the list has no item {head}. They count from 0.")
        index = int(head)
        return [*node[:index], with_value(node[index], rest, value, name), *node[index + 1 :]]
    section = node if isinstance(node, dict) else {}
    return {**section, head: with_value(section.get(head), rest, value, name)}
