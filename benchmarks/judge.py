"""Measures a judge: its agreement with people's verdicts, and the test by planted answers.

    python benchmarks/judge.py VERDICTS MODEL [--url URL] [--rows N] [--only agreement]

The judge's replies stay in --home, so a run that was stopped goes on where it was.
"""

import argparse
import random
import sys
from pathlib import Path

import yaml

from xtrain_dagster.base.device import Device
from xtrain_dagster.base.errors import XtrainError
from xtrain_dagster.base.home import Home
from xtrain_dagster.core.invocation import Invocation
from xtrain_dagster.recipe.load import load_recipe
from xtrain_dagster.stages.data.eval_sets.items import Item
from xtrain_dagster.stages.evaluate.judging.marking import ask_for_marks, judge_of, requests_for
from xtrain_dagster.stages.evaluate.judging.measuring import agreement, run_trial
from xtrain_dagster.stages.evaluate.judging.people import PersonsVerdict
from xtrain_dagster.stages.evaluate.judging.pins import pin_judge
from xtrain_dagster.stages.evaluate.judging.planted import SAMPLE, sample_of
from xtrain_dagster.stages.evaluate.judging.prompt import request_for
from xtrain_dagster.stages.evaluate.judging.trials import trial_on
from xtrain_dagster.store.store import Store


class Progress:
    def log(self, message: str) -> None:
        print(message, file=sys.stderr)

    def progress(self, done: int, total: int | None, note: str = "") -> None:
        if done % 25 == 0:
            self.log(f"{note}: {done} of {total}")


def invocation_of(options: argparse.Namespace) -> Invocation:
    """Of a recipe that is never run, and only names the judge."""
    judge = {"model": options.model, "verdicts": str(options.verdicts.resolve())}
    if options.url:
        judge |= {"url": options.url, "concurrency": options.concurrency}
    recipe = {
        "meta": {"project": "benchmarks", "run_name": "judge"},
        "model": {"name": options.model},
        "data": {"source": "local", "path": "."},
        "eval": {"suites": [{"name": "answers", "path": "-", "metric": "judge"}], "judge": judge},
    }
    home, path = Home(options.home.resolve()), options.home / "judge.yaml"
    options.home.mkdir(parents=True, exist_ok=True)
    path.write_text(yaml.safe_dump(recipe))
    return Invocation(load_recipe(path), home, Store(home.store), Device(kind="cpu", name="CPU"))


def items_of(verdicts: list[PersonsVerdict]) -> list[Item]:
    """Each question with its first reference, as a suite would have it."""
    return [
        Item(task="", id=str(n), prompt=a.prompt, text="", reference=text, messages=a.messages)
        for n, a in enumerate(each.attempt for each in verdicts)
        for text in a.references[:1]
    ]


def measure(options: argparse.Namespace) -> None:
    invocation = invocation_of(options)
    pin = pin_judge(invocation)
    verdicts = pin.people(invocation)
    with judge_of(pin.model, invocation, Progress()) as judge:
        if options.only != "planted":
            count = min(options.rows or len(verdicts), len(verdicts))
            drawn = random.Random(options.seed).sample(range(len(verdicts)), count)
            some = [verdicts[n] for n in sorted(drawn)]
            if len({each.is_acceptable for each in some}) < 2:
                sys.exit("People gave all of these rows the same verdict. Raise --rows.")
            attempts = [each.attempt for each in some]
            requests = requests_for(pin.model, attempts, None)
            if options.reason_characters:
                requests = [request_for(a, None, options.reason_characters) for a in attempts]
            marks = ask_for_marks(judge, attempts, requests, "People's verdicts")
            found = agreement(some, marks)
            print(f"{options.model} {found}.")
            print(f"It accepted {sum(each.is_acceptable for each in marks)} of {count}.")
            print("That is better than chance." if found.beats_chance else "That may be chance.")
        if options.only != "agreement":
            items = sample_of(items_of(verdicts), options.items)
            result = run_trial(judge, trial_on("planted", None, items, (), None))
            for kind in result.kinds:
                print(f"It {kind}.")
            print("It fails the test." if result.faults else "It passes the test.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("verdicts", type=Path, help="a file as for eval.judge.verdicts")
    parser.add_argument("model", help="its name at --url, or a model that runs here on the CPU")
    parser.add_argument("--url", help="an OpenAI-compatible endpoint")
    parser.add_argument("--concurrency", type=int, default=4, help="requests at once, for --url")
    parser.add_argument("--rows", type=int, help="the agreement on a sample of so many")
    parser.add_argument(
        "--reason-characters",
        type=int,
        help="for the agreement, saves time by ending each reason there, which follows its verdict",
    )
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--items", type=int, default=SAMPLE, help=f"to plant on, up to {SAMPLE}")
    parser.add_argument("--only", choices=("agreement", "planted"))
    parser.add_argument("--home", type=Path, default=Path(".xtrain/judge-benchmark"))
    options = parser.parse_args()
    if not 1 <= options.items <= SAMPLE:
        parser.error(f"--items is from 1 to {SAMPLE}")
    try:
        measure(options)
    except XtrainError as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
