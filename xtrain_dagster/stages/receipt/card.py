"""The model card: a release's `README.md`, written from its receipt and nothing else."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import yaml

from xtrain_dagster.base.markdown import code_block
from xtrain_dagster.base.redaction import HIDDEN
from xtrain_dagster.recipe.schema import Recipe
from xtrain_dagster.releases.receipt import Receipt
from xtrain_dagster.stages.receipt.licences import licence_fields
from xtrain_dagster.stages.receipt.lineage import DataOrigin, data_origins

USAGE = """\
from transformers import AutoModelForCausalLM, AutoTokenizer

name = {name!r}  # this repository's id, or a folder that holds a copy
tokenizer = AutoTokenizer.from_pretrained(name{trust})
model = AutoModelForCausalLM.from_pretrained(name{trust})
messages = {messages!r}
inputs = tokenizer.apply_chat_template(
    messages, add_generation_prompt=True, return_tensors="pt", return_dict=True{variables}
)
answer = model.generate(**inputs, max_new_tokens=128)[0, inputs["input_ids"].shape[1] :]
print(tokenizer.decode(answer, skip_special_tokens=True))"""


def model_card(receipt: Receipt) -> str:
    # Without the fields that a receipt leaves out, `publish` is not a valid section.
    recipe = Recipe.model_validate({**receipt.recipe, "publish": {}})
    gate = receipt.stages.get("quantized_weights") or receipt.stages["eval_report"]
    tasks: Any = gate.metrics.get("tasks") or {}
    origins = data_origins(recipe, receipt.stages["source_rows"].ingredients)
    header = yaml.safe_dump(_metadata(receipt, recipe, tasks, origins), sort_keys=False)
    paragraphs = [
        f"---\n{header}---",
        f"# {_text(recipe.meta.run_name)}",
        _text(recipe.meta.description),
        _table(["Made", ""], _facts(receipt, recipe)),
        "## Scores",
        *_scores(receipt, tasks, str(gate.metrics["verdict"])),
        "## Training data",
        *_data(receipt, origins),
        "## Usage",
        *_usage(receipt, recipe),
        "## Provenance",
        "`receipt.json` is a signed in-toto Statement of what these files were made from, and "
        f"`model.sig` an OpenSSF model signature. The signing key's id is `{receipt.key_id}`. "
        "Get that key from the publisher: the copy here cannot vouch for itself.",
        code_block("xtrain verify FOLDER --key signing.pub"),
    ]
    return "\n\n".join(filter(None, paragraphs)) + "\n"


def _metadata(
    receipt: Receipt, recipe: Recipe, tasks: dict[str, Any], origins: list[DataOrigin]
) -> dict[str, Any]:
    results = [
        {
            "task": {"type": "text-generation"},
            "dataset": {"name": name, "type": re.sub(r"[^\w.-]+", "-", name, flags=re.ASCII)},
            "metrics": [{"type": task["metric"], "value": task["score"]}],
        }
        for name, task in tasks.items()
        if task["score"] is not None
    ]
    fields = {
        **licence_fields(recipe.meta.license),
        "base_model": receipt.base_model.hub_id,
        "datasets": sorted({each.hub_id for each in origins if each.hub_id}),
        "library_name": "transformers",
        "pipeline_tag": "text-generation",
        "tags": ["xtrain", recipe.train.method.kind],
        "model-index": [{"name": recipe.meta.run_name, "results": results}] if results else None,
    }
    return {name: value for name, value in fields.items() if value}


def _facts(receipt: Receipt, recipe: Recipe) -> Iterator[tuple[str, object]]:
    base, parent, trained = receipt.base_model, receipt.parent, receipt.stages["checkpoint"]
    yield "By", recipe.meta.project
    name = base.name.replace(f"{HIDDEN}/", "the publisher's own copy of ")
    yield "From", f"{name} at {base.commit}" if base.commit else name
    if parent and parent.warm_start:
        yield "Continued from", f"release {parent.release}"
    yield "Method", f"{recipe.train.method.kind}, {trained.metrics['steps']} steps"
    if trained.origin:
        yield "Device", trained.origin.device.name
    if quantized := receipt.stages.get("quantized_weights"):
        yield "Quantized to", quantized.metrics["scheme"]
    yield "Licence", recipe.meta.license or "None is stated"
    yield "Base model's licence", base.license or "Not known here: see the base model's own terms"


def _scores(receipt: Receipt, tasks: dict[str, Any], verdict: str) -> Iterator[str]:
    def number(value: float | None) -> str:
        return "none" if value is None else f"{value:.4g}"

    rows = [
        (name, task["metric"], task["items"], number(task["baseline"]), number(task["score"]))
        for name, task in tasks.items()
    ]
    if rows:
        yield _table(["Task", "Metric", "Items", "Baseline", "These weights"], rows)
    if receipt.override_reason:
        reason = _text(receipt.override_reason)
        yield f"**The regression gate refused this model.** An operator released it: {reason}"
    else:
        yield "It passed the regression gate." if verdict == "pass" else "No gate has judged it."


def _data(receipt: Receipt, origins: list[DataOrigin]) -> Iterator[str]:
    yield _table(["Field", "Source"], [(each.field, each.description) for each in origins])
    counts: Any = receipt.stages["dataset_shards"].metrics
    tokenised: Any = receipt.stages["token_shards"].metrics
    fates = Counter(counts["dropped"]) + Counter(tokenised["dropped"])
    dropped = [f"{n:,} {why.replace('_', ' ')}" for why, n in fates.items()]
    yield (
        f"Of {counts['rows_read']:,} rows read, {tokenised['train_rows']:,} were kept for "
        f"training, {tokenised['eval_rows']:,} for validation and {counts['test_rows']:,} for the "
        f"gate. Dropped: {', '.join(dropped) or 'none'}."
    )
    if receipt.stages["data_check"].metrics["findings"]:
        yield "The check before training found something wrong, and an operator accepted the data."
    if isinstance(cids := receipt.measured.get("dataset_cids"), dict):
        yield "These CIDs identify the prepared rows, which are not published."
        yield _table(["Shard", "CID"], cids.items())


def _usage(receipt: Receipt, recipe: Recipe) -> Iterator[str]:
    system, variables = recipe.data.system_prompt, recipe.model.chat_template_kwargs
    hub = receipt.recipe["publish"]["hf"]
    messages = [{"role": "system", "content": system}] if system else []
    yield code_block(
        USAGE.format(
            name=hub["repo"] if hub else ".",
            trust=", trust_remote_code=True" if recipe.model.trust_remote_code else "",
            messages=[*messages, {"role": "user", "content": "Hello"}],
            variables=f", **{variables!r}" if variables else "",
        )
    )
    if "quantized_weights" in receipt.stages:
        yield "transformers needs `amd-quark` to load them, and vLLM `--quantization quark`."
    if any(name.startswith("adapter/") for name in receipt.stages["checkpoint"].files):
        yield "The weights have the adapter merged in. `adapter/` holds it alone, for PEFT."


def _table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = [header, ["---"] * len(header), *([*map(_text, row)] for row in rows)]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def _text(value: object) -> str:
    """Escapes only what could begin markup, since a card is read as plain text too."""
    return re.sub(r"([\\`*_\[\]<>|&#~$])", r"\\\1", " ".join(str(value).split()))
