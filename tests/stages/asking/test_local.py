"""A teacher that xtrain runs itself, on the tiny model."""

import json
import shutil
import weakref
from contextlib import contextmanager
from types import SimpleNamespace

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.product import MORE, TEST, built, gated_recipe, run_here, xtrain
from tests.tiny import TOPICS, write_jsonl
from xtrain_dagster.base.device import Device
from xtrain_dagster.base.errors import UsageError
from xtrain_dagster.inference.answering import Answering
from xtrain_dagster.inference.engine import UNENDED
from xtrain_dagster.pipeline.automation.stamp import watched
from xtrain_dagster.releases.registry import Registry
from xtrain_dagster.stages.asking import local
from xtrain_dagster.stages.asking.local_pins import pin_local
from xtrain_dagster.stages.asking.pins import pin_asked
from xtrain_dagster.stages.asking.request import Request

RELEASE = "release:tiny"


def asking(text, **more):
    return Request(({"role": "user", "content": text},), (), **more)


def student(bench, teacher, name="student", **options):
    return bench.invocation({"data.generate": "answers", "teacher": teacher}, name, **options)


def pinned(invocation):
    return pin_asked(invocation, invocation.recipe.teacher, "teacher")


@contextmanager
def opened(bench, teacher, **served):
    invocation = student(bench, teacher)
    model = pinned(invocation)
    model = model.model_copy(update={"local": model.local.model_copy(update=served)})
    with local.open_local(model, invocation, bench.transcript) as backend:
        yield backend


def replies(backend, requests):
    found = {}
    backend.answer(requests, found.__setitem__)
    return [found[n] for n in range(len(requests))]


def copy_of(bench, name):
    return shutil.copytree(bench.model, bench.folder / name)


def test_a_release_answers_as_transformers_does_and_is_held_only_while_in_use(released):
    folder = released.folder / "home/releases/tiny/live/model"
    tokenizer = AutoTokenizer.from_pretrained(folder)
    reference, registry = AutoModelForCausalLM.from_pretrained(folder), Registry(folder.parents[1])
    requests = [asking(row["prompt"]) for row in TEST[:6]]
    with opened(released, {"model": RELEASE, "max_tokens": 8}) as backend:
        found, engine = replies(backend, requests), weakref.ref(backend.engine)
        assert registry.held() == {1}
    assert (registry.held(), engine()) == (set(), None)
    for request, reply in zip(requests, found, strict=True):
        ids = tokenizer.apply_chat_template(request.turns, add_generation_prompt=True)["input_ids"]
        new = reference.generate(torch.tensor([ids]), max_new_tokens=9)[0, len(ids) :]
        assert (reply.text, reply.failure) == (tokenizer.decode(new[:-1]), None)
        assert (reply.prompt_tokens, reply.completion_tokens) == (len(ids), len(new))
        assert reply.seconds > 0


def test_labels_and_schemas_hold_and_an_answer_that_does_not_end_is_cut_off(bench):
    schema = {"type": "object", "properties": {"a": {"const": 1}}, "required": ["a"]}
    requests = [
        asking("red pear", labels=(*TOPICS,)),
        asking("red pear", max_tokens=3),
        asking("red pear", schema=schema),
    ]
    with opened(bench, {"model": str(bench.model), "max_tokens": 200}) as backend:
        label, free, held = replies(backend, requests)
    assert label.text in TOPICS
    assert (free.text, free.failure, free.completion_tokens) == ("", "cut off", 4)
    assert json.loads(held.text) == {"a": 1}


def test_its_own_system_prompt_and_labels_serve_a_request_that_has_none(bench):
    answering = Answering(system_prompt="red " * 20, labels=("fruit", "tool"))
    turns = ({"role": "system", "content": "old"}, {"role": "user", "content": "saw"})
    with opened(bench, str(bench.model), answering=answering) as backend:
        bare, own = replies(backend, [asking("saw"), Request(turns, (), labels=("goat", "otter"))])
    assert bare.text in answering.labels
    assert own.text in ("goat", "otter")
    assert bare.prompt_tokens == own.prompt_tokens + 20


def test_a_prompt_that_is_too_long_or_that_the_template_refuses_fails_alone(bench):
    folder = copy_of(bench, "fussy")
    config, template = folder / "config.json", folder / "chat_template.jinja"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"max_position_embeddings": 64}))
    rule = "{% if 'plum' in messages[0].content %}{{ raise_exception('no plums') }}{% endif %}"
    template.write_text(rule + template.read_text())
    requests = [asking(text, labels=(*TOPICS,)) for text in ("red " * 70, "plum", "saw")]
    with opened(bench, "fussy") as backend:
        long, refused, fine, cut = replies(backend, [*requests, asking("red " * 40)])
    assert (long.failure, refused.failure, fine.failure) == ("too long", "refused", None)
    assert "the model reads 64" in long.cause
    assert "no plums" in refused.cause
    assert cut.failure == "cut off"
    assert cut.prompt_tokens + cut.completion_tokens <= 64


