"""What the questions of a release's test were made of.

A release does not record which columns its rows had, and these show which of them it cannot have.
"""

from dataclasses import dataclass
from pathlib import Path

from xtrain_dagster.base.errors import StageError, cause_of
from xtrain_dagster.releases.release import Release
from xtrain_dagster.stages.data.eval_sets.accepted import Accepted
from xtrain_dagster.stages.data.eval_sets.test_set import system_prompt_of

BETWEEN_COLUMNS = "\n\n"


@dataclass(frozen=True)
class PromptParts:
    own_system_prompts: bool = False
    history: bool = False
    tools: bool = False
    line_breaks: bool = False
    some_joined: bool = False
    all_joined: bool = False
    """These two: with a blank line, such as stands between the texts of two columns."""


def tested_parts(folder: Path, listing: Release, system_prompt: str | None) -> PromptParts | None:
    if not listing.accepted:
        return None
    path = folder / listing.test_name
    try:
        accepted = Accepted.read(path)
    except (OSError, ValueError) as error:
        raise StageError(f"{path} is damaged: {cause_of(error)}") from None
    items = [item for test in accepted.tests for item in test.items if item.messages]
    if not items:
        return None
    shared = (None, system_prompt, accepted.system_prompt)
    return PromptParts(
        own_system_prompts=any(system_prompt_of(item.messages) not in shared for item in items),
        history=any(turn["role"] == "assistant" for item in items for turn in item.messages),
        tools=any(item.tools for item in items),
        line_breaks=any("\n" in item.prompt.strip() for item in items),
        some_joined=any(BETWEEN_COLUMNS in item.prompt for item in items),
        all_joined=all(BETWEEN_COLUMNS in item.prompt for item in items),
    )
