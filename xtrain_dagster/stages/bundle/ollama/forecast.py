"""Whether a recipe's release can have a Modelfile, told before training and without a tokenizer."""

import json
import re
from datetime import datetime
from pathlib import Path
from typing import Any, NoReturn

from jinja2 import TemplateError
from jinja2.sandbox import ImmutableSandboxedEnvironment

from xtrain_dagster.core.invocation import Invocation
from xtrain_dagster.models.config import read_config
from xtrain_dagster.models.hub import small_files
from xtrain_dagster.stages.bundle.ollama.derive import conversation, derive
from xtrain_dagster.stages.bundle.ollama.layout import NoModelfileError, Turns, require_template_use


def why_no_modelfile(invocation: Invocation) -> str | None:
    """What shows only with the tokenizer, or with a template's fills, is left to the bundle."""
    try:
        require_template_use(str(read_config(invocation.base_model()).get("model_type")))
    except NoModelfileError as error:
        return str(error)
    recipe, folder = invocation.recipe, small_files(invocation.base_model())
    config = _settings(folder / "tokenizer_config.json")
    file = folder / "chat_template.jinja"
    own = file.read_text("utf-8") if file.is_file() else config.get("chat_template")
    if not isinstance(source := recipe.model.chat_template or own, str):
        return None
    tokens = {
        name: token.get("content") if isinstance(token, dict) else token
        for name, token in config.items()
        if name.endswith("_token") and token
    }
    variables = {"add_generation_prompt": True, **tokens, **recipe.model.chat_template_kwargs}
    return _obstacle(source, variables, recipe.data.system_prompt)


def _obstacle(source: str, variables: dict[str, Any], system_prompt: str | None) -> str | None:
    # As transformers sets it up, which takes seconds to import. `generation` is a block of its own.
    source = re.sub(r"(\{%[-+]?\s*(?:end)?)generation\b", r"\1with", source)
    jinja = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    jinja.globals |= {"raise_exception": _refuse, "strftime_now": datetime.now().strftime}
    compiled = {}

    def render(turns: Turns, prelude: str) -> str:
        try:
            if prelude not in compiled:
                compiled[prelude] = jinja.from_string(prelude + source)
            return compiled[prelude].render(messages=turns, tools=None, **variables)
        except (TemplateError, TypeError, ValueError, LookupError):
            return ""

    def shows(shape: str) -> bool:
        turns = conversation(shape)
        return all(turn["content"] in render(turns, "") for turn in turns)

    try:
        if shows("U"):
            derive(render, system_prompt, with_system=shows("SU"))
    except NoModelfileError as error:
        return str(error)
    return None


def _refuse(message: str) -> NoReturn:
    raise TemplateError(message)


def _settings(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes()))
    except (OSError, ValueError, TypeError):  # Loading the tokenizer says what is wrong with it.
        return {}
