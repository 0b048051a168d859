"""Real releases of Paddle and PaddleFormers, and the small checkpoints recorded from them.

`python -m tests.support.paddle_releases` records those again.
"""

import json
import math
import shutil
import tempfile
from pathlib import Path

import torch

from tests.support.corpus import TESTS
from tests.support.models import saved
from tests.support.processes import on_paddle_ranks
from tests.support.releases import RECORDED, installed, judge

PADDLES = ("3.0.0", "3.1.1", "3.2.0", "3.2.2", "3.3.1")
"""A release for each set of fields that the index has had, and the last with its first module."""
WITH_FLAT_RANGES = ("3.2.0", "3.2.2")
"""One saves the box around each range, and the other the range, with no shape in its key."""
RECORDED_PADDLE, RECORDED_TRAINER = RECORDED / "paddlepaddle", RECORDED / "paddleformers"

UNIFIED = dict.fromkeys(("save_checkpoint_format", "load_checkpoint_format"), "unified_checkpoint")
BF16 = {"bf16": True, "fp16_opt_level": "O2", "amp_master_grad": True}
RUNS = {
    "llama-folders": ("llama", {}),
    "llama-folders-bf16": ("llama", BF16),
    "llama-unified": ("llama", UNIFIED),
    "llama-unified-bf16": ("llama", UNIFIED | BF16),
    "llama-unified-untransposed": (
        "llama",
        UNIFIED | {"save_to_hf": False, "convert_from_hf": False},
    ),
    "ernie-unified": ("ernie4_5", UNIFIED),
    "phi3-unified": ("phi3", UNIFIED),
}
"""Each run's family, and its TrainingArguments."""
_SIZES = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 1, "vocab_size": 20}
_HEADS = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 4}
_WITH_TRAINER = (
    "transformers==5.3.0",
    "huggingface_hub==1.33.0",
    "tokenizers==0.22.2",
    "colorlog==6.12.0",
    "omegaconf==2.4.0",
    "orjson==3.13.0",
    "sentencepiece==0.2.3",
    "tiktoken==0.14.0",
)


def model_of(family):
    """q_proj and o_proj are square, so that a missed transpose shows in no shape."""
    # Paddle embeds the padding token as zeros, so it is one that no input has.
    return saved(
        family, **_SIZES, **_HEADS, pad_token_id=19, tie_word_embeddings=family == "ernie4_5"
    )


def verdicts(result):
    """Whether each job of a judge went well, by its name."""
    lines = (line.replace(":", " ").split() for line in result.stdout.splitlines())
    found = {words[1]: words[0] == "ok" for words in lines if words[:1] in (["ok"], ["FAIL"])}
    assert found, result.stdout[-3000:] + result.stderr[-6000:]
    return found


def run_paddle(version, script, *arguments, check=True):
    path = [] if version == PADDLES[-1] else [installed(f"paddlepaddle=={version}")]
    path += [installed("astor==0.8.1")] if version == "3.0.0" else []
    return judge(script, *arguments, path=path, check=check)


def save_flat_ranges(version, folder):
    path = f"{installed(f'paddlepaddle=={version}')}:{TESTS.parent}"
    on_paddle_ranks(3, "-m", "tests.programs.paddle_flat_ranges", folder, PYTHONPATH=path)


def counting_tensors():
    """What `save_flat_ranges` saves."""
    shapes = (7, 5), (4, 10), (3, 4, 5), (9,)
    return {"x".join(map(str, s)): torch.arange(float(math.prod(s))).view(s) for s in shapes}


def run_paddleformers(script, *arguments, version="1.2.0", check=True):
    path = [installed(f"paddleformers=={version}"), installed(*_WITH_TRAINER)]
    return judge(script, *arguments, path=path, check=check)


def run_trainer(jobs, folder, **options):
    """`jobs` are those of paddleformers_resume.py."""
    (folder / "jobs.json").write_text(json.dumps(jobs, default=str))
    return run_paddleformers("paddleformers_resume.py", folder / "jobs.json", **options)


def train(folder, runs=RUNS, **options):
    """Each run leaves NAME/checkpoint-2, NAME/truth.safetensors and NAME.safetensors."""
    jobs = [
        {
            "model": model_of(family),
            "output": folder / name,
            "arguments": {**arguments, "save_rng_states": False},
        }
        for name, (family, arguments) in runs.items()
    ]
    run_trainer(jobs, folder, **options)


def record():
    for folder in (RECORDED_PADDLE, RECORDED_TRAINER):
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(parents=True)
    for version in PADDLES:
        run_paddle(version, "paddle_resume.py", RECORDED_PADDLE / version)
        (RECORDED_PADDLE / f"{version}.safetensors").unlink()
    for version in WITH_FLAT_RANGES:
        save_flat_ranges(version, RECORDED_PADDLE / f"{version}-flat")
    with tempfile.TemporaryDirectory() as scratch:
        train(Path(scratch))
        for name, (family, _) in RUNS.items():
            shutil.copytree(f"{scratch}/{name}/checkpoint-2", RECORDED_TRAINER / name)
            truth = RECORDED_TRAINER / f"{name}.truth.safetensors"
            shutil.copyfile(f"{scratch}/{name}/truth.safetensors", truth)
            if not (config := RECORDED_TRAINER / name / "config.json").exists():
                shutil.copyfile(model_of(family) / "config.json", config)


if __name__ == "__main__":
    record()
