"""A model, training settings and a test that suit the data and fit the device."""

import math
from dataclasses import dataclass

from xtrain_dagster.base.device import Device
from xtrain_dagster.base.errors import UsageError
from xtrain_dagster.stages.data.eval_sets.answers import read_json
from xtrain_dagster.stages.data.row import Kind, Message, Row, dump_row, with_reply
from xtrain_dagster.stages.data.wording import prompt_text
from xtrain_dagster.stages.train.memory import GIB, device_class

SMALLEST = "HuggingFaceTB/SmolLM2-135M-Instruct"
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
FEWEST_PROMPTS = 20
SHARES = (0.2, 0.1, 0.05, 0.02, 0.01, 0.005, 0.002, 0.001)
ENOUGH_ITEMS = 300
SHORT_ANSWER = 40
SHORT_WORDS = 4
ROWS_A_LABEL = 4


@dataclass(frozen=True)
class Suggestion:
    seq_len: int
    lr: float
    batch: int
    epochs: int
    steps: int
    """About as many optimizer steps as the run will take."""


def model_for(device: Device, method: str | None) -> str:
    memory = (device.memory_bytes or 0) / GIB if device_class(device) == "gpu" else 0
    for adapted, full, name in GPU_MODELS:
        if memory >= (full if method == "full" else adapted):
            return name
    return SMALLEST


def choose(rows: list[Row], total: int, method: str, model: str, device: Device) -> Suggestion:
    # No tokenizer makes more tokens than there are bytes, and an unused limit costs nothing.
    sizes = sorted(len(dump_row(row).encode()) for row in rows)
    needed = sizes[int(0.99 * (len(sizes) - 1))] + TEMPLATE_TOKENS
    seq_len = min(2 ** math.ceil(math.log2(needed)), LONGEST[device_class(device)])
    units, batch = total, 8 if total < 50_000 else 32
    if method == "cpt":
        seq_len, batch = PACK[device_class(device)], 4
        units = math.ceil(total * sum(sizes) / len(sizes) / 4 / seq_len)  # 4 bytes to a token
    per_epoch = max(1, units // batch)
    epochs = min(math.ceil(ENOUGH_STEPS / per_epoch), MOST_EPOCHS)
    # Long answers are soon learned by heart, which the test's loss would show as a worse model.
    if sum(len(turn["content"]) for row in rows for turn in row.messages[-1:]) > 200 * len(rows):
        epochs = min(epochs, 2)
    if rows[0].kind != "conversation":
        epochs = 1
    lr = 1e-3 if model == SMALLEST else 2e-4
    lr /= {"full": 10, "cpt": 5, "dpo": 10, "kto": 10, "grpo": 10, "gspo": 10}.get(method, 1)
    return Suggestion(seq_len, lr, batch, epochs, per_epoch * epochs)


@dataclass(frozen=True)
class TestShare:
    """The share of the rows that the gate's test gets, and how their answers are marked."""

    share: float
    rows: int
    """About as many as that share is today."""
    metric: str
    reason: str
    labelled: bool


def choose_test(rows: list[Row], total: int, place: str) -> TestShare:
    """The least share that gives enough items, and at most a fifth. `rows` is a sample."""
    good = [row for row in rows if row.label is not False]
    if (count := len({prompt_text(row) for row in good})) < FEWEST_PROMPTS:
        raise UsageError(
            f"{place} has {count} different prompts. Training and a test need {FEWEST_PROMPTS}."
        )
    if good[0].kind == "prompt" and not any(row.text for row in good):
        raise UsageError(f"{place} has prompts without answers, so nothing could test the model.")
    share = min((each for each in SHARES if each * total >= ENOUGH_ITEMS), default=SHARES[0])
    replies = [turn for row in good for turn in with_reply(row) if turn["role"] == "assistant"]
    metric, reason = _metric(replies)
    answers = {reply["content"].strip() for reply in replies}
    labelled = metric == "exact_match" and 1 < len(answers) <= len(replies) / ROWS_A_LABEL
    return TestShare(share, round(share * total), metric, reason, labelled)


def _metric(replies: list[Message]) -> tuple[str, str]:
    texts = [reply["content"].strip() for reply in replies]
    if any("tool_calls" in reply for reply in replies):
        return "tool_call", "the replies call tools"
    if texts and all(isinstance(read_json(text), dict | list) for text in texts):
        return "json_match", "the answers are JSON"
    short = [len(text) <= SHORT_ANSWER and len(text.split()) <= SHORT_WORDS for text in texts]
    if texts and (sum(short) >= 0.9 * len(texts) or len(set(texts)) <= len(texts) / 20):
        return "exact_match", "the answers are labels or a few words"
    return "loss", "free text has no one right wording"
