"""What the table of architectures adds to a job, against the same job on an unknown model."""

import json

from bench.harness import OUT, Job, reshard

MODELS = {"llama": 80, "gemma3": 62, "qwen3_vl_moe": 48}
"""The layers of the largest of each."""


def added(samples):
    known, unknown = (min(run.cpu_seconds for run in runs) for runs in samples.values())
    return f"{(known - unknown) * 1000:.0f} ms of CPU more"


def commands(folder):
    unknown = folder / "unknown.json"
    unknown.write_text(json.dumps({"model_type": "unknown"}))
    plan = "merge", folder, OUT, "--dry-run", "--names", "keep"
    return [reshard(*plan), reshard(*plan, "--config", unknown, label="an unknown model")]


def jobs(inputs):
    for name, layers in MODELS.items():
        yield Job(
            f"merge --dry-run, {name} with {layers} layers",
            lambda name=name, layers=layers: [
                inputs.made(f"narrow-{name}", "make_narrow_model.py", name, str(layers))
            ],
            commands,
            remark=added,
        )
