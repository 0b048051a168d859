"""python deepspeed_parallel.py FOLDER [MOVE ...]

Has DeepSpeed resume from reshard's Universal Checkpoint of a case, in another layout, and take a
step. FOLDER gets the masters and moments that the ranks then held, joined, as `MOVE.safetensors`.
The move `theirs` has DeepSpeed's own converter write a Universal Checkpoint of AutoTP.
"""

import os
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace

from tests.support.corpus import CORPUS
from tests.support.parallel_zero import MOVES, folder_of

sys.path.insert(0, str(CORPUS / "make"))

import make_deepspeed_3d as maker
import make_deepspeed_3d_variants as variants
from deepspeed.checkpoint import ds_to_universal

import reshard


def resume(rank, case, store, move):
    engine = maker.start(case, rank, store, seed=1)
    assert engine.load_checkpoint(move, load_lr_scheduler_states=False)[0]
    assert engine.global_steps == maker.STEPS
    weights, moments = maker.live_state(engine, case)
    maker.train(engine, case)
    if rank == 0:
        maker.save_file(weights | moments, f"{move}.safetensors")
    maker.dist.barrier()


def run(move):
    name, changes = MOVES[move]
    reshard.convert(
        folder_of(name) / "ckpt",
        move,
        for_=f"deepspeed=={maker.deepspeed.__version__}",
        zero=changes["zero"],
        quiet=True,
    )
    case = (maker.CASES | variants.CASES)[name] | changes
    case["config"] = case["config"] | {"checkpoint": {"load_universal": True}}
    with tempfile.TemporaryDirectory() as scratch:
        arguments = case, f"{scratch}/store", move
        maker.torch.multiprocessing.start_processes(
            resume, arguments, case["world"], start_method="fork"
        )


def convert_by_deepspeed():
    source = folder_of("deepspeed-3d-autotp-zero2") / "ckpt/global_step2"
    settings = {"num_extract_workers": 1, "num_merge_workers": 1, "keep_temp_folder": False}
    folders = {"input_folder": str(source), "output_folder": "theirs/universal"}
    ds_to_universal.main(
        SimpleNamespace(**settings, **folders, strict=True, inject_missing_state=False)
    )


if __name__ == "__main__":
    os.chdir(Path(sys.argv[1]))
    for move in sys.argv[2:]:
        convert_by_deepspeed() if move == "theirs" else run(move)
