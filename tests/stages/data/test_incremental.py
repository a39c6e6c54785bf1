"""After any edits, the shards are those of a run from nothing."""

import random
import shutil

import pytest

from tests.bench import Bench
from tests.stages.data.rig import prose, qa
from tests.tiny import topic_rows, write_jsonl
from xtrain_dagster.stages.data.excluded_hashes import lasting_id
from xtrain_dagster.stages.data.wording import fingerprint

ROWS = [row | {"ticket": n} for n, row in enumerate(topic_rows(150))]
ROWS += [qa(prose(n // 2, 10) + "!" * (n % 2), "ok", ticket=200 + n) for n in range(20)]
SETTINGS = {
    "data.system_prompt": [None, "warm", "soft"],
    "data.transform": [None, "edit:apply"],
    "data.id_column": [None, "ticket"],
    "data.max_samples": [None, 45, 60],
    "data.eval_split": [None, 0.1],
    "data.dedupe": [{}, {"minhash": True}, {"minhash": True, "keep": "newest"}],
    "data.seq_len": [64, 128],
    "meta.seed": [1, 2],
}


class Project:
    def __init__(self, folder, model, seed):
        self.bench, self.rng = Bench(folder, model), random.Random(seed)
        self.changes = {name: self.rng.choice(values) for name, values in SETTINGS.items()}
        self.changes["data.exclude"] = "forget.txt"
        self.beside = self.bench.data.parent
        write_jsonl(self.bench.data / "0.jsonl", ROWS[:40])
        (self.beside / "edit.py").write_text("from middle import apply")
        (self.beside / "middle.py").write_text(
            "import leaf\ndef apply(row): return row | {'prompt': leaf.WORD + row['prompt']}"
        )
        self.edit_the_helper()
        self.exclude()

    def write_a_file(self):
        rows = self.rng.sample(ROWS, 25)
        rows[0] = rows[0] | {"completion": self.rng.choice(["", "other"])}
        write_jsonl(self.bench.data / f"{self.rng.randint(1, 3)}.jsonl", rows)

    def remove_a_file(self):
        (self.bench.data / f"{self.rng.randint(1, 3)}.jsonl").unlink(missing_ok=True)

    def edit_the_recipe(self):
        name = self.rng.choice([*SETTINGS])
        self.changes[name] = self.rng.choice(SETTINGS[name])

    def edit_the_helper(self):
        (self.beside / "leaf.py").write_text(f"WORD = {self.rng.choice(['', 'odd ', 'big '])!r}")

    def exclude(self):
        rows = self.rng.sample(ROWS[:40], self.rng.randint(0, 2))
        ids = [lasting_id(fingerprint(r["prompt"]), fingerprint(r["completion"])) for r in rows]
        (self.beside / "forget.txt").write_text("\n".join(ids))

    def shards(self):
        stages = self.bench.build("token_shards", self.changes)
        return {
            (stage, path.name): path.read_bytes()
            for stage in ("dataset_shards", "token_shards")
            for path in stages[stage].path.glob("*.parquet")
        }


@pytest.mark.parametrize(
    "seed", [pytest.param(n, marks=[pytest.mark.faults] if n >= 5 else []) for n in range(200)]
)
def test_incremental_shards_equal_those_from_nothing(tmp_path, tiny_model, seed):
    project = Project(tmp_path, tiny_model, seed)
    edits = [project.write_a_file, project.edit_the_recipe] * 2
    edits += [project.remove_a_file, project.edit_the_helper, project.exclude]
    for edit in project.rng.choices(edits, k=4):
        project.shards()
        edit()
    incremental = project.shards()
    shutil.rmtree(tmp_path / "home")
    assert project.shards() == incremental
