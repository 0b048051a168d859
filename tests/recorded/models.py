"""Tiny models of every family, which transformers builds once and the cache keeps."""

import hashlib
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.recorded import CACHE, HERE

FAMILIES = {
    "llama": {},
    "mistral": {},
    "qwen2": {},
    "qwen3": {},
    "phi3": {},
    "mixtral": {"num_local_experts": 4},
    "qwen3_moe": {"num_experts": 4},
    "deepseek_v3": {"n_routed_experts": 4},
    "glm4_moe": {"n_routed_experts": 4},
    "ernie4_5": {},
    "ernie4_5_moe": {"moe_num_experts": 4},
}


def built():
    """Return the folder of the models, building them if this version of them is not cached."""
    recipe = Path(__file__).read_bytes() + (HERE.parent / "support/models.py").read_bytes()
    folder = CACHE / f"models-{hashlib.sha256(recipe).hexdigest()[:12]}"
    if not folder.exists():
        print("Building the models, once.", flush=True)
        CACHE.mkdir(exist_ok=True)
        draft = Path(tempfile.mkdtemp(dir=CACHE))
        subprocess.run([sys.executable, "-m", __name__, draft], check=True, cwd=HERE.parent.parent)
        draft.rename(folder)
    return folder


def _build_all(folder):
    import transformers

    from tests.support.models import build

    transformers.logging.disable_progress_bar()
    for family, changes in FAMILIES.items():
        build(family, **changes).save_pretrained(folder / family / "ckpt")


if __name__ == "__main__":
    _build_all(Path(sys.argv[1]))
