"""Refusing a GGUF file that is not the model it was made from."""

from collections.abc import Iterable, Sequence

from xtrain_dagster.base.device import Device
from xtrain_dagster.base.errors import StageError
from xtrain_dagster.models.config import saved_config
from xtrain_dagster.models.stopping import stop_tokens
from xtrain_dagster.models.tokenizer import load_tokenizer
from xtrain_dagster.models.weights import GGUF, Weights
from xtrain_dagster.recipe.schema import Model
from xtrain_dagster.stages.data.row import Row
from xtrain_dagster.stages.quantize.gguf import stored_faults
from xtrain_dagster.stages.quantize.gguf.file import GgufFile
from xtrain_dagster.stages.quantize.gguf.metadata import template_defaults, wanted_metadata
from xtrain_dagster.stages.quantize.gguf.served_faults import Served
from xtrain_dagster.stages.quantize.gguf.server import NoStartError, serving

UNTIDY = (
    "llama-server splits {} of {} sampled prompts into other tokens than training did, because of "
    "white space at an end of a message, or an accent apart from its letter. Have clients trim "
    "their text and send it as NFC."
)


def prove_export(
    weights: Weights, model: Model, rows: Sequence[Row], device: Device, *, chat: bool = True
) -> list[str]:
    """Against the config and tokenizer beside it, and on some training `rows`. Gives notices."""
    assert weights.folder is not None, "an export is a folder"
    tokenizer, file = load_tokenizer(weights, model), GgufFile(weights.folder / GGUF)
    stops = stop_tokens(weights, tokenizer)
    _refuse(
        stored_faults.vocabulary_faults(file, tokenizer),
        stored_faults.prompt_faults(file, wanted_metadata(tokenizer, stops, chat=chat)),
        stored_faults.position_faults(file, saved_config(weights.folder)),
        stored_faults.number_faults(file),
    )
    variables = template_defaults(tokenizer) | model.chat_template_kwargs
    try:
        with serving(weights.folder, variables, device) as post:
            served = Served(post, tokenizer, model.chat_template_kwargs, chat)
            _refuse(served.stop_faults(stops, rows), served.prompt_faults(rows))
            untidy = served.untidy_prompts(rows)
    except NoStartError as error:
        raise _refusal(f"llama-server does not start on it: {error}") from None
    return [UNTIDY.format(untidy, len(rows))] if untidy else []


def _refuse(*kinds: Iterable[str]) -> None:
    if faults := [fault for kind in kinds for fault in kind]:
        raise _refusal("; ".join(faults))


def _refusal(cause: str) -> StageError:
    return StageError(
        f"quantize: the GGUF export is refused, because {cause}. Try a newer llama.cpp. To release "
        "the trained weights as they are, set quantize.enabled: false and remove any serve.backend."
    )
