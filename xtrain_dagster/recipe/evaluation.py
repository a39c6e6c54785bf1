"""The recipe's `eval` and `quantize` sections."""

import re
from pathlib import Path
from typing import Literal, Self

from pydantic import Field, field_validator, model_validator

from xtrain_dagster.recipe.section import Section
from xtrain_dagster.recipe.teacher import Judge

JUDGED = "judge"
SUITE_METRICS = ("exact_match", "contains", "json_match", "tool_call", JUDGED, "loss")
VALIDATION_LOSS = "validation_loss"
NO_GATE = {"harness": {"tasks": []}, "regression": {"per_task": {VALIDATION_LOSS: "report_only"}}}
"""The `eval` section of a run that releases nothing. The trainer gets every validation row."""


class Harness(Section):
    tasks: tuple[str, ...] = ("mmlu", "gsm8k", "ifeval", "humaneval")
    """lm-eval tasks, groups or tags. Each name gets one score."""
    fewshot: int = Field(default=5, ge=0)
    """Solved examples before each item. A task that is zero-shot by design stays so."""
    limit: int | None = Field(default=None, ge=1)
    """Score only the first so many items of each task, and of each task in a group."""
    data_dir: Path | None = None
    """Offline task data: a folder of data sets, each under its Hub id."""
    include_path: Path | None = None
    """A folder of lm-eval task files of your own."""
    allow_code_execution: bool = False
    """Consent for tasks that run the code a model writes."""


class Suite(Section):
    name: str = Field(min_length=1)
    """The task's name in reports and in `per_task`."""
    path: Path | None = None
    """A file in any row format; without one, the rows of `data.test_split`. A reply is an item."""
    metric: str = "exact_match"
    """`exact_match`, `contains`, `json_match`, `tool_call`, `judge`, `loss` or `module:name`."""
    rubric: str | None = Field(default=None, min_length=1)
    """For `judge`: what makes an answer good, in plain words."""
    slices: tuple[str, ...] = ()
    """Columns to break the score down by. A value whose items collapse is refused."""
    transform: bool = True
    """Put the file's rows through `data.transform`, like the training rows."""

    @field_validator("metric")
    @classmethod
    def _is_known_or_a_function(cls, metric: str) -> str:
        if metric not in SUITE_METRICS and not re.fullmatch(r"\w+(\.\w+)*:\w+", metric):
            raise ValueError(f"use {', '.join(SUITE_METRICS)} or a module:function")
        return metric

    @model_validator(mode="after")
    def _a_rubric_is_for_a_judge(self) -> Self:
        if self.rubric is not None and self.metric != JUDGED:
            raise ValueError("only a judge reads a rubric. Set metric: judge, or remove rubric")
        if self.rubric is not None and not self.rubric.strip():
            raise ValueError("the rubric is blank. Say what makes an answer good, or remove it")
        return self


class Regression(Section):
    baseline: str = ""
    """The model to compare with, named as in `model.name`. Empty means the base model."""
    threshold_pct: float = -1.0
    """The least difference from the baseline that passes. A positive one demands a gain."""
    release_threshold_pct: float = -1.0
    """A clear drop below this from an earlier release is refused, and any past 2.5 points."""
    per_task: dict[str, float | Literal["report_only"]] = {}
    """A task's own threshold, in place of all the others, or `report_only`."""


class Eval(Section):
    harness: Harness = Harness()
    suites: tuple[Suite, ...] = ()
    """Tests of your own."""
    judge: Judge | None = None
    """The model that marks answers for `metric: judge`. It is given like `teacher`."""
    max_new_tokens: int | None = Field(default=None, ge=1)
    """Cap on an answer, less its stop token. By default a task's own, or one that fits a suite."""
    regression: Regression = Regression()

    @property
    def task_names(self) -> list[str]:
        return [*self.harness.tasks, *(suite.name for suite in self.suites)]

    @model_validator(mode="after")
    def _judged_suites_have_a_judge(self) -> Self:
        judged = [suite.name for suite in self.suites if suite.metric == JUDGED]
        if judged and not self.judge:
            raise ValueError(
                f"suite {judged[0]} has metric: judge, which needs eval.judge: a model's name, or "
                "a url and a model"
            )
        if self.judge and not judged:
            raise ValueError(
                "eval.judge has nothing to mark. Give a suite metric: judge, or remove eval.judge"
            )
        return self

    @model_validator(mode="after")
    def _names_are_unambiguous(self) -> Self:
        names = [*self.task_names, VALIDATION_LOSS]
        for name in names:
            if names.count(name) > 1:
                raise ValueError(f"two tasks are called {name}. Remove or rename one")
        for name in self.regression.per_task:
            if name not in names:
                raise ValueError(
                    f"regression.per_task names {name}, which is not among {', '.join(names)}"
                )
        return self


class Quantize(Section):
    enabled: bool = True
    """Quantize the weights that are released."""
    scheme: Literal[
        "quark_fp8", "quark_mxfp4", "gptq_rocm", "gguf_q8_0", "gguf_q4_k_m", "gguf_f16", "none"
    ] = "quark_fp8"
    """FP8, MXFP4, or 4-bit integer weights by GPTQ, all with AMD Quark; or GGUF, with llama.cpp."""
    ptpc: bool = True
    """Scale FP8 per token and per channel, and not per tensor."""
    threshold_pct: float = -2.0
    """A clear drop below this, from the unquantized candidate, is refused."""
    calibration_rows: int = Field(default=128, ge=1)
    """Training rows that per-tensor FP8 and GPTQ are calibrated on."""

    @property
    def applied_scheme(self) -> str | None:
        """None where the release is not quantized."""
        return self.scheme if self.enabled and self.scheme != "none" else None

    @property
    def is_gguf(self) -> bool:
        return (self.applied_scheme or "").startswith("gguf_")
