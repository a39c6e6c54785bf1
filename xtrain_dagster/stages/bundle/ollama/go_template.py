"""A layout in Go's template language. All text is in string literals, so none of it is code."""

import calendar
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from xtrain_dagster.stages.bundle.ollama.layout import (
    PLACEHOLDER,
    START,
    SYSTEM,
    Layout,
    Step,
    Trim,
)

DATE_PARTS = {"Y": "0 4", "y": "2 4", "m": "5 7", "d": "8 10"}
"""Their places in Ollama's `currentDate`, which is YYYY-MM-DD."""
MONTHS = {"b": calendar.month_abbr, "B": calendar.month_name}
ESCAPES = {'"': r"\"", "\\": r"\\", "\n": r"\n", "\t": r"\t"}
# Go's templates cannot raise, but calling one that does not exist fails with its name.
REFUSE = 'template "this model was not tested on turns in this order" $'


class Reasoning(NamedTuple):
    opening: str
    closing: str
    prompt_without: str
    """The layout's closing for a client that sends `think: false`."""


def go_template(layout: Layout, system_prompt: str | None, reasoning: Reasoning | None) -> str:
    """`system_prompt` is for a conversation that has none."""
    trims = [trim for step in layout.steps.values() for trim in (step.trim, step.system_trim)]
    names = {trim: f"trim {n}" for n, trim in enumerate(dict.fromkeys(filter(any, trims)), 1)}
    actions = [
        *(action for trim, name in names.items() for action in _trimmer(name, trim)),
        *_system(layout, system_prompt),
        *_turns(layout, names, reasoning),
    ]
    lines, depth = [], 0
    for action in actions:
        word = action.partition(" ")[0]
        depth -= word in ("else", "end")
        lines.append("  " * depth + "{{- " + action + " }}")
        depth += word in ("define", "range", "if", "else")
    if reasoning:
        # Never written. Ollama takes the text around .Thinking for the tags that it parses.
        tags = f"{reasoning.opening}{{{{ .Thinking }}}}{reasoning.closing}"
        lines.append("{{- range .Messages }}{{ if false }}" + tags + "{{ end }}{{ end }}")
    return "\n".join(lines)


def literal(text: str) -> str:
    """A Modelfile drops the characters that do not print, so they are escaped too."""

    def escaped(character: str) -> str:
        if character.isprintable():
            return character
        return f"\\u{ord(character):04x}" if ord(character) < 2**16 else f"\\U{ord(character):08x}"

    return '"' + "".join(ESCAPES.get(each) or escaped(each) for each in text) + '"'


def _system(layout: Layout, default: str | None) -> Iterator[str]:
    yield from ("$turns := .Messages", f"$system := {literal(default or '')}")
    yield f"$hasSystem := {'true' if default else 'false'}"
    yield 'if and $turns (eq (index $turns 0).Role "system")'
    yield "$system = (index $turns 0).Content"
    yield "$hasSystem = " + ('ne $system ""' if layout.drops_empty_system else "true")
    yield from ("$turns = slice $turns 1", "end")
    if layout.skips_opening_reply:
        yield 'if and $turns (eq (index $turns 0).Role "assistant")'
        yield from ("$turns = slice $turns 1", "end")


def _turns(layout: Layout, trims: dict[Trim, str], reasoning: Reasoning | None) -> Iterator[str]:
    def text(variable: str, trim: Trim) -> str:
        return f'template "{trims[trim]}" {variable}' if any(trim) else variable

    def written(step: Step) -> Iterator[str]:
        for number, piece in enumerate(PLACEHOLDER.split(step.before)):
            if piece == SYSTEM:
                yield text("$system", step.system_trim)
            elif number % 2:
                yield from _date(piece[1])
            elif piece:
                yield literal(piece)

    alike: dict[Step, list[str]] = defaultdict(list)
    for name, step in layout.steps.items():
        alike[step].append(literal(name))
    yield from (f'$previous := "{START}"', '$begun := ""', "range $n, $turn := $turns")
    yield '$step := print $previous ">" .Role'
    yield from ("if eq (len (slice $turns $n)) 1", '$step = print $step " last"', "end")
    yield from ("if $hasSystem", '$step = print "system: " $step', "end")
    # By Ollama's custom, a reply that comes last is to be continued.
    yield 'if eq $step "user>assistant last" "system: user>assistant last"'
    yield from ("$begun = .Content", "break")
    for step, names in alike.items():
        yield f"else if eq $step {' '.join(names)}"
        yield from (*written(step), text(".Content", step.trim))
    yield from ("else", REFUSE, "end", "$previous = .Role", "end")
    yield from ('if ne $previous "user"', REFUSE)
    if reasoning and reasoning.prompt_without != layout.closing:
        yield "else if and .IsThinkSet (not .Think)"
        yield from written(Step(before=reasoning.prompt_without))
    yield from ("else", *written(Step(before=layout.closing)), "end", "$begun")


def _date(letter: str) -> Iterator[str]:
    if letter in DATE_PARTS:
        yield f"slice currentDate {DATE_PARTS[letter]}"
        return
    for number, name in enumerate(MONTHS[letter][1:], 1):
        yield from (f'if eq (slice currentDate 5 7) "{number:02}"', literal(name), "end")


def _trimmer(name: str, trim: Trim) -> Iterator[str]:
    """Go's templates have no trim and no minus. A character takes 1 to 3 bytes here."""
    left, right = (" ".join(map(literal, characters)) for characters in trim)
    yield from (f'define "{name}"', "$text := .")
    if left:
        yield from ("range len $text", '$first := printf "%.1s" $text', f"if eq $first {left}")
        yield from ("$text = slice $text (len $first)", "else", "break", "end", "end")
    if right:
        yield from ("range len $text", "$length := len $text", "range $bytes := 4")
        yield from ("if le $bytes (len $text)", "$kept := len (slice $text $bytes)")
        yield from (f"if eq (slice $text $kept) {right}", "$text = slice $text 0 $kept")
        yield from ("end", "end", "end", "if eq $length (len $text)", "break", "end", "end")
    yield from ("$text", "end")
