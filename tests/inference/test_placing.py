from collections import Counter

import torch
from accelerate.utils import check_device_map
from transformers import AutoModelForCausalLM, Qwen3Config

from xtrain_dagster.base.device import Device
from xtrain_dagster.inference.placing import device_map, place_copies
from xtrain_dagster.pipeline.graph import STAGES
from xtrain_dagster.stages.asking.in_process import cards_of_copies

CARDS = [f"cuda:{n}" for n in range(4)]


def test_the_stages_that_score_lease_every_card():
    scoring = {"data_check", "baseline_report", "eval_report"}
    assert scoring <= {stage.name for stage in STAGES if stage.all_cards}


def test_as_many_copies_as_fit_get_cards_of_their_own():
    device = Device(kind="rocm", name="made-up card", count=5)
    assert cards_of_copies(device, 2) == [CARDS[:2], CARDS[2:]]
    assert cards_of_copies(Device(kind="cpu", name="CPU", count=2), 1) == [["cpu"]]


def test_copies_share_the_hosts_memory_and_move_alone(tiny_model):
    model = AutoModelForCausalLM.from_pretrained(tiny_model)
    moved, twin, last = place_copies(model, [["meta"], ["cpu"], ["cpu"]])
    assert (moved.device.type, last) == ("meta", model)
    assert twin.config is not model.config
    assert twin.lm_head.weight is twin.get_input_embeddings().weight
    assert [each.data_ptr() for each in twin.parameters()] == [
        each.data_ptr() for each in model.parameters()
    ]


def test_a_large_model_lies_evenly_on_its_cards_with_both_ends_on_the_first():
    shape = {"hidden_size": 5120, "intermediate_size": 25600, "num_hidden_layers": 64}
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(Qwen3Config(**shape))
    places, held = device_map(model, CARDS), Counter()
    check_device_map(model, places)
    for name, card in places.items():
        held[card] += sum(each.numel() for each in model.get_submodule(name).parameters())
    assert places["model.embed_tokens"] == places["lm_head"] == "cuda:0"
    assert sorted(held) == CARDS
    assert max(held.values()) < 1.05 * model.num_parameters() / 4
