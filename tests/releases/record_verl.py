"""python -m tests.releases.record_verl: makes recorded/torch and recorded/verl anew."""

import shutil
import tempfile
from pathlib import Path

from tests.releases.torch_releases import ALL, WITH_VERL, with_torch, with_verl
from tests.support.models import build
from tests.support.releases import RECORDED, judge

MESHES = ("ranks", "one", "hsdp")
RUNS = ("fsdp1", "fsdp1-orig", "fsdp1-one", "fsdp1-lora", "fsdp2-lora-only")
ONLY_STATE = ("fsdp1-three", "fsdp1-orig-three")


def record_meshes(scratch):
    """The last rank's model file, for each kind of mesh in each release."""
    for release in ALL:
        judge("torch_resume.py", *(scratch / release / m for m in MESHES), **with_torch(release))
        (RECORDED / "torch" / release).mkdir(parents=True)
        for mesh in MESHES:
            last = max((scratch / release / mesh).glob("model_*"))
            shutil.copy(last, RECORDED / "torch" / release / f"{mesh}.pt")


def record_runs(scratch):
    """Folders that verl saved, less the RNG state, and the truth of those with an adapter."""
    sizes = {"hidden_size": 6, "intermediate_size": 5, "vocab_size": 11, "num_hidden_layers": 2}
    model = build("qwen2", num_attention_heads=1, num_key_value_heads=1, **sizes)
    model.save_pretrained(scratch / "plain")
    folders = (scratch / name for name in (*RUNS, *ONLY_STATE))
    judge("verl_load.py", scratch / "plain", *folders, **with_verl(WITH_VERL[-1]))
    for name in (*RUNS, *ONLY_STATE):
        unused = ("model_*", "huggingface", "*.json") if name in ONLY_STATE else ()
        ignore = shutil.ignore_patterns("extra_*", "generation_config.json", *unused)
        shutil.copytree(scratch / name, RECORDED / "verl" / name, ignore=ignore)
    for name in ("fsdp1", "fsdp1-lora"):
        shutil.copy(scratch / f"{name}.safetensors", RECORDED / "verl")


if __name__ == "__main__":
    for consumer in ("torch", "verl"):
        shutil.rmtree(RECORDED / consumer, ignore_errors=True)
    with tempfile.TemporaryDirectory() as folder:
        record_meshes(Path(folder))
        record_runs(Path(folder))
