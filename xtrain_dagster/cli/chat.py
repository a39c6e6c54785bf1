"""`xtrain chat`."""

import json
import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack
from typing import Annotated

import typer

from xtrain_dagster.base.errors import TransientError
from xtrain_dagster.cli.options import RecipeArgument
from xtrain_dagster.cli.output import plain, say
from xtrain_dagster.cli.releases import ReleaseNumber, release_folder


def chat(
    recipe: RecipeArgument,
    prompt: Annotated[str | None, typer.Argument(help="Answer this and exit.")] = None,
    release: ReleaseNumber = None,
    system: Annotated[
        str | None,
        typer.Option(help='The default is the one that the release was tested with. "" is none.'),
    ] = None,
    max_new_tokens: Annotated[
        int | None, typer.Option(min=1, help="The longest answer. The default is the release's.")
    ] = None,
    as_json: Annotated[
        bool, typer.Option("--json", help="Print one line of JSON for each answer.")
    ] = False,
) -> None:
    """Talk to a release, on this machine's best device.

    Example: xtrain chat demo "The VPN drops every ten minutes"
    """
    os.environ.setdefault("TQDM_DISABLE", "1")  # Quark would draw a bar into the answer.
    from xtrain_dagster.releases.released import open_release

    released = open_release(release_folder(recipe, release))
    if released.listing.verdict == "ungated":
        say(f"Release {released.listing.number} is ungated: no task or validation set judged it.")
    if max_new_tokens and released.answering.labels:
        say("--max-new-tokens does not apply: every answer of this release is a whole label.")

    from xtrain_dagster.runtime import detection
    from xtrain_dagster.runtime.pool import serving_on

    with ExitStack() as held:
        device = detection.best_device()
        try:
            held.enter_context(serving_on(device, 1, "xtrain chat", 0, say))
        except TransientError:
            say(f"Every {device.name} is in use, so this chat runs on the CPU.")
            device = detection.cpu()
        # Torch must load after the card is chosen.
        from xtrain_dagster.apps.serving.chat import open_chat

        conversation = held.enter_context(open_chat(released, device, system, say))
        for turn in [prompt] if prompt is not None else _typed_turns():
            if as_json:
                facts = conversation.reply(turn, max_new_tokens)._asdict()
                line = {"ok": True, "release": released.listing.number, **facts}
                print(json.dumps(line), flush=True)
                continue
            try:
                reply = conversation.reply(turn, max_new_tokens, _show)
            finally:
                _show("\n")
            if reply.confidence is not None:
                say(f"confidence {reply.confidence:.3f}")


def _show(text: str) -> None:
    print(plain(text), end="", flush=True)


def _typed_turns() -> Iterator[str]:
    interactive = sys.stdin.isatty()
    if interactive:
        say("Type a message. Ctrl-D ends the chat.")
    while True:
        try:
            turn = input("> " if interactive else "")
        except EOFError:
            return
        if turn.strip():
            yield turn
