"""Tiny tokenizers under the real chat templates that TRL ships."""

from importlib.util import find_spec
from pathlib import Path

from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from transformers import PreTrainedTokenizerFast

TEMPLATES = Path(find_spec("trl").origin).parent / "chat_templates"
CHATML = (None, "<|im_end|>", ["<|im_start|>"])
LLAMA = (
    "<|begin_of_text|>",
    "<|eot_id|>",
    ["<|start_header_id|>", "<|end_header_id|>", "<|eom_id|>", "<|python_tag|>"],
)
GEMMA = ("<bos>", "<eos>", ["<start_of_turn>", "<end_of_turn>"])
# Each template's BOS, EOS and other special tokens.
FAMILIES = {
    "smollm2": CHATML,
    "qwen2_5": CHATML,
    "qwen3": CHATML,
    "llama3": LLAMA,
    "llama3_1": LLAMA,
    "gemma": GEMMA,
    "gemma3": GEMMA,
    "mistral": ("<s>", "</s>", []),
}
# Templates that close their turns in more than one way.
UNUSUAL = {
    "gemma4": ("<bos>", "<eos>", ["<|turn>", "<turn|>", "<|tool_response>", "<tool_response|>"]),
    "gptoss": (None, "<|return|>", ["<|start|>", "<|message|>", "<|end|>", "<|call|>"]),
    "olmo3_instruct": (None, "<|endoftext|>", ["<|im_start|>", "<|im_end|>"]),
}
CORPUS = ["the user and the assistant\n\nsystem model tool One. Two. Three."] * 2


def family_tokenizer(name):
    """Its pad token is its EOS, and it adds BOS by itself where the template does too."""
    bos, eos, others = (FAMILIES | UNUSUAL)[name]
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        special_tokens=[*filter(None, [bos, eos]), *others],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator(CORPUS, trainer)
    if name == "qwen3":
        tokenizer.add_tokens(["<think>", "</think>", "<tool_call>", "</tool_call>"])
    if bos:
        tokenizer.post_processor = processors.TemplateProcessing(
            f"{bos} $A", special_tokens=[(bos, 0)]
        )
    template = (TEMPLATES / f"{name}.jinja").read_text("utf-8")
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer,
        bos_token=bos,
        eos_token=eos,
        pad_token=eos,
        chat_template=template,
    )
