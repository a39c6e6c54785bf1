"""Requests to an endpoint side by side, each stored as soon as it is answered."""

from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor

from xtrain_dagster.base.errors import StageError
from xtrain_dagster.stages.asking.claims import Claims
from xtrain_dagster.stages.asking.endpoint import Endpoint
from xtrain_dagster.stages.asking.request import Reply
from xtrain_dagster.stages.asking.stored_replies import KeyedRequest, StoredReplies
from xtrain_dagster.stages.asking.usable import checked

TRIES = {"empty": 10, "cut off": 10, "unreadable": 6}
"""Enough that faults which come at random lose no row."""
COLD_TRIES, WARM_TEMPERATURE = 2, 0.7
"""A model that has failed twice with its likeliest words is let choose others."""
EVIDENCE = 8
"""Once so many requests, and most of all, have used up their tries, the faults are not random."""
LONG_REPLY_TOKENS = 100


class EndpointPool:
    def __init__(self, endpoint: Endpoint, replies: StoredReplies) -> None:
        self.endpoint, self.replies = endpoint, replies
        self._claims = Claims(replies.path.with_name("claims"))
        self._threads = ThreadPoolExecutor(endpoint.model.spec.concurrency)
        self._good = self._given_up = 0

    def begin(self, requests: Sequence[KeyedRequest]) -> list[Future[Reply]]:
        return [self._threads.submit(self._obtain, keyed) for keyed in requests]

    def close(self, kind: type[BaseException] | None, *_: object) -> None:
        """What is in flight will be charged for, so only an interrupt does not wait to store it."""
        self.endpoint.stop(StageError("The asking has ended."))
        is_interrupted = kind is not None and issubclass(kind, KeyboardInterrupt | SystemExit)
        self._threads.shutdown(wait=not is_interrupted, cancel_futures=True)
        self.endpoint.connection.close()
        self._claims.close()

    def _obtain(self, keyed: KeyedRequest) -> Reply:
        self.endpoint.sleep(0)
        try:
            with self._claims.claim(keyed.key, self.endpoint.sleep):
                if reply := self.replies.find(keyed):  # Another run has asked it meanwhile.
                    return reply
                return self.replies.save(keyed, self._usable(keyed))
        except Exception as error:
            self.endpoint.stop(error)
            raise

    def _usable(self, keyed: KeyedRequest) -> Reply:
        tries, temperature, last = 0, 0.0, Reply()
        while True:
            reply = checked(keyed.request, self.endpoint.answer(keyed, temperature))
            tries += 1
            if reply.failure is None:
                self._good += 1
                return reply
            if reply.failure not in TRIES or _has_no_room(reply, last, keyed):
                return reply
            last = reply
            is_hopeless = self._given_up >= EVIDENCE and self._given_up > self._good
            if tries >= (COLD_TRIES if is_hopeless else TRIES[reply.failure]):
                self._given_up += 1
                return reply
            if tries >= COLD_TRIES and reply.failure != "cut off":
                temperature = WARM_TEMPERATURE


def _has_no_room(reply: Reply, last: Reply, keyed: KeyedRequest) -> bool:
    """Whether it would be cut off again. A short one may be cut at the same place by chance."""
    tokens = reply.completion_tokens
    if reply.failure != "cut off":
        return False
    if tokens >= keyed.allowance / 2:  # Servers count in their own ways, and estimates are low.
        return True
    is_same = last.failure == "cut off" and last.completion_tokens == tokens
    # A context is a multiple of 512 tokens, of which a server may keep one back.
    fills_a_context = reply.prompt_tokens > 0 and -(reply.prompt_tokens + tokens) % 512 <= 1
    return is_same and (tokens >= LONG_REPLY_TOKENS or fills_a_context)
