"""Running text cut into passages. The words at a cut decide it, so an edit moves only near ones."""

import re
import zlib
from bisect import bisect
from collections.abc import Iterable
from itertools import pairwise

from xtrain_dagster.stages.data.readers.documents.running_text import UNSPACED

USUAL_WORDS = (90, 200)
LEAST_WORDS, MOST_WORDS = 40, 260
"""Where the sentences allow no passage of the usual length."""
CLOSERS = "\"'”’»)\\]」』）"
WORD = re.compile(
    rf"(?:[{UNSPACED}][。！？、，{CLOSERS}]{{0,3}}|[\u0e00-\u0e7f]{{1,5}}|[^ {UNSPACED}]{{1,30}}) ?"
)
"""A character of Chinese or Japanese counts as one."""
SENTENCE_END = re.compile(rf"([.!?…؟।][{CLOSERS}]* |[。！？][{CLOSERS}]*)$")
ABBREVIATION = re.compile(r"\W?((\w\.)+|\d\d\.|(Mrs?|Ms|Dr|Prof|St|Mt|No|Fig|Gen|vs|ca|al)\.) ")


def split_passages(text: str) -> list[str]:
    words = WORD.findall(text)
    if not any(character.isalnum() for character in text):
        return []
    ends = [at for at in range(1, len(words)) if _ends_sentence(words[at - 1], words[at])]
    cuts = [0, len(words)]
    _cut(cuts, words, ends, *USUAL_WORDS)
    _cut(cuts, words, ends, LEAST_WORDS, MOST_WORDS)
    overlong = [range(a + 1, b) for a, b in pairwise(cuts) if b - a > MOST_WORDS]
    _cut(cuts, words, (at for each in overlong for at in each), *USUAL_WORDS)
    return ["".join(words[start:end]).strip() for start, end in pairwise(cuts)]


def _ends_sentence(word: str, following: str) -> bool:
    if following[0].islower() or not SENTENCE_END.search(word):
        return False
    return not ABBREVIATION.fullmatch(word)


def _cut(cuts: list[int], words: list[str], places: Iterable[int], least: int, most: int) -> None:
    """Adds to `cuts` the places that part an overlong passage, in the order of their hashes."""

    def rank(place: int) -> int:
        return zlib.crc32("".join(words[max(place - 3, 0) : place + 3]).encode())

    for place in sorted(places, key=rank):
        at = bisect(cuts, place)
        start, end = cuts[at - 1], cuts[at]
        if end - start > most and min(place - start, end - place) >= least:
            cuts.insert(at, place)