def test_replies_are_handed_over_batch_by_batch(bench, monkeypatch):
    monkeypatch.setattr(local, "LABELLED_AT_ONCE", 2)
    found, choose = [], local.choose_labels

    def dies_in_the_second(*arguments):
        if found:
            raise KeyboardInterrupt
        return choose(*arguments)

    monkeypatch.setattr(local, "choose_labels", dies_in_the_second)
    requests = [asking(row["prompt"], labels=(*TOPICS,)) for row in TEST[:5]]
    with pytest.raises(KeyboardInterrupt), opened(bench, str(bench.model)) as backend:
        backend.answer(requests, lambda position, _: found.append(position))
    assert len(found) == 2


def test_the_identity_holds_what_decides_a_reply_and_no_place_or_device(bench):
    model = pinned(student(bench, str(bench.model))).local
    card = Device(kind="cuda", name="H100", arch="sm_90", memory_bytes=80 * 2**30)
    elsewhere = pinned(student(bench, str(copy_of(bench, "moved")), device=card)).local
    assert (elsewhere.identity, elsewhere.dtype) == (model.identity, "bfloat16")
    changes = [
        {"answering": Answering(system_prompt="Be brief.")},
        {"answering": Answering(labels=("a", "b"))},
        {"answering": Answering(answer_schema={"type": "string"})},
        {"template_variables": {"enable_thinking": False}},
    ]
    assert len({model.model_copy(update=each).identity for each in [{}, *changes]}) == 5


@pytest.mark.slow
def test_only_a_release_that_answers_differently_is_a_new_teacher(released):
    def seen():
        invocation = student(released, RELEASE)
        return pinned(invocation).name, pinned(invocation).identity, watched(invocation).model

    _, *first = seen()
    built(run_here(gated_recipe(released, {"serve.port": 9001})))
    assert seen() == ("release:tiny@2", *first)
    built(run_here(gated_recipe(released, {"data.labels": "auto"})))
    name, *third = seen()
    assert name == "release:tiny@3"
    assert not {*first} & {*third}
    with pytest.raises(UsageError, match="answers only with its labels"):
        pin_local(student(released, RELEASE), RELEASE, "eval.judge.model")


def test_the_sensor_watches_the_teachers_weights(bench):
    folder = copy_of(bench, "big")
    before = watched(student(bench, "big"))
    assert watched(student(bench, "big")) == before
    (folder / "generation_config.json").write_text("{}")
    after = watched(student(bench, "big"))
    assert after.data == before.data
    assert after.model != before.model


def test_what_cannot_work_is_refused_as_it_is_pinned(released):
    def refuses(message, teacher, name="student"):
        with pytest.raises(UsageError, match=f"teacher.model: .*{message}"):
            pinned(student(released, teacher, name))

    (copy_of(released, "base") / "chat_template.jinja").unlink()
    refuses("has no chat template", "base")
    refuses("absent has no live release", "release:absent")
    (released.folder / "home/releases/tiny/live/model/model.safetensors").write_text("")
    refuses("release:tiny@1 is damaged", RELEASE)
    released.recipe({"model.name": "release:student"})
    refuses("student, tiny, student", RELEASE)
    refuses("its own release", RELEASE, name="tiny")


@pytest.mark.llama
def test_a_gguf_release_is_asked_through_llama_cpp(released_gguf):
    with opened(released_gguf, RELEASE) as backend:
        assert type(backend.engine).__name__ == "LlamaEngine"
        found = replies(backend, [asking(row["prompt"]) for row in TEST])
    right = [reply.text == row["completion"] for reply, row in zip(found, TEST, strict=True)]
    gate = Registry(released_gguf.folder / "home/releases/tiny").usable().scores["topics"]
    assert 100 * sum(right) / len(right) == pytest.approx(gate, abs=0.01)


def test_an_adapter_is_asked_with_its_base(released):
    adapter = released.folder / "home/releases/tiny/live/checkpoint/adapter"
    requests = [asking(row["prompt"], max_tokens=8) for row in TEST[:8]]
    with opened(released, str(adapter.resolve())) as backend:
        unmerged = replies(backend, requests)
    with opened(released, RELEASE) as backend:
        served = replies(backend, requests)
    assert [each.text for each in unmerged] == [each.text for each in served]
    assert {each.text for each in served} <= {*TOPICS}


@pytest.mark.parametrize(
    ("written", "text", "failure"),
    [
        ("<think>a pear is food</think>\n\nfruit", "fruit", None),
        ("<think>a pear is food</think>", "", "empty"),
        (UNENDED + "<think>a pear is", "", "cut off"),
    ],
)
def test_reasoning_is_no_part_of_a_reply(bench, written, text, failure):
    with opened(bench, str(bench.model)) as backend:
        backend.engine = SimpleNamespace(generate=lambda *_: [written])
        (reply,) = replies(backend, [asking("pear")])
    assert (reply.text, reply.failure) == (text, failure)


@pytest.mark.slow
def test_a_release_writes_a_students_rows_in_a_worker(released):
    prompts = [{"prompt": row["prompt"]} for row in MORE]
    write_jsonl(released.folder / "recipes/prompts.jsonl", prompts)
    changes = {"data.path": "prompts.jsonl", "data.generate": "answers", "teacher": RELEASE}
    released.recipe(changes | {"data.labels": [*TOPICS]}, "student")
    done = xtrain("run", "student", "--to", "source_rows", "--json")
    assert done.returncode == 0, done.stderr
    metrics = json.loads(done.stdout)["stages"]["written_rows"]["metrics"]
    assert (metrics["teacher"], metrics["written"]) == ("release:tiny@1", len(MORE))
