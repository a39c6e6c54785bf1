"""Images, sound and video in a request, as a multimodal model's inputs."""

from collections.abc import Mapping, Sequence
from typing import Any

from transformers import AutoProcessor, ProcessorMixin

from xtrain_dagster.base.errors import cause_of
from xtrain_dagster.inference.openai_messages import BadRequestError, Turn
from xtrain_dagster.inference.tool_order import Tool
from xtrain_dagster.models.weights import Weights

VIDEO_FRAMES = 32
"""Some processors would load them all."""
READERS = {
    "image_url": "image_processor",
    "video_url": "video_processor",
    "input_audio": "feature_extractor",
    "audio_url": "feature_extractor",
}
"""For each type of part, what a processor needs to read it."""


def load_processor(weights: Weights) -> ProcessorMixin:
    """Many need torchvision, or files that the base model lacked. Text needs neither."""
    try:
        processor = AutoProcessor.from_pretrained(
            weights.folder, trust_remote_code=weights.trust_remote_code
        )
    except (ImportError, OSError, ValueError) as error:
        raise BadRequestError(
            f"This server reads only text, since the processor did not load: {cause_of(error)}"
        ) from None
    if not isinstance(processor, ProcessorMixin):
        raise BadRequestError("This release reads only text.")
    return processor


def media_inputs(
    processor: ProcessorMixin,
    messages: list[Turn],
    kinds: Sequence[str],
    tools: list[Tool],
    variables: Mapping[str, Any],
) -> Any:
    """`kinds` are the types of the parts that are not text."""
    from transformers.cli.serving.utils import BaseHandler, Modality  # Slow, and seldom needed.

    if unread := [kind for kind in kinds if not hasattr(processor, READERS.get(kind, ""))]:
        raise BadRequestError(f"This release cannot read a part of the type {unread[0]:.80}.")
    try:
        return processor.apply_chat_template(
            BaseHandler.get_processor_inputs_from_messages(messages, Modality.MULTIMODAL),
            tools=tools or None,
            add_generation_prompt=True,
            tokenize=True,
            return_dict=True,
            return_tensors="pt",
            **({"num_frames": VIDEO_FRAMES} if "video_url" in kinds else {}),
            **variables,
        )
    except Exception as error:  # Each kind of file has a reader with errors of its own.
        raise BadRequestError(f"Cannot read the {kinds[0]} part: {cause_of(error)}") from None
