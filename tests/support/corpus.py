"""Small checkpoints that the real frameworks wrote, with their true tensors."""

import shutil
from pathlib import Path

TESTS = Path(__file__).parent.parent
CORPUS = TESTS / "corpus"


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
