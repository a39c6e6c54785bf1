"""The numbers that Word shows before items and headings. The file holds only their rules."""

import re
from collections import defaultdict
from xml.etree.ElementTree import Element, SubElement

from xtrain_dagster.stages.data.readers.documents.word_xml import W, WordStyles, value_of

ROMAN = {
    "m": 1000, "cm": 900, "d": 500, "cd": 400, "c": 100, "xc": 90, "l": 50, "xl": 40, "x": 10,
    "ix": 9, "v": 5, "iv": 4, "i": 1,
}  # fmt: skip
MOST_IN_LETTERS = 3999
Levels = dict[int, Element]


def write_numbers(part: Element, numbering: Element, styles: WordStyles) -> None:
    """Puts each paragraph's number into its text."""
    lists, restarts = _lists(numbering)
    counts: defaultdict[str, dict[int, int]] = defaultdict(dict)
    for paragraph in part.iter(f"{W}p"):
        list_id = styles.value(paragraph, "pPr/numPr/numId") or ""
        depth = int(styles.value(paragraph, "pPr/numPr/ilvl") or 0)
        series, levels = lists.get(list_id, ("", {}))
        if depth not in levels or value_of(paragraph, "pPr/rPr/del"):
            continue
        count = {at: counts[series].get(at, _start(levels[at])) for at in levels if at <= depth}
        if depth in counts[series]:
            count[depth] += 1
        count[depth] = restarts.pop((list_id, depth), count[depth])
        counts[series] = count
        if value_of(levels[depth], "numFmt") != "bullet" and "".join(paragraph.itertext()).strip():
            run = Element(f"{W}r")
            SubElement(run, f"{W}t").text = f"{_label(levels, count, depth)} "
            paragraph.insert(0, run)


def _lists(numbering: Element) -> tuple[dict[str, tuple[str, Levels]], dict[tuple[str, int], int]]:
    """Each list's series, which counts on through all its lists, and where a list starts anew."""
    by_id = {each.get(f"{W}abstractNumId", ""): each for each in numbering.iter(f"{W}abstractNum")}
    by_style = {style: at for at, each in by_id.items() if (style := value_of(each, "styleLink"))}
    lists, restarts = {}, {}
    for each in numbering.iter(f"{W}num"):
        list_id, series = each.get(f"{W}numId", ""), value_of(each, "abstractNumId")
        if series is None or series not in by_id:
            continue
        series = by_style.get(value_of(by_id[series], "numStyleLink") or "", series)
        levels = [*by_id[series].iter(f"{W}lvl"), *each.iter(f"{W}lvl")]
        lists[list_id] = series, {_depth(level): level for level in levels}
        for override in each.iter(f"{W}lvlOverride"):
            if start := value_of(override, "startOverride"):
                restarts[list_id, _depth(override)] = int(start)
    return lists, restarts


def _depth(level: Element) -> int:
    return int(level.get(f"{W}ilvl", 0))


def _start(level: Element) -> int:
    return int(value_of(level, "start") or 0)


def _label(levels: Levels, count: dict[int, int], depth: int) -> str:
    def number(place: re.Match[str]) -> str:
        if (at := int(place[1]) - 1) not in count:
            return ""
        form = "decimal" if value_of(levels[depth], "isLgl") else value_of(levels[at], "numFmt")
        return _written(count[at], form or "decimal")

    return re.sub(r"%(\d)", number, value_of(levels[depth], "lvlText") or "")


def _written(number: int, form: str) -> str:
    """In digits, where the form is neither letters nor Roman."""
    if form == "none":
        return ""
    if not form.endswith(("Letter", "Roman")) or not 0 < number <= MOST_IN_LETTERS:
        return f"{number:02}" if form == "decimalZero" else str(number)
    text = ""
    if form.endswith("Letter"):
        rounds, letter = divmod(number - 1, 26)
        text = chr(ord("a") + letter) * (rounds + 1)
    else:
        for letters, worth in ROMAN.items():
            times, number = divmod(number, worth)
            text += letters * times
    return text.upper() if form.startswith("upper") else text
