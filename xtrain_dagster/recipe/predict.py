"""The recipe's `predict` section."""

from pydantic import Field, field_validator

from xtrain_dagster.recipe.section import Section

TEXT_FORMATS = (".csv", ".tsv", ".jsonl", ".ndjson", ".json")
FORMATS = (*TEXT_FORMATS, ".parquet", ".xlsx")
COMPRESSIONS = (".gz", ".zst")


class Predict(Section):
    path: str = Field(min_length=1)
    """The rows that the live release answers: a file, folder or glob, relative to the recipe."""
    output: str
    """The file that gets them, relative to the recipe. Its suffix names the format."""
    input_column: str | None = None
    """The column that holds each row's text, where it is not named as in the training rows."""

    @field_validator("output")
    @classmethod
    def _format_is_known(cls, output: str) -> str:
        if problem := why_no_format(output):
            raise ValueError(problem)
        return output


def why_no_format(output: str) -> str | None:
    if "://" in output:
        return "predictions are written to a file on disk, and not to an address"
    compressed = (suffix + more for suffix in TEXT_FORMATS for more in COMPRESSIONS)
    stem = output.lower().rpartition("/")[2][1:]  # `.csv` alone is a hidden file with no suffix.
    if stem.endswith((*FORMATS, *compressed)):
        return None
    return (
        f"the suffix names no format. End it in one of {', '.join(FORMATS)}; for text, "
        f"{' or '.join(COMPRESSIONS)} may follow"
    )
