"""What is known of a GGUF export before any data is read. None of it needs llama.cpp."""

import json
from hashlib import sha256

import pytest
from pydantic import ValidationError
from sentencepiece import SentencePieceProcessor
from tokenizers import Tokenizer, pre_tokenizers

from tests.llama import weights_at
from xtrain_dagster.base.errors import UsageError
from xtrain_dagster.programs.llama_cpp import LlamaCpp
from xtrain_dagster.recipe.schema import Recipe
from xtrain_dagster.stages.quantize.gguf.checks import why_no_gguf
from xtrain_dagster.stages.quantize.gguf.pieces import BYTES, sentencepiece_model
from xtrain_dagster.stages.quantize.gguf.schemes import fallback_notice
from xtrain_dagster.stages.quantize.stages import QUANTIZED_WEIGHTS
from xtrain_dagster.store.store import Store

CONVERTER = """
TEXT_MODEL_MAP = {
    "LlamaForCausalLM": "llama",
}
MMPROJ_MODEL_MAP = {
    "TowerOnly": "tower",
}
def pre():
    chktxt = 'red 12 pears'
"""


def recipe(**sections):
    least = {"meta": {"project": "a", "run_name": "a"}, "model": {"name": "a/b"}}
    return Recipe.model_validate(least | {"data": {"source": "local", "path": "a"}} | sections)


def test_a_gguf_scheme_and_llama_cpp_imply_each_other():
    assert recipe(quantize={"scheme": "gguf_q4_k_m"}).serve.backend == "llama.cpp"
    assert recipe(serve={"backend": "llama.cpp"}).quantize.scheme == "gguf_q8_0"
    assert recipe(quantize={"scheme": "gguf_f16", "enabled": False}).serve.backend == "vllm-rocm"
    assert not recipe().model_fields_set & {"quantize", "serve"}


@pytest.mark.parametrize(
    ("quantize", "backend", "words"),
    [
        ({"scheme": "gguf_q8_0"}, "sglang", "served with llama.cpp, not sglang"),
        ({"scheme": "quark_fp8"}, "llama.cpp", "the release would be quark_fp8"),
        ({"enabled": False}, "llama.cpp", "would be unquantized"),
    ],
)
def test_a_server_that_cannot_read_the_scheme_is_refused(quantize, backend, words):
    with pytest.raises(ValidationError, match=words):
        recipe(quantize=quantize, serve={"backend": backend})


def test_quark_is_loaded_only_for_its_own_schemes():
    for scheme, is_loaded in (("quark_fp8", True), ("gguf_q8_0", False)):
        modules = QUANTIZED_WEIGHTS.torch_modules(recipe(quantize={"scheme": scheme}))
        assert any("quark" in name for name in modules) == is_loaded


def test_without_llama_cpp_a_run_is_told_how_to_get_it(bench, monkeypatch, tmp_path):
    monkeypatch.setenv("XTRAIN_BACKEND_LLAMA_CPP", str(tmp_path))
    invocation = bench.invocation({"quantize.enabled": True, "quantize.scheme": "gguf_q8_0"})
    with pytest.raises(UsageError, match=r"gguf_q8_0 needs llama.cpp.*backend install llama.cpp"):
        QUANTIZED_WEIGHTS.pin(invocation)


@pytest.fixture
def why_not(tiny_model, tmp_path):
    def ask(settings, splitter=None, *, is_known=False):
        config = json.loads((tiny_model / "config.json").read_text()) | settings
        (tmp_path / "config.json").write_text(json.dumps(config))
        tokenizer = Tokenizer.from_file(str(tiny_model / "tokenizer.json"))
        tokenizer.pre_tokenizer = splitter or tokenizer.pre_tokenizer
        tokenizer.save(str(tmp_path / "tokenizer.json"))
        digest = sha256(str(tokenizer.encode("red 12 pears").ids).encode()).hexdigest()
        (script := tmp_path / "convert.py").write_text(CONVERTER + (digest if is_known else ""))
        llama = LlamaCpp(server=script, quantizer=script, converter=script, version="0")
        return why_no_gguf(llama, weights_at(tmp_path), Store(tmp_path / "store"))

    return ask


def test_a_model_that_llama_cpp_lacks_or_would_run_wrongly_is_named(why_not):
    assert why_not({}) is None
    assert "does not know TowerOnly" in why_not({"architectures": ["TowerOnly"]})
    assert "this one has gelu" in why_not({"hidden_act": "gelu"})
    assert "at most 4096" in why_not({"model_type": "mistral", "sliding_window": 4096})
    unused = {"model_type": "qwen2", "sliding_window": 4096, "use_sliding_window": False}
    assert why_not(unused) is None


def test_an_unusual_tokenizer_is_refused_unless_the_converter_knows_its_hash(why_not):
    splitter = pre_tokenizers.Sequence([pre_tokenizers.Punctuation(), pre_tokenizers.ByteLevel()])
    assert "how the tokenizer of" in why_not({}, splitter)
    assert why_not({}, splitter, is_known=True) is None


@pytest.mark.parametrize(
    ("merges", "pieces"),
    [([["a", "b"], ["b", "c"]], ["ab", "c"]), ([["b", "c"], ["a", "b"]], ["a", "bc"])],
)
def test_sentencepiece_merges_in_the_order_of_the_tokenizers_merges(merges, pieces):
    texts = ["<unk>", *sorted(BYTES), "▁", "a", "b", "c", "ab", "bc"]
    bpe = {"vocab": {text: n for n, text in enumerate(texts)}, "merges": merges, "unk_token": None}
    model = sentencepiece_model({"model": bpe, "added_tokens": []})
    assert SentencePieceProcessor(model_proto=model).encode("abc", out_type=str) == ["▁", *pieces]


def test_types_other_than_the_schemes_own_are_said():
    assert fallback_notice("gguf_q4_k_m", {"Q4_K": 80, "Q6_K": 19, "F32": 1}) is None
    notice = fallback_notice("gguf_q4_k_m", {"Q4_K": 10, "Q5_0": 60, "Q8_0": 30})
    assert notice.endswith("The weights are 60% Q5_0, 30% Q8_0, 10% Q4_K.")
