"""The recipe fields that a receipt and a card may hold. Any other is left out.

List a new field if it changes the weights: `xtrain verify --rerun` has only these.
"""

import re
from typing import Any

from xtrain_dagster.base.redaction import HIDDEN, TUNING_VARIABLES
from xtrain_dagster.recipe.overrides import with_value
from xtrain_dagster.stages.receipt.listed import Rule, each, fields, location, plain, verbatim


def _variables(variables: dict[str, str]) -> dict[str, str]:
    return {
        name: plain(value) if name in TUNING_VARIABLES else HIDDEN
        for name, value in variables.items()
    }


def _gateway(address: str) -> str:
    """Some gateways take their key in the path."""
    return address if re.fullmatch(r"https?://[^/@?#]+(/ipfs)?/?", address) else f"{HIDDEN}/"


def _source(names: str, **others: Rule) -> Rule:
    keep = fields(
        f"source hf_config revision streaming max_samples include_evolutions window_days "
        f"transform sample_by split feedback_of {names}",
        **dict.fromkeys(("path", "hf_id", "cid"), location),
        **dict.fromkeys(("columns", "id_column", "system_prompt"), verbatim),
        gateway=_gateway,
        **others,
    )

    def with_bare_cid(source: Any) -> Any:
        if isinstance(source, list):
            return [with_bare_cid(item) for item in source]
        if source.get("source") == "lighthouse":
            given = [name for name in ("cid", "path", "hf_id") if source.get(name)]
            source = source | {name: re.sub("^.*?/ipfs/", "", source[name]) for name in given}
        return keep(source)

    return with_bare_cid


_ADAPTER = "r alpha dropout target_modules"
_DATA = _source(
    "seq_len packing overlong eval_split test_split max_invalid_fraction decontaminate "
    "generate questions_per_passage quarantine",
    redact=fields("kinds names", names_model=location),
    dedupe=fields(
        "keep", minhash=fields("threshold"), semdedup=fields("threshold", model=location)
    ),
    shard=fields("num_shards"),
    eval_path=location,
    exclude=location,
    labels=verbatim,
    answer_schema=lambda given: verbatim(given) if isinstance(given, dict) else location(given),
    mix=_source("weight"),
)
_TRAIN = fields(
    "backend precision gradient_checkpointing logging_steps train_on_input shuffle save_steps "
    "max_runtime_seconds",
    method=fields(
        f"kind {_ADAPTER} quant_bits beta loss_type num_generations max_completion_tokens kl_coef "
        "sampler",
        adapter=fields(_ADAPTER),
        rewards=fields("name weight", pattern=verbatim),
    ),
    optimizer=fields("name lr lr_min betas weight_decay grad_clip"),
    schedule=fields("type warmup_ratio warmup_steps epochs max_steps max_steps_per_epoch"),
    batch=fields("per_device grad_accum global_size"),
    flash_attention=fields("backend"),
    fsdp=fields("enabled auto_wrap cpu_offload memory_efficient_wrap"),
    cpu_throttle=fields("percent nice_level omp_proc_bind"),
    warm_start=fields("enabled replay lr_scale full_every"),
    env=_variables,
)
_EVAL = fields(
    "max_new_tokens",
    harness=fields(
        "tasks fewshot limit allow_code_execution", data_dir=location, include_path=location
    ),
    suites=fields(
        "metric transform", name=verbatim, path=location, slices=verbatim, rubric=verbatim
    ),
    judge=fields("max_tokens", model=location, verdicts=location),
    regression=fields(
        "threshold_pct release_threshold_pct", baseline=location, per_task=each(plain)
    ),
)
listed_recipe = fields(
    meta=fields(
        "seed", project=verbatim, run_name=verbatim, license=verbatim, description=verbatim
    ),
    hardware=fields("name gfx_arch gpus nodes cpu_processes wait_minutes expected_hbm_gb"),
    autotune=fields("enabled budget_seconds policy"),
    model=fields(
        "revision attn_implementation torch_dtype trust_remote_code",
        name=location,
        chat_template=verbatim,
        chat_template_kwargs=verbatim,
    ),
    data=_DATA,
    # Never its url, its key's variable or its extra_body: a rerun asks no teacher and no judge.
    teacher=fields("max_tokens examples", model=location),
    train=_TRAIN,
    eval=_EVAL,
    quantize=fields("enabled scheme ptpc threshold_pct calibration_rows"),
    serve=fields(
        "backend reasoning_parser tool_call_parser tensor_parallel slots max_model_len port"
    ),
    publish=fields(
        hf=fields("repo private"),
        billing=fields(x402=fields("network asset price_per_1k_tokens pay_to")),
    ),
    receipt=fields("include"),
)


def listed_settings(settings: dict[str, Any]) -> dict[str, Any]:
    """The same list, for fields by their dotted names."""
    kept = {}
    for name, value in settings.items():
        path = name.split(".")
        value = listed_recipe(with_value({}, path, value, name))
        for part in path:
            if part not in value:
                break
            value = value[part]
        else:
            kept[name] = value
    return kept
