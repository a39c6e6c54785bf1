"""Adding the Modelfile to a GGUF release's bundle."""

from copy import copy
from pathlib import Path

from gguf import Keys

from xtrain_dagster.base.files import write_atomically
from xtrain_dagster.base.hashing import hash_value
from xtrain_dagster.inference.answering import Answering
from xtrain_dagster.inference.command import Bundle
from xtrain_dagster.inference.llama_command import generation_settings
from xtrain_dagster.models.stopping import ASK, stop_tokens
from xtrain_dagster.models.tokenizer import load_tokenizer
from xtrain_dagster.models.weights import GGUF, Weights
from xtrain_dagster.recipe.schema import Model
from xtrain_dagster.stages.bundle.ollama.derive import derive
from xtrain_dagster.stages.bundle.ollama.go_template import Reasoning, go_template, literal
from xtrain_dagster.stages.bundle.ollama.layout import (
    Layout,
    NoModelfileError,
    Turns,
    require_template_use,
)
from xtrain_dagster.stages.bundle.ollama.modelfile import (
    MODELFILE,
    OLLAMA_MODEL,
    OllamaModel,
    can_be_quoted,
)
from xtrain_dagster.stages.data.eval_sets.answers import THINK_END
from xtrain_dagster.stages.data.tokens.template import Template
from xtrain_dagster.stages.data.tokens.thinking import Thinking
from xtrain_dagster.stages.quantize.gguf.file import GgufFile
from xtrain_dagster.stages.quantize.gguf.metadata import LEADING_SPACE, TEMPLATE


def add_modelfile(bundle: Bundle, folder: Path, out: Path) -> tuple[str | None, list[str]]:
    """For the weights in `folder`. Gives a hash of what it wrote, and notices."""
    weights = Weights(
        name=bundle.served_name,
        identity=bundle.served_name,
        folder=folder,
        trust_remote_code=bundle.trust_remote_code,
    )
    tokenizer = load_tokenizer(weights, Model(name=weights.name))
    answering = bundle.answering or Answering()
    file = GgufFile(folder / GGUF)
    if file.value(TEMPLATE).startswith(LEADING_SPACE):
        tokenizer.chat_template = LEADING_SPACE + tokenizer.get_chat_template()
    try:
        require_template_use(file.value(Keys.General.ARCHITECTURE))
        model = ollama_model(
            Template(tokenizer, bundle.chat_template_kwargs),
            answering.system_prompt,
            parameters=_parameters(answering, bundle.serve.max_model_len, folder),
            stops=tuple(tokenizer.convert_ids_to_tokens(stop_tokens(weights, tokenizer))),
            bos=_added_bos(file),
        )
    except NoModelfileError as error:
        return None, [f"The release has no Modelfile for Ollama, because {error}."]
    model.write(out / OLLAMA_MODEL)
    write_atomically(out / MODELFILE, model.as_modelfile())
    return hash_value(model.as_stored()), []


def ollama_model(
    template: Template,
    system_prompt: str | None,
    *,
    parameters: dict[str, int | float],
    stops: tuple[str, ...],
    bos: str,
) -> OllamaModel:
    """Raises NoModelfileError."""

    def render(turns: Turns, prelude: str) -> str:
        changed = copy(template)
        changed.own = prelude + template.own
        return changed.attempt([*map(dict, turns)], generate=True)

    if unquotable := [stop for stop in stops if not can_be_quoted(stop)]:
        raise NoModelfileError(f"a Modelfile cannot spell the stop token {unquotable[0]!r}")
    layout = derive(render, system_prompt).after(bos)
    quoted = system_prompt if can_be_quoted(system_prompt or "") else None
    text = go_template(layout, None if quoted else system_prompt, _reasoning(template, layout))
    return OllamaModel(
        template=text, system=quoted, parameters=parameters, stops=stops, layout=layout, bos=bos
    )


def _reasoning(template: Template, layout: Layout) -> Reasoning | None:
    """For a model that may reason, so that Ollama gives its reasoning apart from its answer."""
    thinking = Thinking(template)
    tags = thinking.opening.strip(), thinking.closing.strip()
    parsed = getattr(template.tokenizer, "response_template", None) or {}
    reasons = THINK_END in template.own or "reasoning_content" in parsed.get("fields", ())
    are_plain = all(tag and "{" not in tag and literal(tag)[1:-1] == tag for tag in tags)
    if not (reasons and are_plain) or thinking.is_off(layout.closing):
        return None
    usual = template.render([ASK], generate=True).partition(ASK["content"])
    without = template.render([ASK], generate=True, enable_thinking=False).partition(ASK["content"])
    return Reasoning(*tags, without[2] if without[0] == usual[0] else layout.closing)


def _parameters(answering: Answering, context: int, folder: Path) -> dict[str, int | float]:
    """Each of Ollama's own defaults would change the gate's answers, or a client's sampling."""
    own = generation_settings(folder).get("repetition_penalty")
    penalty = own if own and not answering.labels else 1
    parameters: dict[str, int | float] = {"temperature": 0, "top_k": 0, "top_p": 1}
    parameters |= {"repeat_penalty": penalty, "num_ctx": context}
    if penalty != 1:
        parameters["repeat_last_n"] = context
    cap = answering.max_new_tokens
    return parameters | {"num_predict": cap + 1 if cap else context}


def _added_bos(file: GgufFile) -> str:
    """An export always says whether there is one."""
    if not file.value(Keys.Tokenizer.ADD_BOS):
        return ""
    return file.value(Keys.Tokenizer.LIST)[file.value(Keys.Tokenizer.BOS_ID)]
