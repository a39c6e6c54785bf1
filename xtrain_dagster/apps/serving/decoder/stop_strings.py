"""Ending an answer before the first of a request's stop strings."""

from collections.abc import Iterable, Sequence

from xtrain_dagster.inference.pieces import Piece


class StopStrings:
    """They are looked for only in the content, as in the gate: reasoning often holds them."""

    def __init__(self, strings: Sequence[str]) -> None:
        self._strings, self._held = [*filter(None, strings)], list[Piece]()
        self.is_found = False

    def feed(self, pieces: Iterable[Piece]) -> list[Piece]:
        """What can be sent. Text in which a stop string may have begun is held back."""
        ready = []
        for piece in pieces:
            if self.is_found:
                break
            if piece.kind == "content":
                self._held.append(piece)
                ready += self._release()
            else:
                ready += [*self.rest(), piece]
        return ready

    def rest(self) -> list[Piece]:
        held, self._held = self._held, []
        return held

    def _release(self) -> list[Piece]:
        text, ready = "".join(piece.text for piece in self._held), []
        if starts := [text.index(string) for string in self._strings if string in text]:
            self.is_found, left = True, min(starts)
            for piece in self.rest():
                if left > 0:
                    ready.append(_beginning(piece, left))
                left -= len(piece.text)
            return ready
        safe = next((n for n in range(len(text)) if self._may_begin(text[n:])), len(text))
        while self._held and len(self._held[0].text) <= safe:
            safe -= len(self._held[0].text)
            ready.append(self._held.pop(0))
        return ready

    def _may_begin(self, text: str) -> bool:
        return any(string.startswith(text) for string in self._strings)


def _beginning(piece: Piece, length: int) -> Piece:
    logprobs, dropped = [*piece.logprobs], len(piece.text[length:].encode())
    while logprobs and len(logprobs[-1].token) <= dropped:
        dropped -= len(logprobs.pop().token)
    return Piece(piece.kind, piece.text[:length], (*logprobs,))
