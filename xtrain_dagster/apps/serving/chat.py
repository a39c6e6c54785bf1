"""A conversation with a release, in this process."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from threading import Event

import torch
import transformers

from xtrain_dagster.base.device import Device
from xtrain_dagster.models.load import load_model
from xtrain_dagster.models.tokenizer import load_tokenizer
from xtrain_dagster.recipe.schema import Model
from xtrain_dagster.releases.released import Released
from xtrain_dagster.stages.data.row import Message
from xtrain_dagster.stages.data.tokens.encoder import Encoder


class Chat:
    def __init__(self, release: Released, device: Device, system: str | None) -> None:
        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        settings = Model(
            name=release.weights.name, chat_template_kwargs=release.bundle.chat_template_kwargs
        )
        dtype = torch.bfloat16 if device.torch_name == "cuda" else torch.float32
        self.model = load_model(release.weights, dtype).to(device.torch_name)
        self.tokenizer = load_tokenizer(release.weights, settings)
        self.encoder = Encoder(self.tokenizer, settings)
        self.messages: list[Message] = [{"role": "system", "content": system}] if system else []

    def reply(self, turn: str, max_new_tokens: int) -> Iterator[str]:
        """The greedy answer, piece by piece."""
        self.messages.append({"role": "user", "content": turn})
        prompt = torch.tensor([self.encoder.prompt(self.messages, ())], device=self.model.device)
        streamer = transformers.TextIteratorStreamer(
            self.tokenizer, skip_prompt=True, skip_special_tokens=True
        )
        answer, abandoned = "", Event()
        with ThreadPoolExecutor(1) as pool:
            generating = pool.submit(
                self.model.generate,
                prompt,
                attention_mask=torch.ones_like(prompt),
                max_new_tokens=max_new_tokens,
                do_sample=False,
                streamer=streamer,
                stopping_criteria=[lambda *_, **__: abandoned.is_set()],
            )
            generating.add_done_callback(lambda done: done.exception() and streamer.end())
            try:
                for piece in streamer:
                    answer += piece
                    yield piece
            finally:  # Ctrl-C must not wait for the rest of the answer.
                abandoned.set()
            generating.result()
        self.messages.append({"role": "assistant", "content": answer})
