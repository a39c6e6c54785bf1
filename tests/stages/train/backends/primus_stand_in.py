"""A stand-in for `primus-cli` that trains nothing.

It notes how it was called, logs each step in Megatron's format, and saves the checkpoint that the
test has prepared.
"""

import json
import os
import shutil
import sys
from pathlib import Path

import yaml

STEP = (
    "[\x1b[32m20260821 10:00:01\x1b[0m][rank-0/1][DEBUG] [training.py] :  [2026-08-21 10:00:01]"
    " iteration {step:8d}/{total:8d} | consumed samples: {step:12d} | elapsed time per iteration"
    " (ms): 812.4/799.0 | learning rate: 1.000000E-02 | global batch size: {size:5d} |{loss}"
    " loss scale: 1.0 | grad norm: 1.250 | number of skipped iterations:   0 |"
    " number of nan iterations:   0 |"
)

if __name__ == "__main__":
    prepared = Path(os.environ["PREPARED"])
    config = yaml.safe_load(Path(sys.argv[-1]).read_text())
    args = config["modules"]["post_trainer"]["overrides"]
    os.environ["HIP_VISIBLE_DEVICES"] = "0"  # As the real one does, whatever it was.
    call = {"arguments": sys.argv[1:], "environment": dict(os.environ), "overrides": args}
    Path(prepared.parent, "call.json").write_text(json.dumps(call))
    names = (config[name] for name in ("workspace", "work_group", "user_name", "exp_name"))
    saves, total = Path(*names, "checkpoints"), args["train_iters"]
    print("  successfully saved checkpoint from iteration       1 to converted")
    print("[before the start of training step] datetime: 2026-08-21 10:00:00")
    for step in range((args["ckpt_step"] or 0) + 1, total + 1):
        if str(step) == os.environ.get("FAIL_AT"):
            print("RuntimeError: HIP error: invalid device function")
            print("E0821 torch/distributed/elastic/multiprocessing/api.py:1] failed (exitcode: 1)")
            sys.exit("  and more of torchrun's report\n" * 20)
        loss = f" lm loss: {12 / step:.6E} |"
        print(STEP.format(step=step, total=total, size=args["global_batch_size"], loss=loss))
        if step % args["save_interval"] == 0 or step == total:
            print(f"saving checkpoint at iteration {step:7d} to {saves} in torch_dist format")
            shutil.copytree(prepared, saves / f"iter_{step:07d}", dirs_exist_ok=True)
            print(f"  successfully saved checkpoint from iteration {step:7d} to {saves}")
