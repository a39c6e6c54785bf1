"""A real Ollama's answers against the gate's: python -m benchmarks.ollama RECIPE [--rows N]

Starts Ollama on loopback, and sends it the recipe's live release, which must be GGUF, as
`publish.ollama` does. Each query of the first suite is then asked with only the user's text.
The release's ledger is not written to.
"""

import argparse
import sys
import tempfile
from pathlib import Path

from tests.ollama import running_ollama
from xtrain_dagster.cli.options import open_recipe
from xtrain_dagster.cli.releases import registry_of
from xtrain_dagster.core.stage import Silence
from xtrain_dagster.recipe.release import Ollama, Publish
from xtrain_dagster.releases.release import ACCEPTED
from xtrain_dagster.stages.data.eval_sets.accepted import Accepted
from xtrain_dagster.stages.evaluate.scores import SCORES, ModelScores
from xtrain_dagster.stages.publish.destinations.ollama import OllamaPublisher
from xtrain_dagster.stages.publish.ollama_api import OllamaApi
from xtrain_dagster.stages.publish.publisher import Outgoing

TARGET = 0.98


def gates_answers(outgoing: Outgoing) -> list[tuple[str, str]]:
    """Each query, with what the gate's own engine answered."""
    reports = outgoing.folder / "reports" / outgoing.release.last_gate
    test = next(t for t in Accepted.read(reports / ACCEPTED).tests if t.task.source == "suite")
    answers = ModelScores.read(reports / SCORES).tasks[test.task.name].answers
    queries = [item.messages[-1]["content"] for item in test.items]
    return list(zip(queries, answers, strict=True))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("recipe")
    parser.add_argument("--rows", type=int, help="spread over the suite; by default all")
    arguments = parser.parse_args()
    registry, recipe = registry_of(arguments.recipe), open_recipe(arguments.recipe).recipe
    outgoing = Outgoing.of(registry, registry.usable().number)
    pairs = gates_answers(outgoing)
    count = min(arguments.rows or len(pairs), len(pairs))
    same = 0
    with tempfile.TemporaryDirectory() as folder, running_ollama(Path(folder)) as url:
        publish = Publish(ollama=Ollama(url=url, model="benchmark"), timeout_seconds=300)
        publisher = OllamaPublisher(recipe.model_copy(update={"publish": publish}))
        publisher.look(outgoing, None)
        print(f"Release {outgoing.release.number}: {publisher.send(outgoing, Silence()).answer}")
        api = OllamaApi(url, publish.timeout_seconds)
        for query, wanted in (pairs[n * len(pairs) // count] for n in range(count)):
            turns = [{"role": "user", "content": query}]
            said = api.post("chat", model="benchmark", messages=turns)["message"]["content"]
            if said.strip() == wanted.strip():
                same += 1
            else:
                print(f"{query!r}: the gate said {wanted!r}, and Ollama {said!r}", flush=True)
    print(f"{same} of {count} answers are the gate's: {same / count:.1%}. Target: {TARGET:.0%}.")
    sys.exit(same / count < TARGET)


if __name__ == "__main__":
    main()
