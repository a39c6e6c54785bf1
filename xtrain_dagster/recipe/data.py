"""The recipe's `data` section."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, ValidationError, field_validator, model_validator
from pydantic_core.core_schema import ValidatorFunctionWrapHandler

from xtrain_dagster.recipe.redact import Redact
from xtrain_dagster.recipe.section import Section
from xtrain_dagster.recipe.splits import is_sliced, parts_of

Column = Literal[
    "system", "input", "output", "messages", "text",
    "prompt", "chosen", "rejected", "label", "answer",
]  # fmt: skip
Location = Annotated[str, Field(min_length=1)]
"""Text, because a `Path` would fold the two slashes of `s3://`."""
Generate = Literal["answers", "questions"]
NO_ANSWER = ("NaN", "nan", "null", "NULL", "\\N", "<NA>")
"""How exports spell a missing value. Under `generate: answers`, such an answer is a blank one."""


class MinHash(Section):
    threshold: float = Field(default=0.85, ge=0, le=1)
    """Jaccard similarity from which a row is a near duplicate."""


class SemDedup(Section):
    threshold: float = Field(default=0.95, ge=0, le=1)
    """Cosine similarity from which a row is a semantic duplicate."""
    model: str = "sentence-transformers/all-MiniLM-L6-v2"
    """The sentence-transformers model that embeds the rows: a Hub id or a folder."""


class Dedupe(Section):
    minhash: MinHash | None = None
    """Drop near duplicates. The pass runs when this section is present."""
    semdedup: SemDedup | None = None
    """Drop rows that say the same in other words. The pass runs when this section is present."""
    keep: Literal["first", "newest"] = "first"
    """Which of a row and its duplicates stays: the first read, or the last."""

    @model_validator(mode="before")
    @classmethod
    def _a_pass_may_be_switched_on_by_name(cls, fields: object) -> object:
        if not isinstance(fields, dict):
            return fields
        switches: dict[bool, object] = {True: {}, False: None}
        return {k: switches[v] if isinstance(v, bool) else v for k, v in fields.items()}


class Shard(Section):
    num_shards: int = Field(default=1, ge=1)
    """Files written. It changes neither the rows nor their order."""


class Source(Section):
    source: Literal["hf", "local", "lighthouse", "mindx_dreams", "feedback"] = "hf"
    """Where the rows come from: the Hub, files, an IPFS CID, mindX's memory folder, or feedback."""
    hf_id: str = ""
    """For `hf`: a Hub data set, or a folder laid out as one."""
    hf_config: str | None = None
    """For `hf`: the configuration; by default `default`, `main` or the only one."""
    revision: str | None = None
    """For `hf`: a branch, tag or commit. The run resolves it to a commit."""
    path: Location | None = None
    """For `local`: a file, folder or glob, on disk or at a URL such as `s3://bucket/folder`."""
    cid: str | None = None
    """For `lighthouse`: the CID of a file or folder. `path` or `hf_id` may hold it instead."""
    gateway: str = "https://gateway.lighthouse.storage"
    """For `lighthouse`: the IPFS gateway. What it sends is checked against the CID."""
    split: str = "train"
    """The split of a Hub data set, or of a JSON file that holds several. It may be a slice, also of
    one file: `train[:20%]`, `train[100:200]`, `train[-10%:]+test`."""
    streaming: bool = True
    """For `hf`: read the rows as they arrive, without downloading the whole set first."""
    max_samples: int | None = Field(default=None, ge=1)
    """The most rows to keep: a stable sample, or the first of a streamed Hub data set."""
    include_evolutions: bool = False
    """For `mindx_dreams`: read the `_evolutions.jsonl` files too."""
    feedback_of: str | None = Field(
        default=None, pattern=r"^[^@]+(@[0-9]{1,15})?$", exclude_if=lambda name: not name
    )
    """For `feedback`: the recipe that was served, if not this one. `NAME@N` stops at entry N."""
    window_days: float | None = Field(default=None, gt=0)
    """Read only the files that were modified, or the feedback that came, within this many days."""
    columns: dict[Column, str] = {}
    """The file's name for each of xtrain's columns, or its position from 0 if it has no name."""
    id_column: str | None = None
    """A column that names each row. Its newest version replaces the others and keeps its split."""
    transform: str | None = Field(default=None, pattern=r"^[\w.]+:\w+$")
    """A `module:function` that returns each row changed, or None to drop it, before it is kept."""
    system_prompt: str | None = None
    """For rows that have none."""
    sample_by: Literal["paragraph", "document"] = "paragraph"
    """What makes one row of a plain text or Markdown file."""

    @field_validator("split")
    @classmethod
    def _split_can_be_read(cls, split: str) -> str:
        parts_of(split)
        return split

    @model_validator(mode="after")
    def _source_can_be_sliced(self) -> Self:
        if is_sliced(self.split) and self.source not in ("hf", "local"):
            raise ValueError(f"source {self.source} takes no slice of a split. Set max_samples")
        return self

    @model_validator(mode="after")
    def _source_has_its_address(self) -> Self:
        if self.feedback_of and self.source != "feedback":
            raise ValueError("feedback_of needs source: feedback. Or remove it")
        if self.source == "feedback" and self.id_column:
            raise ValueError("feedback goes by its completion's id. Remove id_column")
        if self.source == "hf" and not self.hf_id:
            raise ValueError("source hf needs data.hf_id. For files, set data.source: local")
        if self.source in ("local", "mindx_dreams") and self.path is None:
            raise ValueError(f"source {self.source} needs data.path")
        return self


