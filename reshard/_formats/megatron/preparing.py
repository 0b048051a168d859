"""Bringing a checkpoint from one of Megatron's forms to another."""

from reshard._core.checkpoint import Checkpoint
from reshard._formats.contract import Purpose
from reshard._formats.megatron import fsdp, multi_token
from reshard._formats.megatron.local_norms import name_norms_for_dist
from reshard._formats.megatron.mixers import respelled, spelling_of


def prepare(checkpoint: Checkpoint, purpose: Purpose) -> Checkpoint:
    if purpose.reference and (spelling := spelling_of(purpose.reference.entries)):
        checkpoint = respelled(checkpoint, spelling)
    return fsdp.prepare(checkpoint, purpose)


def name_for_dist(checkpoint: Checkpoint) -> Checkpoint:
    return multi_token.with_module(name_norms_for_dist(checkpoint), multi_token.OLD_NAME)
