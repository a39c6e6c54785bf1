"""The cost of `serve.capture`, for benchmarks/serving.py.

One server answers every round, and a copy of the recipe turns capture on and off between them. It
has a home of its own, so nothing is added to the recipe's traffic.
"""

import shutil
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import psutil
import yaml

from benchmarks.serving_clients import XTRAIN, Clients, clients_of
from xtrain_dagster.base.files import link_file, write_atomically
from xtrain_dagster.base.home import Home
from xtrain_dagster.recipe.catalog import name_of
from xtrain_dagster.recipe.load import load_recipe
from xtrain_dagster.recipe.recipe_path import recipe_path
from xtrain_dagster.traffic.captures import Captures
from xtrain_dagster.traffic.recent import count_captures


def capture_cost(recipe: str, texts: list[str], rounds: int) -> None:
    own, name = Home.from_environment(), name_of(Path(recipe))
    if not (path := recipe_path(recipe, own)):
        sys.exit(f"The recipe {recipe} is gone.")
    file = load_recipe(path)
    fields = file.recipe.model_dump(
        mode="json", exclude={"publish", "serve"}, exclude_unset=True, by_alias=True
    )
    if (redact := file.recipe.data.redact) and file.resolve(redact.names_model).is_dir():
        fields["data"]["redact"]["names_model"] = str(file.resolve(redact.names_model))
    rates: dict[bool, list[float]] = {False: [], True: []}
    seconds = {False: 0.0, True: 0.0}
    with tempfile.TemporaryDirectory(dir=own.root) as scratch:  # On the disk that captures go to.
        home, copy = Home(Path(scratch)), Path(scratch, f"{name}.yaml")
        shutil.copytree(own.releases / name, home.releases / name, True, copy_function=link_file)
        if own.names_models.is_dir():
            home.names_models.symlink_to(own.names_models)
        write_atomically(copy, yaml.safe_dump(fields))
        command = ["env", f"XTRAIN_HOME={scratch}", *XTRAIN, "serve", str(copy)]
        with clients_of(command, "any", None) as clients:
            clients.ask(texts)  # So that every round finds the engine's caches alike.
            for number in range(rounds):
                for is_on in (True, False) if number % 2 else (False, True):
                    write_atomically(copy, yaml.safe_dump(fields | {"serve": {"capture": is_on}}))
                    _wait_until(clients, lambda facts, on=is_on: ("capture" in facts) == on)
                    before = _cpu_seconds(clients)
                    rates[is_on].append(clients.ask(texts).rate)
                    if is_on:
                        count = len(rates[True]) * len(texts)
                        _wait_until(clients, lambda facts, n=count: facts["capture"]["kept"] == n)
                    seconds[is_on] += _cpu_seconds(clients) - before
        kept = count_captures(Captures(home, name))
    ratios = [on / off for on, off in zip(rates[True], rates[False], strict=True)]
    on, off = (statistics.harmonic_mean(rates[each]) for each in (True, False))
    asked = rounds * len(texts)
    print(
        f"With capture: {on:.1f} a second. Without: {off:.1f}. That is {on / off:.3f} times as "
        f"many, and {min(ratios):.3f} to {max(ratios):.3f} in {rounds} rounds of {len(texts)}. "
        f"The port's CPU time a request: {1000 * seconds[True] / asked:.2f} ms, and "
        f"{1000 * seconds[False] / asked:.2f} without. Captured: {kept} of {asked}",
        flush=True,
    )


def _cpu_seconds(clients: Clients) -> float:
    """Of `xtrain serve` itself, without the model's server."""
    return float(sum(psutil.Process(clients.server).cpu_times()[:2]))


def _wait_until(clients: Clients, holds: Callable[..., bool]) -> None:
    url, deadline = str(clients.client.base_url.join("/health")), time.monotonic() + 120
    while not holds(facts := clients.client.get(url, cast_to=object)):
        if time.monotonic() > deadline:
            sys.exit(f"The server does not capture as it was asked to: {facts}")
        time.sleep(0.05)
