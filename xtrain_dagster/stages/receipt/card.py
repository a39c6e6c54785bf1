"""The model card: a release's `README.md`, which quotes nothing but its receipt."""

import json
import re
import shlex
from collections import Counter
from collections.abc import Iterator
from typing import Any

import yaml

from xtrain_dagster.base.markdown import code_block, table
from xtrain_dagster.base.numbers import score_text
from xtrain_dagster.base.redaction import HIDDEN
from xtrain_dagster.inference.answering import Answering
from xtrain_dagster.models.config import CAUSAL, MULTIMODAL
from xtrain_dagster.models.weights import GGUF
from xtrain_dagster.personal_data.redaction import PLACEHOLDERS
from xtrain_dagster.recipe.schema import Recipe
from xtrain_dagster.releases.receipt import Receipt, TeacherRecord
from xtrain_dagster.stages.bundle.stages import SERVING_BUNDLE, BundleMetrics
from xtrain_dagster.stages.data.metrics import DatasetMetrics, TokenMetrics, drops_text
from xtrain_dagster.stages.data.redacting.counts import kinds_of, replaced_notices
from xtrain_dagster.stages.data.stages import DATASET_SHARDS, SOURCE_ROWS, TOKEN_SHARDS
from xtrain_dagster.stages.data_check.stages import DATA_CHECK, CheckMetrics
from xtrain_dagster.stages.evaluate.figures import GateMetrics, TaskFigures
from xtrain_dagster.stages.evaluate.stages import EVAL_REPORT
from xtrain_dagster.stages.quantize.gguf.schemes import types_text
from xtrain_dagster.stages.quantize.stages import QUANTIZED_WEIGHTS, QuantizedMetrics
from xtrain_dagster.stages.receipt.licences import licence_fields
from xtrain_dagster.stages.receipt.lineage import DataOrigin, data_origins
from xtrain_dagster.stages.train.metrics import CheckpointMetrics
from xtrain_dagster.stages.train.stages import CHECKPOINT

GGUF_TAGS = ("gguf", "llama.cpp")
USAGE = """\
from transformers import {loader}, AutoTokenizer

name = {name!r}  # this repository's id, or a folder that holds a copy
tokenizer = AutoTokenizer.from_pretrained(name{trust})
model = {loader}.from_pretrained(name{trust})
messages = {messages!r}
inputs = tokenizer.apply_chat_template(
    messages, add_generation_prompt=True, return_tensors="pt", return_dict=True{variables}
)
answer = model.generate(**inputs, max_new_tokens=128)[0, inputs["input_ids"].shape[1] :]
print(tokenizer.decode(answer, skip_special_tokens=True))"""


def model_card(receipt: Receipt, answering: Answering) -> str:
    # Without the fields that a receipt leaves out, `publish` is not a valid section.
    recipe = Recipe.model_validate({**receipt.recipe, "publish": {}})
    gate = GateMetrics.of(
        receipt.stages.get(QUANTIZED_WEIGHTS.name) or receipt.stages[EVAL_REPORT.name]
    )
    origins = data_origins(recipe, receipt.stages[SOURCE_ROWS.name].ingredients)
    header = yaml.safe_dump(_metadata(receipt, recipe, gate, origins), sort_keys=False)
    paragraphs = [
        f"---\n{header}---",
        f"# {_text(recipe.meta.run_name)}",
        _text(recipe.meta.description),
        table(["Made", ""], _facts(receipt, recipe), _text),
        "## Scores",
        *_scores(receipt, gate),
        "## Training data",
        *_data(receipt, origins),
        "## Usage",
        *_usage(receipt, recipe, answering),
        "## Provenance",
        "`receipt.json` is a signed in-toto Statement of what these files were made from, and "
        f"`model.sig` an OpenSSF model signature. The signing key's id is `{receipt.key_id}`. "
        "Get that key from the publisher: the copy here cannot vouch for itself.",
        code_block("xtrain verify FOLDER --key signing.pub"),
    ]
    return "\n\n".join(filter(None, paragraphs)) + "\n"


