"""A model and training settings that suit the data and fit the device."""

import math
from dataclasses import dataclass

from xtrain_dagster.base.device import Device
from xtrain_dagster.stages.data.row import Kind, Row, dump_row
from xtrain_dagster.stages.train.memory import GIB, device_class

SMALLEST = "HuggingFaceTB/SmolLM2-135M-Instruct"
SMALLEST_WIDTH = 576
USUAL_RATE, HIGHEST_RATE = 2e-4, 1e-3
# The GiB that it needs with an adapter, and for all its weights, with room for long rows.
GPU_MODELS = (
    (38, 180, "Qwen/Qwen3-8B"),
    (22, 110, "Qwen/Qwen3-4B"),
    (15, 46, "Qwen/Qwen3-1.7B"),
    (11, 22, "Qwen/Qwen3-0.6B"),
)
METHODS: dict[Kind, str] = {
    "conversation": "lora",
    # DPO may make the chosen reply less likely too, which the gate would refuse.
    "preference": "orpo",
    "feedback": "kto",
    "prompt": "grpo",
    "text": "cpt",
}
LONGEST = {"cpu": 2048, "gpu": 8192}
PACK = {"cpu": 512, "gpu": 2048}
TEMPLATE_TOKENS = 64
ENOUGH_STEPS = 100
MOST_EPOCHS = 3
EPOCHS_FOR_FACTS = 5
"""A manner of answering is learnt from many rows, and a fact from one."""
WARM_METHODS = ("lora", "qlora", "dora", "full")
"""The supervised ones. Only LoRA's warm start has been measured against a full retrain."""


@dataclass(frozen=True)
class Suggestion:
    seq_len: int
    lr: float
    batch: int
    epochs: int
    steps: int
    """About as many optimizer steps as the run will take."""
    warm_start: bool


def model_for(device: Device, method: str | None, *, below_own_teacher: bool = False) -> str:
    memory = (device.memory_bytes or 0) / GIB if device_class(device) == "gpu" else 0
    if below_own_teacher:  # A student as large as its teacher would save nothing.
        memory = min(memory, max(memory / 2, GPU_MODELS[-1][0]))
    for adapted, full, name in GPU_MODELS:
        if memory >= (full if method == "full" else adapted):
            return name
    return SMALLEST


def adapter_rate(width: int | None) -> float:
    """A step moves a layer's output in proportion to its width, so a narrow model needs more."""
    rate = HIGHEST_RATE * SMALLEST_WIDTH / width if width else USUAL_RATE
    return round(min(max(rate, USUAL_RATE), HIGHEST_RATE), 4)


def choose(
    rows: list[Row],
    total: int,
    method: str,
    model: str,
    device: Device,
    tokens: int,
    context: int | None,
    width: int | None,
    *,
    facts: bool = False,
) -> Suggestion:
    """`tokens` is the measured length of a long row, and `context` the most the model takes.

    `width` is the language model's hidden size. With `facts`, the rows are to be learnt by heart.
    """
    # No tokenizer makes more tokens than there are bytes, and an unused limit costs nothing.
    sizes = sorted(len(dump_row(row).encode()) for row in rows)
    needed = max(sizes[int(0.99 * (len(sizes) - 1))], tokens) + TEMPLATE_TOKENS
    seq_len = min(2 ** math.ceil(math.log2(needed)), LONGEST[device_class(device)])
    units, batch = total, 8 if total < 50_000 else 32
    if method == "cpt":
        seq_len, batch = PACK[device_class(device)], 4
        units = math.ceil(total * sum(sizes) / len(sizes) / 4 / seq_len)  # 4 bytes to a token
    seq_len = min(seq_len, context or seq_len)
    per_epoch = max(1, units // batch)
    epochs = min(math.ceil(ENOUGH_STEPS / per_epoch), MOST_EPOCHS)
    # Long answers are soon learned by heart, which the test's loss would show as a worse model.
    if sum(len(turn["content"]) for row in rows for turn in row.messages[-1:]) > 200 * len(rows):
        epochs = min(epochs, 2)
    if rows[0].kind != "conversation":
        epochs = 1
    if facts:
        epochs = EPOCHS_FOR_FACTS
    lr = adapter_rate(SMALLEST_WIDTH if model == SMALLEST else width)
    lr /= {"full": 10, "cpt": 5, "dpo": 10, "kto": 10, "grpo": 10, "gspo": 10}.get(method, 1)
    # With fewer rows a warm start has too few steps to learn from, and a full run is short anyway.
    warm_start = per_epoch >= ENOUGH_STEPS and method in WARM_METHODS and not facts
    return Suggestion(seq_len, lr, batch, epochs, per_epoch * epochs, warm_start)
