"""python -m tests.programs.zero_transformers FOLDER

Has DeepSpeed load other frameworks' checkpoints into models of transformers. FOLDER gets
`NAME.safetensors` for each of `MOVES`, with the masters and moments of the live engine.
"""

import gc
import os
import sys
from typing import NamedTuple

import reshard
from tests.support.corpus import CORPUS, checkpoint

RANKS = 3


class Move(NamedTuple):
    case: str
    stage: int
    is_like: bool
    """Whether the script has two groups, and saves a template for --like."""
    has_state: bool = True
    is_parallel: bool = False
    """Whether DeepSpeed saved it with PP or TP, from a script that has those two groups too."""


MOVES = {
    "dcp": Move("dcp-fsdp2-adam-uneven", 3, is_like=False),
    "verl": Move("verl-fsdp2", 2, is_like=False),
    "verl-like": Move("verl-fsdp2", 3, is_like=True),
    "megatron-like": Move("megatron-dist-optim-reshardable", 3, is_like=True),
    "hf-2": Move("hf-bin-tied", 2, is_like=False, has_state=False),
    "hf-3": Move("hf-bin-tied", 3, is_like=False, has_state=False),
    "hf-like": Move("hf-safetensors-moe", 3, is_like=True, has_state=False),
    "autotp": Move("deepspeed-3d-autotp-zero2", 3, is_like=False, is_parallel=True),
    "pipeline": Move("deepspeed-3d-pipeline-tied", 2, is_like=False, is_parallel=True),
    "pipeline-like": Move("deepspeed-3d-pipeline-tp2", 3, is_like=True, is_parallel=True),
}


def class_and_config(move):
    import transformers

    folder = next((CORPUS / move.case).rglob("config.json")).parent
    config = transformers.AutoConfig.from_pretrained(folder)
    return getattr(transformers, (config.architectures or ["LlamaForCausalLM"])[0]), config


def engine_of(move):
    from tests.programs.training import engine_for

    kind, config = class_and_config(move)
    model, groups = kind(config).float(), None
    if move.is_like or move.is_parallel:
        groups = [
            {"params": [p for p in model.parameters() if (p.dim() > 1) == is_matrix]}
            for is_matrix in (True, False)
        ]
    return engine_for(model, {"stage": move.stage}, groups)


def save_templates():
    for name, move in MOVES.items():
        if move.is_like:
            engine_of(move).save_checkpoint(f"new-{name}")


def load():
    from tests.oracles.deepspeed_native import held_state
    from tests.programs.training import save_tensors

    for name, move in MOVES.items():
        engine = engine_of(move)
        engine.load_checkpoint(name, load_module_only=not move.has_state)
        names = {parameter: key for key, parameter in engine.module.named_parameters()}
        tensors = {
            f"{names[parameter]}.{slot}".removesuffix(".master"): tensor
            for parameter, slots in held_state(engine)
            for slot, tensor in slots.items()
        }
        save_tensors(f"{name}.safetensors", tensors)


if __name__ == "__main__":
    import deepspeed  # noqa: F401  Imported once, before the ranks fork.
    from transformers import LlamaForCausalLM  # noqa: F401

    from tests.programs.torch_ranks import on_ranks

    os.chdir(sys.argv[1])
    gc.freeze()
    on_ranks(RANKS, save_templates)
    for name, move in MOVES.items():
        layout = {"fsdp": RANKS, "zero": move.stage, "names": "hf"}
        options = {"like": f"new-{name}"} if move.is_like else layout
        reshard.convert(checkpoint(move.case), name, to="deepspeed", **options)
    on_ranks(RANKS, load)
