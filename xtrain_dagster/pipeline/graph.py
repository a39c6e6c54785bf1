"""The table of stages, in the order they run."""

from xtrain_dagster.base.table import Table
from xtrain_dagster.core.graph import Graph

STAGES = Graph(
    Table(
        "xtrain_dagster.stages",
        {
            "written_rows": "generate.stages:WRITTEN_ROWS",
            "source_rows": "data.stages:SOURCE_ROWS",
            "eval_items": "evaluate.stages:EVAL_ITEMS",
            "dataset_shards": "data.stages:DATASET_SHARDS",
            "token_shards": "data.stages:TOKEN_SHARDS",
            "answering": "evaluate.stages:ANSWERING_RULES",
            "data_check": "data_check.stages:DATA_CHECK",
            "judge_test": "evaluate.stages:JUDGE_TEST",
            "autotune_plan": "train.stages:AUTOTUNE_PLAN",
            "checkpoint": "train.stages:CHECKPOINT",
            "baseline_report": "evaluate.stages:BASELINE_REPORT",
            "teacher_answers": "generate.teacher_stage:TEACHER_ANSWERS",
            "eval_report": "evaluate.stages:EVAL_REPORT",
            "quantized_weights": "quantize.stages:QUANTIZED_WEIGHTS",
            "merged_weights": "quantize.stages:MERGED_WEIGHTS",
            "serving_bundle": "bundle.stages:SERVING_BUNDLE",
            "receipt": "receipt.stages:RECEIPT",
            "published_listing": "publish.stages:PUBLISHED_LISTING",
        },
    )
)
