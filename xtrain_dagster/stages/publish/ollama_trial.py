"""Whether a model in Ollama gets the gate's prompts, and gives the gate's answers."""

import re
from datetime import date, timedelta

from tokenizers import Tokenizer

from xtrain_dagster.releases.released import Released
from xtrain_dagster.stages.bundle.ollama.derive import TEXTS, conversation
from xtrain_dagster.stages.bundle.ollama.layout import Turns
from xtrain_dagster.stages.bundle.ollama.modelfile import OllamaModel
from xtrain_dagster.stages.data.wording import shared_length
from xtrain_dagster.stages.publish.ollama_api import OllamaApi
from xtrain_dagster.stages.publish.wire import SendError

CHARACTERS_COMPARED = 40
"""Two engines round differently, so long greedy answers can part ways at a near tie."""


def try_model(api: OllamaApi, name: str, release: Released, model: OllamaModel) -> str:
    """Says what was checked. Raises SendError."""
    if any(probe.tools for probe in release.probes.items):
        raise SendError("the gate's prompts offer tools, which Ollama would rewrite")
    tokenizer, system = _tokenizer(release), release.answering.system_prompt

    def prompt_of(turns: Turns) -> str:
        answer = api.post("chat", model=name, messages=turns, _debug_render_only=True)
        if (prompt := answer.get("_debug_info", {}).get("rendered_template")) is None:
            raise SendError("it does not show the prompts that it writes. Upgrade Ollama.")
        if system and turns[0]["role"] != "system":
            turns = [{"role": "system", "content": system}, *turns]
        _require_prompt(prompt, model, turns)
        return prompt

    def answer_to(turns: Turns, most_tokens: int) -> str:
        """With the model's own decoding, since that is a part of what is tried."""
        wanted = len(tokenizer.encode(model.bos + prompt_of(turns), add_special_tokens=False))
        answer = api.post("chat", model=name, messages=turns, options={"num_predict": most_tokens})
        if (read := answer.get("prompt_eval_count")) != wanted:
            raise SendError(f"it reads {read} tokens in a prompt that has {wanted} in the gate")
        message = answer.get("message", {})
        return message.get("thinking", "") + message.get("content", "")

    prompt_of(conversation("SUAU", TEXTS[1]))
    probes, wrong = [each for each in release.probes.items if _is_plain(each.messages)], []
    if not probes:
        answer_to(conversation("U"), 1)
        return "its prompts are the gate's, which left no answers to compare with"
    for probe in probes:
        said = answer_to(probe.messages, probe.max_new_tokens)
        if _opening(said) != _opening(probe.answer):
            wrong.append(f"expected {probe.answer[:80]!r}, got {said[:80]!r}")
    if 2 * len(wrong) >= len(probes):
        note = " (Ollama cannot hold answers to labels)" if release.answering.labels else ""
        raise SendError(
            f"it answers {len(wrong)} of {len(probes)} prompts otherwise than the gate{note}: "
            + wrong[0]
        )
    return f"{len(probes) - len(wrong)} of {len(probes)} evaluation prompts got the gate's answer"


def _is_plain(turns: Turns) -> bool:
    """Without the calls, results and reasoning that Ollama's template is not given."""
    return all(turn.keys() == {"role", "content"} and turn["role"] != "tool" for turn in turns)


def _require_prompt(prompt: str, model: OllamaModel, turns: Turns) -> None:
    days = [date.today() + timedelta(days=n) for n in (0, -1, 1)]  # It has its own time zone.
    try:
        wanted = [model.layout.render(turns, day) for day in days]
    except KeyError:
        raise SendError(
            "the gate's prompts have turns in an order that Ollama cannot keep"
        ) from None
    if prompt not in wanted:
        same = shared_length(prompt, wanted[0])
        raise SendError(
            f"from character {same} of a prompt it writes {prompt[same:][:60]!r}, and the gate "
            f"{wanted[0][same:][:60]!r}"
        )


def _tokenizer(release: Released) -> Tokenizer:
    assert release.weights.folder is not None, "a release's weights are on this machine"
    tokenizer = Tokenizer.from_file(str(release.weights.folder / "tokenizer.json"))
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return tokenizer


def _opening(answer: str) -> str:
    """Unlike the gate, Ollama keeps special tokens in an answer and takes reasoning's tags out."""
    return re.sub(r"\s|<[^<>\s]+>", "", answer)[:CHARACTERS_COMPARED]
