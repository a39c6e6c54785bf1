import json
import shutil
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest

from xtrain_dagster.base.errors import UsageError
from xtrain_dagster.base.home import Home
from xtrain_dagster.core.redacting import pin_redaction
from xtrain_dagster.personal_data import names
from xtrain_dagster.personal_data.redaction import Redaction
from xtrain_dagster.personal_data.redactor import Redactor
from xtrain_dagster.recipe.load import RecipeFile
from xtrain_dagster.recipe.schema import Recipe
from xtrain_dagster.stages.data import parallel

PEOPLE = ["Ada", "Love", "NAME"]
WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "##lace", "met", "and", *PEOPLE]


@pytest.fixture(scope="module")
def classifier(tmp_path_factory):
    """With no layers, it marks the tokens of PEOPLE wherever they stand."""
    import torch
    from transformers import BertConfig, BertForTokenClassification, BertTokenizer

    config = BertConfig(
        vocab_size=len(WORDS),
        hidden_size=2,
        num_hidden_layers=0,
        num_attention_heads=1,
        max_position_embeddings=32,
        id2label={0: "O", 1: "B-PER"},
    )
    model, folder = BertForTokenClassification(config), tmp_path_factory.mktemp("classifier")
    marks = torch.tensor([[0.0, 9.0] if word in PEOPLE else [9.0, 0.0] for word in WORDS])
    model.bert.embeddings.word_embeddings.weight.data = marks
    model.classifier.weight.data = torch.eye(2)
    model.save_pretrained(folder)
    vocabulary = {word: number for number, word in enumerate(WORDS)}
    BertTokenizer(vocab=vocabulary, do_lower_case=False).save_pretrained(folder)
    return folder


def pinned(model, folder):
    redact = {"names": True, "names_model": str(model)}
    data = {"source": "local", "path": ".", "redact": redact}
    fields = {"meta": {"project": "p", "run_name": "r"}, "model": {"name": "m"}, "data": data}
    recipe = Recipe.model_validate(fields)
    file = RecipeFile(name="r", path=folder / "r.yaml", sha256="", recipe=recipe)
    return pin_redaction(file, Home(folder / "home"))


@pytest.fixture
def redactor(classifier, tmp_path):
    return Redactor(pinned(classifier, tmp_path), Home(tmp_path / "home"))


def test_a_name_goes_as_whole_words_and_its_placeholder_stays(redactor):
    counts = Counter()
    once = redactor.text("Ada Lovelace's aunt met Ada-Mary, Ada@example.com", counts)
    assert (once, counts) == ("[NAME]'s aunt met [NAME], [EMAIL]", {"name": 2, "email": 1})
    assert redactor.text(once) == once
    assert redactor.value({"to": ["Ada", 1]}) == {"to": ["[NAME]", 1]}


def test_a_text_of_many_windows_loses_every_name(redactor):
    assert redactor.text("Ada Lovelace met and " * 50) == "[NAME] met and " * 50


def test_batches_threads_and_forks_give_what_one_call_gives(redactor, monkeypatch):
    texts = [f"{'and ' * n}Ada met" for n in range(12)]
    expected = [text.replace("Ada", "[NAME]") for text in texts]
    assert redactor.texts(texts) == expected
    with ThreadPoolExecutor(4) as pool:
        assert [*pool.map(redactor.text, texts)] == expected
    monkeypatch.setattr(parallel, "usable_cores", lambda: 2)
    assert [*parallel.ordered_map(redactor.text, texts)] == expected
    monkeypatch.setattr(names, "CLOSE_CALL", 99)
    assert redactor.texts(texts) == expected


def test_a_folders_model_is_found_in_a_moved_home(classifier, tmp_path, monkeypatch):
    stored = pinned(shutil.copytree(classifier, tmp_path / "mine"), tmp_path).model_dump_json()
    assert stored == pinned(classifier, tmp_path).model_dump_json()
    shutil.rmtree(tmp_path / "mine")
    (tmp_path / "home").rename(tmp_path / "moved")
    monkeypatch.setattr(names, "_loaded", {})
    redaction = Redaction.model_validate_json(stored)
    with pytest.raises(UsageError, match="is missing"):
        Redactor(redaction, Home(tmp_path / "home")).text("Ada")
    assert Redactor(redaction, Home(tmp_path / "moved")).text("Ada") == "[NAME]"


@pytest.mark.parametrize(
    ("changed", "cause"),
    [
        ({"architectures": ["LlamaForCausalLM"]}, "is no token classifier"),
        ({"id2label": {"0": "NOUN", "1": "VERB"}}, "has no label for people"),
    ],
)
def test_another_kind_of_model_is_refused_up_front(classifier, tmp_path, changed, cause):
    config = shutil.copytree(classifier, tmp_path / "other") / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | changed))
    with pytest.raises(UsageError, match=f"data.redact.names_model: .* {cause}"):
        pinned(config.parent, tmp_path)


def test_one_long_text_does_not_hold_up_another(classifier, tmp_path, monkeypatch):
    redactor = Redactor(pinned(classifier, tmp_path), Home(tmp_path / "home"))
    both, classify = threading.Barrier(2, timeout=10), names._classify

    def together(*arguments):
        both.wait()
        return classify(*arguments)

    monkeypatch.setattr(names, "_classify", together)
    with ThreadPoolExecutor(2) as pool:
        assert [*pool.map(redactor.text, ["Ada met"] * 2)] == ["[NAME] met"] * 2


@pytest.mark.slow
def test_the_default_model_finds_people_and_leaves_places(tmp_path):
    redaction = pinned("dslim/bert-base-NER", tmp_path)
    assert len(redaction.names.commit) == 40
    text = "My name is Ada Lovelace and I live in London. " + "It rained all day. " * 70
    expected = text.replace("Ada Lovelace", "[NAME]")
    assert Redactor(redaction).texts([text * 2, text]) == [expected * 2, expected]