def _metadata(
    receipt: Receipt, recipe: Recipe, gate: GateMetrics, origins: list[DataOrigin]
) -> dict[str, Any]:
    results = [
        {
            "task": {"type": "text-generation"},
            "dataset": {"name": name, "type": re.sub(r"[^\w.-]+", "-", name, flags=re.ASCII)},
            "metrics": [{**_metric_fields(task), "value": task.score}],
        }
        for name, task in gate.tasks.items()
        if task.score is not None
    ]
    fields = {
        **licence_fields(recipe.meta.license),
        "base_model": receipt.base_model.hub_id,
        "datasets": sorted({each.hub_id for each in origins if each.hub_id}),
        "library_name": "gguf" if recipe.quantize.is_gguf else "transformers",
        "pipeline_tag": "text-generation",
        "tags": [
            "xtrain",
            recipe.train.method.kind,
            *(["synthetic-data"] if receipt.written_rows else []),
            *(GGUF_TAGS if recipe.quantize.is_gguf else ()),
        ],
        "model-index": [{"name": recipe.meta.run_name, "results": results}] if results else None,
    }
    return {name: value for name, value in fields.items() if value}


def _metric_fields(task: TaskFigures) -> dict[str, str]:
    if not (task.agreement_with or task.judge):
        return {"type": task.metric}
    return {"type": "agreement" if task.agreement_with else task.metric, "name": _metric(task)}


def _metric(task: TaskFigures) -> str:
    marking = f"judged by {task.judge}" if task.judge else task.metric
    return f"agreement with {task.agreement_with} ({marking})" if task.agreement_with else marking


def _facts(receipt: Receipt, recipe: Recipe) -> Iterator[tuple[str, object]]:
    base, parent, trained = receipt.base_model, receipt.parent, receipt.stages[CHECKPOINT.name]
    yield "By", recipe.meta.project
    name = base.name.replace(f"{HIDDEN}/", "the publisher's own copy of ")
    yield "From", f"{name} at {base.commit}" if base.commit else name
    if parent and parent.warm_start:
        yield "Continued from", f"release {parent.release}"
    yield "Method", f"{recipe.train.method.kind}, {CheckpointMetrics.of(trained).steps} steps"
    if trained.origin:
        yield "Device", trained.origin.device.name
    if quantized := receipt.stages.get(QUANTIZED_WEIGHTS.name):
        export = QuantizedMetrics.of(quantized)
        yield "Quantized to", export.scheme
        if export.weights_by_type:
            yield "Weights' types", types_text(export.weights_by_type)
    yield "Licence", recipe.meta.license or "None is stated"
    yield "Base model's licence", base.license or "Not known here: see the base model's own terms"
    for teacher in receipt.teachers:
        licence = teacher.weights and teacher.weights.license
        yield "Teacher", teacher.description
        yield "Teacher's licence", licence or "Not known here: see the teacher's own terms"
    if receipt.judge:
        yield "Judge", receipt.judge.description


def _scores(receipt: Receipt, gate: GateMetrics) -> Iterator[str]:
    rows = [
        (name, _metric(t), t.items, score_text(t, t.baseline), score_text(t, t.score))
        for name, t in gate.tasks.items()
    ]
    if rows:
        yield table(["Task", "Metric", "Items", "Baseline", "These weights"], rows, _text)
    if any(task.agreement_with for task in gate.tasks.values()):
        yield "Agreement is measured against answers that a teacher wrote, which may be wrong."
    if receipt.override_reason:
        reason = _text(receipt.override_reason)
        yield f"**The regression gate refused this model.** An operator released it: {reason}"
    elif gate.verdict == "pass":
        yield "It passed the regression gate."
    else:
        yield "No gate has judged it."


def _data(receipt: Receipt, origins: list[DataOrigin]) -> Iterator[str]:
    yield table(["Field", "Source"], [(each.field, each.description) for each in origins], _text)
    counts = DatasetMetrics.of(receipt.stages[DATASET_SHARDS.name])
    tokenised = TokenMetrics.of(receipt.stages[TOKEN_SHARDS.name])
    dropped = drops_text(Counter(counts.dropped) + Counter(tokenised.dropped))
    yield (
        f"Of {counts.rows_read:,} rows read, {tokenised.train_rows:,} were kept for "
        f"training, {tokenised.eval_rows:,} for validation and {counts.test_rows:,} for the "
        f"gate. Dropped: {dropped or 'none'}."
    )
    yield from map(_text, replaced_notices(receipt.stages[SOURCE_ROWS.name]))
    if teachers := [each for each in receipt.teachers if each.rows]:
        yield (
            f"{sum(each.rows for each in teachers):,} of the {receipt.trained_rows:,} rows that "
            f"these weights were trained on are model-written: {'; '.join(map(_share, teachers))}. "
            "A teacher's licence, or its provider's terms, may bind a model that is trained on "
            "what it wrote."
        )
    if CheckMetrics.of(receipt.stages[DATA_CHECK.name]).findings:
        yield "The check before training found something wrong, and an operator accepted the data."
    if isinstance(cids := receipt.measured.get("dataset_cids"), dict):
        yield "These CIDs identify the prepared rows, which are not published."
        yield table(["Shard", "CID"], cids.items(), _text)


