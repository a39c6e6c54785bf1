"""Run by a program's own Python: loads each folder's configuration, and lists its unknown keys.

None of the three refuses a key that it does not know.
"""

import ast
import inspect
import json
import os
import re
import sys
from pathlib import Path
from pkgutil import resolve_name

import yaml


def axolotl(config):
    from axolotl.cli.config import load_cfg
    from axolotl.utils.schemas.config import AxolotlInputConfig
    from axolotl.utils.schemas.datasets import SFTDataset
    from axolotl.utils.schemas.fsdp import FSDPConfig
    from axolotl.utils.schemas.trl import TRLConfig
    from transformers.trainer_utils import SchedulerType
    from transformers.training_args import OptimizerNames

    loaded = load_cfg("axolotl.yaml")
    assert loaded.max_steps == config["max_steps"]
    OptimizerNames(loaded.optimizer), SchedulerType(loaded.lr_scheduler)
    parts = [
        (config, AxolotlInputConfig),
        (config["datasets"][0], SFTDataset),
        (config.get("trl", {}), TRLConfig),
        (config.get("fsdp_config", {}), FSDPConfig),
    ]
    return [key for part, schema in parts for key in part if key not in schema.model_fields]


def unsloth(config):
    import unsloth
    from peft import LoraConfig

    def known(file, owner, function):
        """As on a GPU. The CPU's class takes any keyword."""
        models = Path(unsloth.__file__).parent / "models"
        source = (models / file).read_text()
        kind = next(node for node in ast.parse(source).body if getattr(node, "name", "") == owner)
        found = next(node for node in kind.body if getattr(node, "name", "") == function)
        popped = re.findall(r'kwargs\.pop\(\s*"(\w+)"', (models / "loader_utils.py").read_text())
        return {*(argument.arg for argument in found.args.args), *popped}

    # The dataclass raises for a key that it lacks.
    resolve_name(config["trainer"].replace("Trainer", "Config"))(**config["args"])
    adapting = known("llama.py", "FastLlamaModel", "get_peft_model")
    parts = [
        (config, {"from_pretrained", "get_peft_model", "trainer", "args"}),
        (config["from_pretrained"], known("loader.py", "FastLanguageModel", "from_pretrained")),
        (
            config.get("get_peft_model", {}),
            adapting | set(inspect.signature(LoraConfig).parameters),
        ),
    ]
    return [key for part, keys in parts for key in part if key not in keys]


def torchtune(config):
    from omegaconf import OmegaConf
    from torchtune.config import validate

    from xtrain_dagster.stages.train.backends.inside.tune_recipe import recipe_file

    loaded = OmegaConf.load("torchtune.yaml")
    del loaded["tokenizer"]  # A built-in type, which has no signature to hold it against.
    validate(loaded)
    method = "dpo" if "DPO" in loaded.loss._component_ else "lora"
    read = re.findall(r'\bcfg\.(?:get\(\s*")?(\w+)', recipe_file(loaded, method).read_text())
    return [key for key in config if key not in read]


if __name__ == "__main__":
    name, report, *folders = sys.argv[1:]
    report, unknown = Path(report).absolute(), []
    for folder in folders:
        os.chdir(folder)
        unknown.append(globals()[name](yaml.safe_load(Path(f"{name}.yaml").read_text())))
    report.write_text(json.dumps(unknown))
