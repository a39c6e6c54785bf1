"""Captures as a server leaves them."""

from datetime import UTC, datetime, timedelta
from itertools import count

from xtrain_dagster.base.home import Home
from xtrain_dagster.traffic.captures import Capture, Captures

_numbers = count()


def capture(prompt, answer="tool", *, days_ago=0, system=None, **fields):
    turns = [{"role": "system", "content": system}] if system else []
    defaults = {"id": f"chatcmpl-{next(_numbers)}", "release": 1}
    return Capture(
        at=datetime.now(UTC) - timedelta(days=days_ago),
        route="/v1/chat/completions",
        messages=(*turns, {"role": "user", "content": prompt}),
        answer={"role": "assistant", "content": answer},
        seconds=0.1,
        **defaults | fields,
    )


def captured(captures, recipe="tiny"):
    captures = [*captures]
    Captures(Home.from_environment(), recipe).add(captures)
    return captures


def holders_of(text):
    """The files of the home that have the text, by their paths in it."""
    root = Home.from_environment().root
    files = (path for path in root.rglob("*") if path.is_file())
    return sorted(str(p.relative_to(root)) for p in files if text.encode() in p.read_bytes())
