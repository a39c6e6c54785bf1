"""One request in llama-server's words, and its reply's choices in OpenAI's."""

from xtrain_dagster.apps.serving.request import ModelRequest
from xtrain_dagster.inference.engine import Tokens
from xtrain_dagster.inference.llama_client import UNPARSED
from xtrain_dagster.inference.openai_replies import ChatWriter, CompletionWriter
from xtrain_dagster.inference.pieces import Ending, Logprob, Piece
from xtrain_dagster.inference.process import Json
from xtrain_dagster.inference.schemas.held import ANY_OBJECT

OF_CHATS = ("messages", "logprobs", "top_logprobs", "response_format")


class LlamaExchange:
    """With `tokens` it is asked for a completion of those, and so does not render the prompt.

    `padding` is the white space that the template puts before a chat's answer.
    """

    def __init__(
        self, request: ModelRequest, body: Json, tokens: Tokens | None, padding: str
    ) -> None:
        self._request, self._padding = request, padding if request.is_chat else ""
        self._writer = (ChatWriter if request.is_chat else CompletionWriter)("", request.body)
        self.body = {name: value for name, value in body.items() if name != "repetition_penalty"}
        self.body["repeat_penalty"] = body["repetition_penalty"]
        # Asked for no alternatives, it leaves out the chosen token's probability too.
        count = 0 if request.top_logprobs is None else max(1, request.top_logprobs)
        if tokens is None:
            self.body |= {"top_logprobs": count} if count else {}
            return
        self.body = {name: value for name, value in self.body.items() if name not in OF_CHATS}
        self.body |= {"prompt": tokens, "n_probs": count, **UNPARSED}
        if held := body.get("response_format"):
            has_schema = held["type"] == "json_schema"
            self.body["json_schema"] = held["json_schema"]["schema"] if has_schema else ANY_OBJECT

    def choices(self, choice: Json) -> list[Json]:
        steps, top = (choice.get("logprobs") or {}).get("content", ()), self._request.top_logprobs
        if "text" not in choice:
            for step in steps:
                del step["top_logprobs"][top:]
            return [choice]
        writer, reason, text = self._writer, choice.get("finish_reason"), choice["text"]
        if self._padding.startswith(text):
            text, self._padding = "", self._padding.removeprefix(text)
        else:
            text, self._padding = text.removeprefix(self._padding), ""
        chunks = [] if writer.pieces else writer.opening()
        chunks += writer.add(Piece("content", text, (*(_logprob(s, top) for s in steps),)))
        ending = Ending(reason == "length", 0, 0)  # The usage is not read from the writer.
        if not self._request.is_streamed:
            chunks = [writer.whole(ending)]
        elif reason:
            chunks += writer.closing(ending)
        return [each for chunk in chunks for each in chunk["choices"]]


def _logprob(step: Json, top: int | None) -> Logprob:
    others = ((bytes(each["bytes"]), each["logprob"]) for each in step["top_logprobs"][:top])
    return Logprob(bytes(step["bytes"]), step["logprob"], (*others,))