def _share(teacher: TeacherRecord) -> str:
    share = f"{teacher.rows:,} by {_text(teacher.name)}"
    if teacher.inherited_rows:
        return f"{share}, {teacher.inherited_rows:,} of them in earlier releases only"
    return share


def _usage(receipt: Receipt, recipe: Recipe, answering: Answering) -> Iterator[str]:
    usage = _with_llama_cpp if recipe.quantize.is_gguf else _with_transformers
    is_the_recipes = answering.system_prompt == recipe.data.system_prompt
    yield from usage(receipt, recipe, answering.system_prompt if is_the_recipes else None)
    if answering.system_prompt and not is_the_recipes:
        yield (
            "It needs the system prompt that its training rows share, and was scored with it. "
            "This card quotes no row, so the example above lacks it."
        )
    yield from _held_to(recipe, answering)
    if kinds := kinds_of(answering.redaction):
        yield (
            "It was trained and scored on prompts in which personal data is replaced with "
            f"{', '.join(f'`{PLACEHOLDERS[kind]}`' for kind in kinds)}, as `xtrain serve` replaces "
            "it. Used as above, nothing does that: put in the placeholders yourself."
        )
    if any(name.startswith("adapter/") for name in receipt.stages[CHECKPOINT.name].files):
        yield "The weights have the adapter merged in. `adapter/` holds it alone, for PEFT."


def _held_to(recipe: Recipe, answering: Answering) -> Iterator[str]:
    if answering.labels:
        limit = f"its {len(answering.labels):,} labels"
    elif answering.answer_schema is not None:
        limit = "a JSON schema"
    else:
        return
    yield (
        f"When it was scored, its answers were held to {limit}, as `xtrain serve` holds them. "
        "Used as above it writes freely, and may score lower."
    )
    if isinstance(recipe.data.labels, tuple):  # Those that `auto` found are the rows' text.
        yield f"The labels: {', '.join(map(_text, recipe.data.labels))}."


def _with_llama_cpp(receipt: Receipt, recipe: Recipe, system: str | None) -> Iterator[str]:
    command = ["llama-server", "--model", GGUF, "--jinja", "--temp", "0"]
    defaults = QuantizedMetrics.of(receipt.stages[QUANTIZED_WEIGHTS.name]).template_defaults
    if variables := defaults | recipe.model.chat_template_kwargs:
        command += ["--chat-template-kwargs", json.dumps(variables)]
    yield f"`{GGUF}` was scored through llama.cpp. In a folder that holds a copy of these files:"
    yield code_block(shlex.join(command))
    if system:
        yield "Send it the system prompt that it was trained with:"
        yield code_block(system)
    if "Modelfile" in receipt.stages[SERVING_BUNDLE.name].files:
        yield "For Ollama, `Modelfile` has the template, the system prompt and the stop rule:"
        yield code_block("ollama create NAME -f Modelfile")


def _with_transformers(receipt: Receipt, recipe: Recipe, system: str | None) -> Iterator[str]:
    variables = recipe.model.chat_template_kwargs
    hub = receipt.recipe["publish"]["hf"]
    messages = [{"role": "system", "content": system}] if system else []
    is_multimodal = BundleMetrics.of(receipt.stages[SERVING_BUNDLE.name]).multimodal
    yield code_block(
        USAGE.format(
            loader=MULTIMODAL if is_multimodal else CAUSAL,
            name=hub["repo"] if hub else ".",
            trust=", trust_remote_code=True" if recipe.model.trust_remote_code else "",
            messages=[*messages, {"role": "user", "content": "Hello"}],
            variables=f", **{variables!r}" if variables else "",
        )
    )
    if QUANTIZED_WEIGHTS.name in receipt.stages:
        yield "transformers needs `amd-quark` to load them, and vLLM `--quantization quark`."


def _text(value: object) -> str:
    """Escapes only what could begin markup, since a card is read as plain text too."""
    return re.sub(r"([\\`*_\[\]<>|&#~$])", r"\\\1", " ".join(str(value).split()))
