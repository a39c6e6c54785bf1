"""A chat request's turns, tools and template variables, as the release's template will get them."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path

from jinja2 import Environment

from xtrain_dagster.apps.serving.errors import RequestError
from xtrain_dagster.apps.serving.parameters import (
    FALLBACK,
    LABELS,
    LLAMA,
    SGLANG,
    VLLM,
    unsupported,
)
from xtrain_dagster.inference.openai_messages import (
    TEXT_PARTS,
    BadRequestError,
    media_in,
    scored_messages,
    scored_tools,
)
from xtrain_dagster.inference.process import Json
from xtrain_dagster.releases.released import Released

SYSTEM_ROLES = ("system", "developer")
TOOL_FIELDS = ("tools", "tool_choice", "parallel_tool_calls")
TEMPLATE_FIELDS = ("chat_template_kwargs", "reasoning_effort")
READ_MEDIA = (VLLM, SGLANG, FALLBACK)
READ_CALLS_BY_PARSER = (LLAMA, VLLM, SGLANG)
MEDIA_PARTS = ("image_url", "video_url", "audio_url")
# A template reads these, but they are no settings of it. The last three are transformers' own.
NOT_VARIABLES = (
    *("messages", "tools", "documents", "add_generation_prompt", "bos_token", "eos_token"),
    *("chat_template", "continue_final_message", "tokenize"),
)


@contextmanager
def reading(param: str) -> Iterator[None]:
    try:
        yield
    except BadRequestError as error:
        raise RequestError(str(error), param, code="invalid_value") from None


def served_messages(given: list[Json], system_prompt: str | None, engine: str) -> list[Json]:
    """Still in OpenAI's form, but with text as the gate would have it, and the system prompt."""
    with reading("messages"):
        turns = [_served_turn(turn, engine) for turn in given]
    if system_prompt and not any(turn["role"] == "system" for turn in turns):
        turns.insert(0, {"role": "system", "content": system_prompt})
    if all(turn["role"] == "system" for turn in turns):
        raise RequestError("There is no turn to answer.", "messages", code="invalid_value")
    return [turn for turn in turns if turn["role"] != "system" or turn["content"]]


def _served_turn(given: Json, engine: str) -> Json:
    if unread := [name for name in ("audio", "function_call") if given.get(name)]:
        raise BadRequestError(f"A turn's {unread[0]} would not reach the model.")
    if media_in([given]) and engine in READ_MEDIA and given.get("role") not in SYSTEM_ROLES:
        scored_messages([given | {"content": ""}])
        return given | {"content": [*map(_served_part, given["content"])]}
    (turn,) = scored_messages([given])
    # A server reads a call's arguments itself, and each has its own name for the reasoning.
    return turn | {name: given[name] for name in ("tool_calls", "reasoning") if given.get(name)}


def _served_part(part: Json) -> Json:
    """A server would open any other address, and any other kind of part, as one of its files."""
    kind = part.get("type")
    if kind in TEXT_PARTS:
        return {"type": "text", "text": part.get("text")}
    if kind == "input_image":
        kind, part = "image_url", {"type": "image_url", "image_url": {"url": part.get("image_url")}}
    if kind == "input_audio":
        return part
    if kind not in MEDIA_PARTS:
        raise BadRequestError(f"A part of the type {kind!r:.80} would not reach the model.")
    url = part[kind].get("url") if isinstance(part.get(kind), dict) else part.get(kind)
    if not isinstance(url, str) or not url.startswith(("data:", "https://", "http://")):
        raise BadRequestError(f"{kind} must be a data: or http(s) address.")
    return part


def without_media(turn: Json) -> Json:
    """A served turn, with only the type of each image, sound or video."""
    if not isinstance(parts := turn["content"], list):
        return turn
    texts = (part["text"] if part["type"] == "text" else f"[{part['type']}]" for part in parts)
    return turn | {"content": "\n".join(map(str, texts))}


