"""Speed of serving and predicting: python -m benchmarks.serving RECIPE BANKING77_CSV

RECIPE has a live GGUF release under XTRAIN_HOME, whose first test is marked by exact match. Each
server has the machine to itself in turn, and gets the same test queries from the same clients.
`xtrain serve` is sent only the user's text. The others are sent the system prompt too.

`--only capture` measures the cost of `serve.capture` alone, on any release, and needs no CSV.
"""

import argparse
import csv
import os
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.serving_capture import capture_cost
from benchmarks.serving_clients import XTRAIN, Load, clients_of
from xtrain_dagster.base.device import usable_cores
from xtrain_dagster.base.processes import python_module
from xtrain_dagster.cli.releases import release_folder
from xtrain_dagster.programs.llama_cpp import require_llama_cpp
from xtrain_dagster.releases.released import Released, open_release
from xtrain_dagster.stages.data.eval_sets.accepted import Accepted
from xtrain_dagster.stages.evaluate.metrics import exact_match


def bare_llama(release: Released, texts: list[str]) -> Load:
    command = [
        str(require_llama_cpp("This benchmark").server),
        "--model",
        str(release.weights.gguf),
    ]
    command += ["--parallel", str(release.bundle.serve.slots), "--threads", str(usable_cores())]
    with clients_of([*command, "--offline"], "bare", release) as clients:
        return clients.ask(texts)


def transformers_serve(release: Released, folder: Path, texts: list[str]) -> Load:
    """On the release's checkpoint, merged in float32."""
    import torch

    from xtrain_dagster.models.standalone import save_standalone
    from xtrain_dagster.models.weights import weights_in
    from xtrain_dagster.pipeline.released_model import ReleasedModel

    listing = release.listing
    trained = weights_in(folder / "checkpoint", "it", listing.checkpoint, listing.base_model)
    with tempfile.TemporaryDirectory() as merged:
        save_standalone(trained, torch.float32, ReleasedModel(release).tokenizer, Path(merged))
        command = python_module("transformers.cli.transformers", "serve", merged)
        command += ["--device", "cpu", "--dtype", "float32"]
        with clients_of(command, merged, release) as clients:
            return clients.ask(texts)


def predict(recipe: str, texts: list[str]) -> Load:
    """The whole command is timed, with its start."""
    with tempfile.TemporaryDirectory() as scratch:
        asked, answered = Path(scratch, "asked.csv"), Path(scratch, "answered.csv")
        with asked.open("w", encoding="utf-8", newline="") as file:
            csv.writer(file).writerows([["text"], *([text] for text in texts)])
        command = [*XTRAIN, "predict", recipe, str(asked), "--input", "text", "-o", str(answered)]
        began = time.perf_counter()
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
        rate = len(texts) / (time.perf_counter() - began)
        return Load(column(answered, "prediction"), rate)


def column(path: Path, name: str) -> list[str]:
    with path.open(encoding="utf-8-sig", newline="") as file:
        return [row[name] for row in csv.DictReader(file)]


def compare(name: str, load: Load, served: Load) -> None:
    pairs = [*zip(load.answers, served.answers, strict=False)]
    print(
        f"{name}: {load.rate:.1f} a second. xtrain serve has {served.rate:.1f}, which is "
        f"{served.rate / load.rate:.2f} times that. Same answers: "
        f"{sum(a == b for a, b in pairs)} of {len(pairs)}",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("recipe")
    parser.add_argument("banking77", type=Path, nargs="?", help="its test.csv")
    parser.add_argument("--only", choices=["capture"])
    parser.add_argument("--rounds", type=int, default=6, help="with and without capture; 0 skips")
    parser.add_argument("--home", help="in place of XTRAIN_HOME")
    parser.add_argument("--requests", type=int, default=450, help="for each load")
    parser.add_argument("--slow-requests", type=int, default=48, help="for transformers; 0 skips")
    parser.add_argument("--rows", type=int, default=3000, help="for predict; 0 skips")
    arguments = parser.parse_args()
    if arguments.home:
        os.environ["XTRAIN_HOME"] = arguments.home
    os.environ.setdefault("TQDM_DISABLE", "1")
    folder = release_folder(arguments.recipe, None)
    release, chance = open_release(folder), random.Random(0)
    if not arguments.only and not (release.weights.gguf and arguments.banking77):
        sys.exit("This takes a live GGUF release and a CSV. Without them, pass --only capture.")
    tests = Accepted.read(folder / release.listing.test_name).tests
    test = next((each for each in tests if each.task.metric == "exact_match"), None)
    if test is None:
        sys.exit(f"No test of {arguments.recipe} is marked by exact match, to take queries from.")
    items = chance.sample(test.items, min(arguments.requests, len(test.items)))
    texts = [item.messages[-1]["content"] for item in items]
    if arguments.rounds:
        capture_cost(arguments.recipe, texts, arguments.rounds)
    if arguments.only:
        return
    rows = chance.sample(column(arguments.banking77, "text"), arguments.rows)

    with clients_of([*XTRAIN, "serve", arguments.recipe], "any", None) as clients:
        served, served_rows = clients.ask(texts), clients.ask(rows[: arguments.requests])
    right = sum(exact_match(said, item) for said, item in zip(served.answers, items, strict=True))
    print(
        f"With only the user's text: {100 * right / len(items):.1f} on {len(items)} queries. The "
        f"gate had {release.listing.scores[test.task.name]:.1f} on {len(test.items)}",
        flush=True,
    )
    compare("llama-server", bare_llama(release, texts), served)
    if slow := texts[: arguments.slow_requests]:
        compare("transformers serve", transformers_serve(release, folder, slow), served)
    if rows:
        compare(f"predict, {len(rows)} rows", predict(arguments.recipe, rows), served_rows)


if __name__ == "__main__":
    main()
