"""Feedback among the files that are read: its system prompt, and its pieces as one file."""

import json
from collections.abc import Sequence
from dataclasses import replace

import pyarrow.compute as pc

from xtrain_dagster.stages.data.eval_sets.test_set import system_prompt_of
from xtrain_dagster.stages.data.parts import joined
from xtrain_dagster.stages.data.quarantine_rows import rest_of
from xtrain_dagster.stages.data.row import load_row
from xtrain_dagster.stages.data.source_parser import ReadFile
from xtrain_dagster.stages.data.sources.pinned import PinnedSource, SourcePins


def with_usual_prompt(
    source: PinnedSource, read: Sequence[ReadFile], pins: SourcePins
) -> PinnedSource:
    """Feedback gets the system prompt that the release will have, unless its source names one."""
    if not source.is_feedback or source.spec.system_prompt:
        return source
    main = [each for each in read if each.source.field == "data" and not each.source.is_feedback]
    prompt = _shared_prompt(rest_of(main, pins)) or pins.sources[0].spec.system_prompt
    spec = source.spec.model_copy(update={"system_prompt": prompt})
    return source.model_copy(update={"spec": spec})


def with_whole_logs(read: Sequence[ReadFile], pins: SourcePins) -> list[ReadFile]:
    """The `path` of a log is that of its first piece alone."""
    files = []
    for source in pins.sources:
        own = [each for each in read if each.source.field == source.field]
        if source.is_feedback and own:
            item = own[0].item.model_copy(update={"digest": source.listing.whole})
            table = joined(each.table for each in own)
            later = tuple(each.path for each in own[1:])
            own = [replace(own[0], source=source, item=item, table=table, later_pieces=later)]
        files += own
    return files


def _shared_prompt(files: Sequence[ReadFile]) -> str | None:
    """Told by how the stored rows begin, so that only one is parsed."""
    rows = joined(each.table for each in files)["row"]
    if (at := pc.index(rows.is_valid(), True).as_py()) < 0:
        return None
    first = load_row("", rows[at].as_py())
    if (prompt := system_prompt_of(first.messages)) is None:
        return None
    opening = json.dumps(first.messages[0], ensure_ascii=False, separators=(",", ":"))
    return prompt if pc.all(pc.match_substring(rows, f'"messages":[{opening}')).as_py() else None
