"""`data.exclude`: the rows that must never be trained on."""

import re

from xtrain_dagster.base.charsets import decode
from xtrain_dagster.base.errors import UsageError
from xtrain_dagster.recipe.load import RecipeFile

ROW_ID = re.compile(r"\b[0-9a-fA-F]{32}\b")
ANSWER_ID = re.compile(r"(chatcmpl|cmpl|resp|predicted)[-_][\w-]+(#[0-9]+)?")
"""What `xtrain serve` calls a completion, or `xtrain review` an answer of `xtrain predict`."""


def is_answer_id(entry: str) -> bool:
    return ANSWER_ID.fullmatch(entry) is not None


def without_comment(entry: str) -> str:
    """In `T-40 #asked` and `Order #17` alike, both readings are listed."""
    return re.split(r"\s+#", entry)[0]


def read_exclusions(file: RecipeFile) -> frozenset[str]:
    """Rows' and completions' ids, and values of `data.id_column`. A # begins a comment."""
    data = file.recipe.data
    if data.exclude is None:
        return frozenset()
    path = file.resolve(data.exclude)
    try:
        lines = decode(path.read_bytes()).splitlines()
    except OSError as error:
        raise UsageError(f"data.exclude: cannot read {path}: {error.strerror}.") from None
    except UnicodeError:
        raise UsageError(f"data.exclude: {path} is not text. Save it as UTF-8.") from None
    names: set[str] = set()
    takes_names = any(source.id_column for source in (data, *data.mix))
    for number, line in enumerate(lines, 1):
        entry = re.sub(r"(^|\s)#(\s.*|$)", "", line).strip(" \t,;\"'[]")
        if is_answer_id(completion := without_comment(entry)):
            names.add(completion)
            continue
        ids = [] if entry.startswith("#") else ROW_ID.findall(entry)
        names.update(each.lower() for each in ids)
        if takes_names and entry and not (number == 1 and entry.lower() == "id"):
            names.update({entry, without_comment(entry)})
        elif entry and not ids and not entry.startswith("#") and entry.lower() != "id":
            # Passing over it would train on a row that someone meant to keep out.
            shown = "this entry" if data.redact else repr(entry[:40])  # It may name a person.
            raise UsageError(
                f"{path}:{number}: {shown} is not a row id, which has 32 hexadecimal "
                "digits. To find one, run: xtrain data why TEXT"
            )
    return frozenset(names)
