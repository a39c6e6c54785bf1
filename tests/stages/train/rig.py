"""The training stages on token rows that a test writes itself."""

import json
import random
import shutil
import uuid
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace

import pyarrow as pa
import pyarrow.parquet as pq
import torch
from safetensors.torch import load_file
from transformers import AutoTokenizer

from tests.tiny import TOPICS, topic_rows
from xtrain_dagster.base.hashing import hash_value
from xtrain_dagster.core.stage import Job, run_build
from xtrain_dagster.stages.train.batches import Steps
from xtrain_dagster.stages.train.fast.choice import choose_path
from xtrain_dagster.stages.train.history import History
from xtrain_dagster.stages.train.learner import load_learner
from xtrain_dagster.stages.train.objectives.objective import Setup, make_objective
from xtrain_dagster.stages.train.plan import Tuning
from xtrain_dagster.stages.train.stages import AUTOTUNE_PLAN, CHECKPOINT
from xtrain_dagster.stages.train.tuning import NEVER
from xtrain_dagster.store.entry import Output


@dataclass
class Trained:
    path: Path
    output: Output

    @property
    def metrics(self):
        return self.output.metrics

    @property
    def notices(self):
        return "\n".join(self.output.notices)

    @property
    def history(self):
        return History.read(self.path / "history.json")

    @property
    def weights(self):
        return load_file(next(self.path.glob("*/*.safetensors")))

    def curve(self, name="loss"):
        return [point[name] for point in self.history.curve]


def token_rows(model, kind, count=16, seed=0):
    """The topic task, in the columns that `token_shards` has for this method."""
    tokenizer, rng, rows = AutoTokenizer.from_pretrained(model), random.Random(seed), []

    def reply(text):
        return [*tokenizer.encode(text), tokenizer.eos_token_id]

    for number, row in enumerate(topic_rows(count, seed)):
        words = " ".join(row["prompt"].split()[number % 3 :])
        messages = [{"role": "user", "content": words}]
        prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
        good = reply(" ".join([row["completion"]] * (1 + number % 2)))
        bad = reply(rng.choice([topic for topic in TOPICS if topic != row["completion"]]))
        if kind in ("dpo", "orpo"):
            columns = {"prompt_ids": prompt, "chosen_ids": good, "rejected_ids": bad}
        elif kind == "kto":
            label = number % 4 < 2
            columns = {
                "prompt_ids": prompt,
                "completion_ids": good if label else bad,
                "label": label,
            }
        elif kind in ("grpo", "gspo"):
            texts = {"messages": json.dumps(messages), "tools": "[]", "answer": row["completion"]}
            columns = {"prompt_ids": prompt, **texts}
        else:
            mask = [kind == "cpt"] * len(prompt) + [True] * len(good)
            columns = {"input_ids": prompt + good, "loss_mask": mask}
        rows.append({"id": f"row{seed}x{number}", **columns})
    return rows


def checkpoint_job(bench, changes=None, rows=None, validation=None, plan=None):
    invocation = bench.invocation(changes)
    pins = CHECKPOINT.pin(invocation)
    rows = rows or token_rows(bench.model, invocation.recipe.train.method.kind)
    shards, out = _new_folder(bench), _new_folder(bench)
    AutoTokenizer.from_pretrained(bench.model).save_pretrained(shards / "tokenizer")
    for split, content in {"train": rows, "eval": validation}.items():
        if content:
            pq.write_table(pa.Table.from_pylist(content), shards / f"{split}-00000.parquet")
    inputs = {"token_shards": SimpleNamespace(path=shards), "data_check": None}
    inputs |= {"autotune_plan": plan} if plan else {}
    key = hash_value([CHECKPOINT.settings(invocation.recipe), pins.content(), rows, validation])[
        :32
    ]
    return Job(invocation, pins, CHECKPOINT.inputs(inputs), key, out)


def train(bench, changes=None, rows=None, validation=None, plan=None, reporter=None):
    job = checkpoint_job(bench, changes, rows, validation, plan)
    return stored(job, run_build(CHECKPOINT.build, job, reporter or bench.transcript))


def stored(job, output):
    """The store drops a run's state once it has the result, and these jobs go around it."""
    shutil.rmtree(job.invocation.store.state_folder(job.key))
    return Trained(job.out, output)


def autotune(bench, changes=None):
    invocation = bench.invocation({"autotune.enabled": True, **(changes or {})})
    job = Job(invocation, AUTOTUNE_PLAN.pin(invocation), {}, "plan", _new_folder(bench))
    return Trained(job.out, run_build(AUTOTUNE_PLAN.build, job, bench.transcript))


def _new_folder(bench):
    folder = bench.folder / uuid.uuid4().hex
    folder.mkdir()
    return folder


def learner_for(bench, changes=None, dtype="float32", **tuning):
    """The model as training loads it, with adapters moved off zero so that all gradients count."""
    invocation = bench.invocation(changes)
    settings = {"micro_batch_tokens": 64, "recompute_above": NEVER, "threads": 1, **tuning}
    recipe = invocation.recipe
    learner = load_learner(
        recipe, invocation.base_model(), invocation.device, dtype, Tuning(**settings)
    )
    for name, weight in learner.trained.items():
        if "lora_B" in name or "lora_embedding_A" in name:
            torch.nn.init.normal_(weight, std=0.05)
    return learner, recipe


def objective_for(bench, changes, rows):
    learner, recipe = learner_for(bench, changes)
    setup = Setup(
        path=choose_path(learner, recipe),
        file=bench.invocation(changes).file,
        tokenizer=AutoTokenizer.from_pretrained(bench.model),
        steps=Steps(pa.Table.from_pylist(rows), recipe),
        validation=None,
        state=_new_folder(bench),
        reporter=bench.transcript,
    )
    return make_objective(setup), learner


def take_gradients(model):
    gradients = {name: p.grad for name, p in model.named_parameters() if p.grad is not None}
    model.zero_grad()
    assert any(gradient.abs().max() > 1e-4 for gradient in gradients.values())
    return gradients
