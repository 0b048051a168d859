"""Small checkpoints that the real frameworks wrote, with their true tensors."""

import shutil
from pathlib import Path

import pytest

TESTS = Path(__file__).parent.parent
CORPUS = TESTS / "corpus"
REPORTS = CORPUS / "reports"
"""Inputs that were rebuilt from users' reports, each with its command in `case.json`."""
ONE_OF_EACH_KIND = {
    *("dcp-accelerate", "dcp-fsdp2-adam-uneven", "dcp-hf-writer", "hf-safetensors", "verl-fsdp2"),
    *("deepspeed-universal", "deepspeed-zero3-tied-uneven", "deepspeed-3d-pipeline-tp2"),
    *("megatron-default-optim-tp2", "megatron-legacy-llama-tp2pp2", "paddle-tp2-tied"),
}


def sweep(names):
    """Parameters for a costly test, of which `make test` takes one case of each kind."""
    return [pytest.param(n, marks=() if n in ONE_OF_EACH_KIND else pytest.mark.long) for n in names]


def cases(*prefixes):
    found = sorted(case.name for prefix in prefixes for case in CORPUS.glob(f"{prefix}-*"))
    assert found, prefixes
    return found


def cases_in(folder=CORPUS):
    return sorted(path.parent.name for path in folder.glob("*/ckpt"))


def checkpoint(case):
    return CORPUS / case / "ckpt"


def truth(case, state="weights"):
    return CORPUS / case / f"{state}.safetensors"


def copy_of(case, folder):
    """A copy of the case's checkpoint, with its config above it, that a test may damage."""
    return shutil.copytree(CORPUS / case, folder / case) / "ckpt"
