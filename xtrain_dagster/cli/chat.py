"""`xtrain chat`."""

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
        str | None, typer.Option(help="The default is the one that the release was tested with.")
    ] = None,
    max_new_tokens: Annotated[int, typer.Option(min=1, help="The longest answer.")] = 256,
) -> None:
    """Talk to a release, on this machine's best device.

    Example: xtrain chat demo "The VPN drops every ten minutes"
    """
    os.environ.setdefault("TQDM_DISABLE", "1")  # Quark would draw a bar into the answer.
    from xtrain_dagster.releases.released import open_release

    released = open_release(release_folder(recipe, release))
    if released.listing.verdict == "ungated":
        say(f"Release {released.listing.number} is ungated: no task or validation set judged it.")

    from xtrain_dagster.runtime import detection
    from xtrain_dagster.runtime.pool import serving_on

    system = released.answering.system_prompt if system is None else system
    with ExitStack() as held:
        device = detection.best_device()
        try:
            held.enter_context(serving_on(device, 1, "xtrain chat", 0, say))
        except TransientError:
            say(f"Every {device.name} is in use, so this chat runs on the CPU.")
            device = detection.cpu()
        # Torch must load after the card is chosen.
        from xtrain_dagster.apps.serving.chat import Chat

        conversation = Chat(released, device, system)
        for turn in [prompt] if prompt is not None else _typed_turns():
            for piece in conversation.reply(turn, max_new_tokens):
                print(plain(piece), end="", flush=True)
            print()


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