class Mixed(Source):
    weight: Annotated[float, Field(gt=0)] | Literal["all"] = 1.0
    """Training rows taken from this source for each one of the recipe's own, or `all` of them.
    For `feedback`, the default is `all`."""

    @field_validator("weight", mode="wrap")
    @classmethod
    def _one_error_for_both_forms(
        cls, weight: object, read: ValidatorFunctionWrapHandler
    ) -> object:
        try:
            return read(weight)
        except ValidationError:
            raise ValueError(f"give a number above 0, or all, and not {weight!r:.60}") from None

    @model_validator(mode="before")
    @classmethod
    def _a_path_alone_means_files(cls, fields: object) -> object:
        if isinstance(fields, dict) and "path" in fields and "hf_id" not in fields:
            return {"source": "local", **fields}
        return fields

    @model_validator(mode="before")
    @classmethod
    def _feedback_is_not_capped(cls, fields: object) -> object:
        if isinstance(fields, dict) and fields.get("source") == "feedback":
            return {"weight": "all", **fields}
        return fields

    @model_validator(mode="after")
    def _feedback_is_taken_as_it_is(self) -> Self:
        if self.source == "feedback" and (self.columns or self.transform):
            raise ValueError(
                "feedback holds prompts as the model saw them. Remove columns and transform"
            )
        return self


class Data(Source):
    seq_len: int = Field(default=4096, ge=64, le=1_048_576)
    """The most tokens in a row, and the length of a pack."""
    packing: bool = True
    """Train on several rows in one sequence. They cannot attend to each other."""
    overlong: Literal["truncate", "drop"] = "truncate"
    """What happens to a row of more than `seq_len` tokens."""
    dedupe: Dedupe = Dedupe()
    """Exact duplicates always go; this adds the other passes."""
    shard: Shard = Shard()
    """How the rows are divided among files."""
    eval_split: float | None = Field(default=None, ge=0.05, le=0.5)
    """The share of the rows held out for validation."""
    eval_path: Location | None = None
    """Files that hold a validation set of its own, in place of `eval_split`."""
    test_split: float | None = Field(default=None, gt=0, le=0.5)
    """The share of the rows held out as the gate's test, for the suites that have no `path`."""
    labels: Literal["auto"] | Annotated[tuple[str, ...], Field(min_length=2)] | None = None
    """Says that the answers are labels: those listed, or with `auto` whichever the rows have."""
    answer_schema: Location | dict[str, Any] | None = None
    """A JSON schema that every answer holds to: a JSON or YAML file, or the schema itself."""
    generate: Generate | None = None
    """What the teacher writes: the answers that rows lack, or questions on documents."""
    questions_per_passage: int = Field(default=3, ge=1, le=20)
    """For `generate: questions`: the most that are written on each passage."""
    max_invalid_fraction: float = Field(default=0.1, ge=0, le=1)
    """The run stops when more of a source's rows than this are invalid."""
    decontaminate: bool = True
    """Drop training rows that quote a test or repeat an lm-eval item. Your tests' own always go."""
    exclude: Location | None = None
    """A file of row ids, one a line, that must never be trained on."""
    mix: tuple[Mixed, ...] = ()
    """Further sources, each with a `weight`, such as general chat beside your own."""
    redact: Redact | None = Field(default=None, exclude_if=lambda redact: redact is None)
    """Replace personal data with placeholders, in the rows and in the release's prompts."""
    quarantine: bool = Field(default=False, exclude_if=lambda quarantine: not quarantine)
    """Set a suspicious file aside and go on with the rest, where the run would stop."""

    @field_validator("redact", mode="before")
    @classmethod
    def _redact_may_be_a_switch(cls, redact: object) -> object:
        if isinstance(redact, bool):
            return {} if redact else None
        return redact

    @field_validator("labels", mode="before")
    @classmethod
    def _a_label_may_be_a_number(cls, labels: object) -> object:
        if not isinstance(labels, list):
            return labels
        if any(isinstance(each, bool) for each in labels):
            raise ValueError("put labels such as yes, no and true in quotes, spelt as in the rows")
        return [str(each) if isinstance(each, int) else each for each in labels]

    @field_validator("answer_schema", mode="before")
    @classmethod
    def _one_error_for_a_file_and_a_schema(cls, given: object) -> object:
        if given == "" or not isinstance(given, str | dict | None):
            raise ValueError(f"give a file, or the schema's keywords, and not {given!r:.60}")
        return given

    @model_validator(mode="after")
    def _answers_are_of_one_kind(self) -> Self:
        if self.labels and self.answer_schema is not None:
            raise ValueError(
                "set data.labels or data.answer_schema, and not both. "
                "In a schema, a field's labels are its enum"
            )
        return self

    @model_validator(mode="after")
    def _its_fields_suit_what_is_written(self) -> Self:
        per_passage = Data.model_fields["questions_per_passage"].default
        if self.generate != "questions" and self.questions_per_passage != per_passage:
            raise ValueError("questions_per_passage needs data.generate: questions. Or remove it")
        if self.generate and self.source == "feedback":
            raise ValueError("a teacher writes nothing for feedback. Put the feedback in data.mix")
        if self.generate == "questions":
            if self.source in ("hf", "mindx_dreams"):
                raise ValueError("generate: questions reads documents. Set data.source: local")
            for name in ("labels", "answer_schema", "transform", "sample_by", "split"):
                if getattr(self, name) != Data.model_fields[name].default:
                    raise ValueError(f"{name} does not apply to questions on documents. Remove it")
        listed = self.labels if self.generate and isinstance(self.labels, tuple) else ()
        if blank := next((label for label in listed if label in NO_ANSWER), None):
            raise ValueError(
                f"under data.generate, the label {blank} reads as a missing answer. Rename it"
            )
        return self

    @property
    def reads_feedback(self) -> bool:
        return any(each.source == "feedback" for each in (self, *self.mix))

    @property
    def has_validation(self) -> bool:
        return bool(self.eval_split or self.eval_path)
