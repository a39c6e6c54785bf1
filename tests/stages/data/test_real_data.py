"""Each set's count of rows is the one its publishers state."""

import pytest

from tests.stages.data.rig import Shards
from tests.tiny import shared_data

INTENTS = {"data.columns": {"input": "text", "output": "category"}}
DPO, GRPO, CPT = ({"train.method": {"kind": kind}} for kind in ("dpo", "grpo", "cpt"))
SETS = [
    ("gsm8k/train.jsonl", 7473, {}),
    ("gsm8k/test.jsonl", 1319, GRPO),
    ("ifeval", 541, GRPO),
    ("humaneval", 164, {"data.columns": {"output": "canonical_solution"}}),
    ("mmlu/dev", 285, {"data.columns": {"prompt": 0, "output": 5}}),
    ("mmlu/test", 14042, {"data.columns": {"prompt": 0, "output": 5}}),
    ("dolly", 15011, {}),
    ("openai-format/stock_toolcall_*", 96, {}),
    ("openai-format/gsm8k_chat_*", 50, {}),
    ("openai-format/orca_dpo_*", 284, DPO),
    ("sharegpt", 500, {}),
    ("banking77/train.csv", 10003, INTENTS),
    ("clinc150/data_full.json", 15000, {"data.columns": {"input": 0, "output": 1}}),
    ("clinc-banking/train.jsonl", 1500, {}),
    ("preference/pairs.jsonl", 888, DPO),
    ("preference/pairs.jsonl", 2 * 888 - 52, {"train.method": {"kind": "kto"}}),
    ("preference/testset-v1.json", 999, {"data.columns": {"output": "response1"}}),
    ("oasst-zh/oaast_sft_zh.json", 689, {}),
    ("oasst-zh/oaast_rm_zh.json", 775, DPO),
    ("text", 20175, CPT),
]


@pytest.mark.parametrize(("name", "rows", "changes"), SETS, ids=[each[0] for each in SETS])
def test_a_real_set_loads_and_its_counts_add_up(bench, name, rows, changes):
    path = shared_data(name.partition("/")[0]).parent / name
    metrics = Shards(bench, {"data.path": str(path), **changes}).metrics
    assert metrics["rows_read"] == rows
    # Three of the ranked rows have the same reply in first and in second place.
    assert metrics["dropped"].get("invalid", 0) == (3 if "oaast_rm" in name else 0)
    if name == "dolly":  # Eight lines repeat, and seven more differ only in their category.
        assert metrics["dropped"] == {"exact_duplicate": 15}


def test_a_folder_laid_out_as_a_hub_data_set_is_read(bench):
    folder = shared_data("lm-eval/openai/gsm8k")
    source = {"data.source": "hf", "data.hf_id": str(folder), "data.split": "test"}
    on_disk = Shards(bench, {"data.path": str(shared_data("gsm8k/test.jsonl"))})
    assert Shards(bench, source).files() == on_disk.files()
