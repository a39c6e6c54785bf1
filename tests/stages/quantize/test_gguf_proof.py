"""GGUF files are really damaged here, and then compared with their source."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
from gguf import GGUFReader, GGUFValueType, GGUFWriter

from tests.bench import CPU
from tests.families.build import build_family
from tests.families.table import FAMILIES
from tests.llama import GGUF_RELEASE, export_gguf, weights_at
from tests.product import gated_recipe, run_here
from tests.tiny import build_model
from xtrain_dagster.base.errors import StageError, UsageError
from xtrain_dagster.models.tokenizer import CHATML
from xtrain_dagster.programs.llama_cpp import require_llama_cpp
from xtrain_dagster.recipe.schema import Model
from xtrain_dagster.stages.data.messages import turn
from xtrain_dagster.stages.data.row import Row
from xtrain_dagster.stages.data.tokens import template
from xtrain_dagster.stages.quantize.gguf.converter_source import ConverterSource
from xtrain_dagster.stages.quantize.gguf.file import GgufFile
from xtrain_dagster.stages.quantize.gguf.proof import prove_export
from xtrain_dagster.stages.quantize.gguf.starts import Starts
from xtrain_dagster.stages.quantize.stages import QUANTIZED_WEIGHTS
from xtrain_dagster.store.store import Store

pytestmark = pytest.mark.llama

TYPES = {
    bool: GGUFValueType.BOOL,
    int: GGUFValueType.UINT32,
    float: GGUFValueType.FLOAT32,
    str: GGUFValueType.STRING,
    list: GGUFValueType.ARRAY,
}
TOKENS = "tokenizer.ggml."


def rewrite(folder, changes=None, **tensors):
    """A change is a value, a function of the old one, or None to remove it."""
    reader = GGUFReader(shutil.move(folder / "model.gguf", folder / "before"))
    values = {key: field.contents() for key, field in reader.fields.items()}
    writer = GGUFWriter(folder / "model.gguf", values.pop("general.architecture"))
    for key, change in (changes or {}).items():
        values[key] = change(values[key]) if callable(change) else change
    for key, value in values.items():
        if value is not None and not key.startswith("GGUF."):
            writer.add_key_value(key, value, TYPES[type(value)])
    for tensor in reader.tensors:
        change = tensors.get(tensor.name.removesuffix(".weight"), np.array)
        writer.add_tensor(tensor.name, change(tensor.data))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def set_template(folder, change):
    """In the source and in the file alike."""
    path = folder / "chat_template.jinja"
    path.write_text(change(path.read_text()))
    rewrite(folder, {"tokenizer.chat_template": path.read_text()})


def prove(folder, *rows, **variables):
    model = Model(name="tiny", chat_template_kwargs=variables)
    return prove_export(weights_at(folder), model, rows, CPU)


def chat(prompt, reply="fruit"):
    return Row("id", "conversation", (turn("user", prompt), turn("assistant", reply)))


@pytest.fixture
def folder(tiny_gguf, tmp_path):
    return shutil.copytree(tiny_gguf, tmp_path / "model")


def test_a_sound_file_passes_also_once_it_is_written_again(folder):
    rewrite(folder)
    assert prove(folder, chat("red pear")) == []


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({TOKENS + "eos_token_id": 0}, "stop token .eos_token_id. is 0, and should be 2"),
        ({TOKENS + "eos_token_id": None}, "stop token"),
        ({"llama.rope.freq_base": 1e5}, "RoPE base is 100,000, and should be 10,000"),
        ({"llama.rope.scaling.factor": 4.0}, "RoPE scaling by 4"),
        ({"llama.rope.dimension_count": 8}, "RoPE turns 8 values"),
        ({"llama.context_length": 2048}, "context length is 2,048"),
        ({TOKENS + "add_bos_token": True, TOKENS + "bos_token_id": 1}, "second BOS"),
        ({TOKENS + "add_eos_token": True}, "second EOS"),
        ({"tokenizer.chat_template": None}, "chat template is not the model's"),
        ({TOKENS + "tokens": lambda old: [old[1], old[0], *old[2:]]}, "token 0 is '<.im_start.>'"),
        ({TOKENS + "token_type": lambda old: [1] * len(old)}, "has become an ordinary one"),
        ({TOKENS + "merges": lambda old: old[:1]}, "token ids differ"),
        ({TOKENS + "pre": "unheard-of"}, "does not start on it.*unheard-of"),
        ({TOKENS + "eot_token_id": 3}, "would stop at '!'"),
    ],
)
def test_damaged_metadata_is_refused(folder, changes, words):
    rewrite(folder, changes)
    with pytest.raises(StageError, match=words):
        prove(folder)


@pytest.mark.parametrize(
    ("rope", "words"),
    [
        ({"rope_theta": 1e5}, "RoPE base is 10,000, and should be 100,000"),
        ({"rope_type": "linear", "factor": 8.0}, "not linear by 8"),
        ({"rope_type": "llama3"}, "lacks the model's llama3 RoPE scaling"),
    ],
)
def test_rope_settings_that_the_file_lost_are_refused(folder, rope, words):
    rewrite(folder, {"llama.rope.freq_base": None})
    llama3 = {"low_freq_factor": 1, "high_freq_factor": 4, "original_max_position_embeddings": 512}
    rest = llama3 | {"factor": 8.0} if rope.get("rope_type") == "llama3" else {}
    edit(folder / "config.json", rope_parameters={"rope_theta": 1e4} | rest | rope)
    with pytest.raises(StageError, match=words):
        prove(folder)


def test_a_second_stop_token_must_be_in_the_file_too(folder):
    edit(folder / "generation_config.json", eos_token_id=[2, 1])
    with pytest.raises(StageError, match=r"not stop at the stop token '<\|im_start\|>'"):
        prove(folder)
    rewrite(folder, {TOKENS + "eot_token_id": 1})
    assert prove(folder) == []


def test_a_template_that_llama_cpp_cannot_read_is_refused_up_front(bench):
    QUANTIZED_WEIGHTS.pin(bench.invocation(GGUF_RELEASE))
    unreadable = {"model.chat_template": "{{ 1000 | filesizeformat }}" + CHATML}
    with pytest.raises(UsageError, match=r"model\.chat_template: .*filesizeformat"):
        QUANTIZED_WEIGHTS.pin(bench.invocation(GGUF_RELEASE | unreadable))


@pytest.mark.slow
def test_a_template_is_tried_with_its_fills_before_training(bench, monkeypatch):
    """The fill stands for one that an older llama.cpp cannot read."""
    monkeypatch.setattr(template, "_AS_TEXT", "{% set size = 1000 | filesizeformat %}")
    no_system = CHATML.replace("in messages", "in messages if message.role != 'system'")
    changes = {"model.chat_template": no_system, "data.system_prompt": "Be brief."}
    outcome = run_here(gated_recipe(bench, GGUF_RELEASE | changes))
    assert (outcome.exit_code, "filesizeformat" in outcome.error) == (2, True)
    assert outcome.error.count("model.chat_template: llama-server does not start") == 1
    stages = {path.parent.name for path in bench.invocation().store.root.glob("**/*/*")}
    assert ("token_shards" in stages, "checkpoint" in stages) == (True, False)


def test_a_server_that_is_older_than_the_converter_is_asked_what_it_knows(tmp_path):
    llama = require_llama_cpp("This test", converts=True)
    source, starts = ConverterSource(llama.converter), Starts(llama, Store(tmp_path))
    classes = ("MistralForCausalLM", "Qwen3MoeForCausalLM", "Gemma3ForConditionalGeneration")
    assert [*map(source.architecture, classes)] == ["llama", "qwen3moe", "gemma3"]
    assert starts.why_too_old("qwen3", "qwen2") is None
    assert "unknown model architecture: 'unheard'" in starts.why_too_old("unheard", "")
    assert "unknown pre-tokenizer type: 'unheard'" in starts.why_too_old("llama", "unheard")


def test_a_weight_that_overflowed_is_refused(folder):
    rewrite(folder, token_embd=lambda data: np.where(data == data.max(), np.inf, data))
    with pytest.raises(StageError, match=r"token_embd\.weight holds a NaN or an infinity"):
        prove(folder)


def test_a_file_that_was_cut_short_is_refused(folder):
    (path := folder / "model.gguf").write_bytes(path.read_bytes()[:-1000])
    with pytest.raises(StageError, match="no whole GGUF file"):
        prove(folder)


def test_the_template_is_compared_as_the_server_renders_it(folder):
    set_template(folder, lambda own: "{% if mood is defined %}{{ datetime }}{% endif %}" + own)
    assert prove(folder) == []
    with pytest.raises(StageError, match="renders the chat template as"):
        prove(folder, mood="glad")


def test_variables_that_the_server_would_set_keep_the_templates_own_values(folder):
    dated = '{% if date_string is not defined %}{% set date_string = "1 May" %}{% endif %}'
    thinks = "{% if enable_thinking %}<think></think>{% endif %}"
    set_template(folder, lambda own: dated + "{{ date_string }}" + own + thinks)
    assert prove(folder) == []


def test_rows_that_differ_only_in_white_space_at_their_ends_get_a_notice(folder):
    set_template(folder, lambda own: own.replace("message.content", "(message.content | trim)"))
    (notice,) = prove(folder, chat("red pear\u2003"), chat("old saw "))
    assert "1 of 2 sampled prompts" in notice


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    ["llama3_1", "gemma3", "gemma4", "granite", "phi4", "glm", "olmo3_instruct", "mistral_v0_3"],
)
def test_a_family_that_the_converter_alone_gets_wrong_is_exported(name, tmp_path):
    assert prove(export_gguf(build_family(tmp_path / "base", name), tmp_path / "model")) == []


@pytest.mark.slow
def test_a_prompt_that_begins_with_plain_text_gets_sentencepieces_space(tmp_path):
    base = build_family(tmp_path / "base", replace(FAMILIES["mistral_v0_3"], template=None))
    assert prove(export_gguf(base, tmp_path / "model")) == []


@pytest.mark.slow
def test_llama3s_rope_factors_are_compared(tmp_path):
    bands = {
        "low_freq_factor": 1.0,
        "high_freq_factor": 4.0,
        "original_max_position_embeddings": 512,
    }
    rope = {"rope_type": "llama3", "rope_theta": 5e5, "factor": 8.0} | bands
    folder = export_gguf(build_model(tmp_path / "base", rope_parameters=rope), tmp_path / "model")
    assert prove(folder) == []
    rewrite(folder, rope_freqs=np.ones_like)
    with pytest.raises(StageError, match="factors for llama3 RoPE scaling"):
        prove(folder)


@pytest.mark.slow
def test_an_export_is_the_same_wherever_it_is_made(tmp_path):
    base = build_model(tmp_path / "base", hidden_size=256, intermediate_size=256, head_dim=64)
    folders = [export_gguf(base, tmp_path / name, "gguf_q4_k_m") for name in ("one", "Two-7B-v2")]
    one, other = (folder / "model.gguf" for folder in folders)
    assert one.read_bytes() == other.read_bytes()
    assert GgufFile(one).weights_by_type().keys() == {"F32", "Q4_K", "Q6_K"}