def tool_fields(body: Json, release: Released, engine: str, names: Collection[str]) -> Json:
    """What becomes of the TOOL_FIELDS. `names` are the template's."""
    with reading("tools"):
        tools = scored_tools(body.get("tools"))
    offered = [_name_of(tool["function"], "tools") for tool in tools]
    choice = body.get("tool_choice", "auto")
    if choice == "none" or (choice == "auto" and not tools):
        return {}
    if engine in (FALLBACK, LABELS) and choice != "auto":
        raise unsupported("tool_choice", engine, 'Send "auto" or "none".')
    if not tools:
        raise RequestError("It needs tools.", "tool_choice", code="invalid_value")
    advice = 'Leave them out, or send tool_choice "none".'
    if engine == LABELS and not any(probe.tools for probe in release.probes.items):
        raise unsupported("tools", engine, advice)
    if engine not in (FALLBACK, LABELS) and "tools" not in names:  # Those two fill the gap.
        reason = f"This release's chat template cannot show them. {advice}"
        raise RequestError(reason, "tools", code="unsupported_value")
    if release.bundle.serve.tool_call_parser == "none" and engine in READ_CALLS_BY_PARSER:
        _refuse_without_parser(body, engine)
    if isinstance(choice, dict):
        name = _name_of(choice.get("function", choice), "tool_choice")
        if name not in offered:
            raise RequestError(
                f"No tool is named {name!r:.80}.", "tool_choice", code="invalid_value"
            )
        choice = {"type": "function", "function": {"name": name}}
        if engine == LLAMA:  # It would take a named tool for "auto".
            tools, choice = [tools[offered.index(name)]], "required"
    if engine == FALLBACK and body.get("parallel_tool_calls") is False:
        raise unsupported("parallel_tool_calls", engine, "Leave it out.")
    given = {name: body[name] for name in TOOL_FIELDS if name in body}
    return given | {"tools": tools, "tool_choice": choice}


def _refuse_without_parser(body: Json, engine: str) -> None:
    """SGLang can force a call without one, by a schema of its own."""
    reason = "It needs a serve.tool_call_parser, and this release has none. Leave it out."
    is_forced = body.get("tool_choice", "auto") != "auto"
    if is_forced and engine != SGLANG:
        raise RequestError(reason, "tool_choice", code="unsupported_value")
    if not is_forced and body.get("parallel_tool_calls") is False:
        raise RequestError(reason, "parallel_tool_calls", code="unsupported_value")


def _name_of(function: object, param: str) -> str:
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise RequestError("A function needs a name.", param, code="invalid_value")
    name: str = function["name"]
    return name


def template_fields(body: Json, release: Released, engine: str, names: Collection[str]) -> Json:
    """What becomes of the TEMPLATE_FIELDS. `names` are the template's."""
    own = release.bundle.chat_template_kwargs
    reasons = release.bundle.serve.reasoning_parser != "none"
    asked = [
        ("chat_template_kwargs", *each) for each in body.get("chat_template_kwargs", {}).items()
    ]
    if (effort := body.get("reasoning_effort")) == "none":
        asked.append(("reasoning_effort", "enable_thinking", False))
    elif effort is not None:
        asked.append(("reasoning_effort", "reasoning_effort", effort))
    variables = {}
    for param, name, value in asked:
        is_off_already = (name, value) == ("enable_thinking", False) and not reasons
        if (name in own and own[name] == value) or (is_off_already and name not in names):
            continue
        if name not in names or name in NOT_VARIABLES:
            reason = f"This release's chat template has no setting {name!r:.80}. Leave it out."
            raise RequestError(reason, param, code="unsupported_value")
        if engine == LABELS:
            raise unsupported(param, engine, "Leave it out.")
        variables[name] = value
    fields: Json = {"chat_template_kwargs": variables} if variables else {}
    if "reasoning_effort" in variables:  # vLLM renders gpt-oss's prompts without the template.
        fields["reasoning_effort"] = variables["reasoning_effort"]
    return fields


def template_names(folder: Path) -> frozenset[str]:
    """Those in the code of a release's chat templates, and so all the variables that they read."""
    files = [*folder.glob("chat_template.jinja"), *folder.glob("additional_chat_templates/*.jinja")]
    tokens = (token for file in files for token in Environment().lex(file.read_text("utf-8")))
    return frozenset(text for _, kind, text in tokens if kind == "name")
