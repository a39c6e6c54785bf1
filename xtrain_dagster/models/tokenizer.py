"""The tokenizer, set up the same way for training, evaluation and serving."""

from transformers import AutoTokenizer, PreTrainedTokenizerBase

from xtrain_dagster.base.errors import UsageError, cause_of
from xtrain_dagster.models.hub import local_folder
from xtrain_dagster.models.weights import Weights
from xtrain_dagster.recipe.schema import Model

CHATML = (
    "{% for message in messages %}"
    "{{ '<|im_start|>' + message.role + '\n' + message.content + '<|im_end|>\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}"
)
CHATML_WITH_EOS = CHATML.replace("'<|im_end|>", "eos_token + '")
"""For a vocabulary without `<|im_end|>`. Spelt out in pieces, it would never stop generation."""


def load_tokenizer(weights: Weights, model: Model) -> PreTrainedTokenizerBase:
    """With the recipe's chat template, or else the model's own, or else ChatML."""
    folder = local_folder(weights, with_tensors=False)
    try:
        tokenizer = AutoTokenizer.from_pretrained(
            folder, trust_remote_code=weights.trust_remote_code
        )
    except (OSError, ValueError) as error:
        cause = cause_of(error)
        raise UsageError(f"Cannot load the tokenizer of {weights.name}: {cause}") from None
    own, wanted = tokenizer.chat_template, model.chat_template
    # A checkpoint's template is the recipe's, after what training put in front of it.
    if wanted and not (isinstance(own, str) and own.endswith(wanted) and own.startswith("{#- For")):
        own = wanted
    has_chatml = tokenizer.eos_token is None or "<|im_end|>" in tokenizer.get_added_vocab()
    tokenizer.chat_template = own or (CHATML if has_chatml else CHATML_WITH_EOS)
    if tokenizer.pad_token is None:
        tokenizer.pad_token = tokenizer.eos_token
    return tokenizer
