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
                reply = self._usable(keyed)
                self.replies.save(keyed, reply)
                return reply
        except Exception as error:
            self.endpoint.stop(error)
            raise

    def _usable(self, keyed: KeyedRequest) -> Reply:
        tries, temperature = 0, 0.0
        while True:
            reply = checked(keyed.request, self.endpoint.answer(keyed, temperature))
            tries += 1
            if reply.failure is None:
                self._good += 1
                return reply
            if reply.failure not in TRIES or _used_its_allowance(reply, keyed):
                return reply
            is_hopeless = self._given_up >= EVIDENCE and self._given_up > self._good
            if tries >= (COLD_TRIES if is_hopeless else TRIES[reply.failure]):
                self._given_up += 1
                return reply
            if tries >= COLD_TRIES and reply.failure != "cut off":
                temperature = WARM_TEMPERATURE


def _used_its_allowance(reply: Reply, keyed: KeyedRequest) -> bool:
    """Tokens that are estimated may be as few as half of the real ones."""
    least = keyed.allowance if reply.is_counted else keyed.allowance / 2
    return reply.failure == "cut off" and reply.completion_tokens >= least
