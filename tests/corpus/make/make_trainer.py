"""Write the Hugging Face Trainer's cases: python make_trainer.py OUT

Each has its `checkpoint-2`, its `job.json`, and the losses of the unbroken run in `result.json`.
"""

import json
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

JUDGE = Path(__file__).parents[2] / "oracles/hf_trainer.py"
_AUTO = dict.fromkeys(("lr", "betas", "eps", "weight_decay"), "auto")
OWN_OPTIMIZER = {"optimizer": {"type": "AdamW", "params": {**_AUTO, "torch_adam": True}}}
_WARMUP = ("warmup_min_lr", "warmup_max_lr", "warmup_num_steps", "total_num_steps")
OWN_SCHEDULER = {"scheduler": {"type": "WarmupDecayLR", "params": dict.fromkeys(_WARMUP, "auto")}}
CASES = {
    "plain": {"mode": "plain", "ranks": 1},
    "plain-lora": {"mode": "plain", "ranks": 1, "model": "lora"},
    "full": {"mode": "full"},
    "full-experts": {"mode": "full", "model": "experts"},
    "full-lora": {"mode": "full", "model": "lora"},
    "fsdp1": {"mode": "fsdp1"},
    "sharded": {"mode": "sharded"},
    "sharded-lora": {"mode": "sharded", "model": "lora"},
    "zero3": {"mode": "zero3"},
    "zero3-lora": {"mode": "zero3", "model": "lora"},
    "zero2-own-optimizer": {"mode": "zero2", "deepspeed": OWN_OPTIMIZER},
    "zero3-own-scheduler": {"mode": "zero3", "deepspeed": OWN_OPTIMIZER | OWN_SCHEDULER},
}


def make(out):
    jobs = [{"name": name, "ranks": 2, **job} for name, job in CASES.items()]
    with tempfile.TemporaryDirectory() as scratch:
        Path(scratch, "jobs.json").write_text(json.dumps(jobs))
        subprocess.run([sys.executable, JUDGE, f"{scratch}/jobs.json"], check=True)
        for job in jobs:
            case = Path(shutil.copytree(Path(scratch, job["name"]), out / job["name"]))
            (case / "job.json").write_text(json.dumps(job) + "\n")
            for pattern in ("*.py", "*.md", "training_args.bin"):  # They are only ever copied.
                for file in case.rglob(pattern):
                    file.write_text("# A stand-in.\n")


if __name__ == "__main__":
    make(Path(sys.argv[1]))
