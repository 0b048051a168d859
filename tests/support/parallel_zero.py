"""DeepSpeed's saves with pipeline, tensor and expert parallelism, and layouts to resume them in."""

import json
import shutil

from tests.support.corpus import CORPUS
from tests.support.tensors import stored

VARIANTS = CORPUS / "parallel-zero"
"""The cases of make_deepspeed_3d_variants.py, which the tests of every format pass over."""

MOVES = {
    "pp-2-to-3": ("deepspeed-3d-pipeline-tied", {"world": 3, "pp": 3, "zero": 1}),
    "bf16-optimizer-to-zero-1": (
        "deepspeed-3d-pipeline-bf16-zero0",
        {"world": 3, "pp": 1, "zero": 1},
    ),
    "cut-to-one-stage": ("deepspeed-3d-pipeline-tp2", {"world": 4, "pp": 1, "zero": 1}),
    "cut-to-tp-1": ("deepspeed-3d-pipeline-tp2", {"world": 2, "tp": 1, "zero": 1}),
    "fused-to-tp-4": ("pipeline-tp2-fused", {"world": 4, "pp": 1, "tp": 4, "zero": 1}),
    "autotp-to-tp-1": ("deepspeed-3d-autotp-zero2", {"world": 3, "tp": 1, "zero": 2}),
    "autotp-3-to-2": ("autotp-uneven-tied", {"world": 4, "tp": 2, "zero": 2}),
    "autotp-fused-2-to-3": ("autotp-phi3-uneven", {"world": 3, "tp": 3, "zero": 1}),
    "autotp-zero-3-to-1": ("autotp-zero3-frozen", {"world": 2, "zero": 1}),
    "autotp-to-zero-3": ("deepspeed-3d-autotp-zero2", {"world": 4, "zero": 3}),
    "experts-to-ep-1": ("deepspeed-3d-moe", {"world": 2, "ep": 1, "zero": 2}),
}


def variants():
    return sorted(path.name for path in VARIANTS.iterdir())


def folder_of(case):
    return CORPUS / case if (CORPUS / case).exists() else VARIANTS / case


def copy_of(case, folder, config=True):
    """The step's folder in a copy of the case, which a test may damage."""
    copy = shutil.copytree(folder_of(case), folder / case)
    if config and (copy / "config.json").exists():
        shutil.copy(copy / "config.json", copy / "ckpt")
    (copy / "config.json").unlink(missing_ok=True)
    return copy / "ckpt/global_step2"


def whole_truth(case):
    folder = folder_of(case)
    return stored(folder / "weights.safetensors") | stored(folder / "optimizer.safetensors")


def with_hf_names(tensors, case):
    starts = json.loads((folder_of(case) / "case.json").read_text())["hf_names"]
    return {
        new + name.removeprefix(old): tensor
        for old, new in starts.items()
        for name, tensor in tensors.items()
        if name.startswith(f"{old}.")
    }
