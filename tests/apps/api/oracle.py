"""A checkpoint as transformers and PEFT alone see it."""

from tests.apps.api.bodies import turns


def load(model, adapter=None):
    import torch
    from peft import PeftModel
    from transformers import AutoModelForCausalLM, AutoTokenizer

    loaded = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    loaded = PeftModel.from_pretrained(loaded, adapter) if adapter else loaded
    return loaded, AutoTokenizer.from_pretrained(adapter or model)


def answer_loss(model, tokenizer, rows):
    """The mean over the tokens of all answers."""
    import torch

    total = count = 0
    for row in rows:
        prompt = tokenizer.apply_chat_template(turns(row)[:1], add_generation_prompt=True)
        prompt, answer = prompt["input_ids"], tokenizer.encode(row["completion"] + "<|im_end|>")
        labels = torch.tensor([[-100] * len(prompt) + answer])
        with torch.no_grad():
            total += model(torch.tensor([prompt + answer]), labels=labels).loss.item() * len(answer)
        count += len(answer)
    return total / count
