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
VARIANTS = {
    "llama-tied": {"tie_word_embeddings": True},
    "llama-biases": {"attention_bias": True, "mlp_bias": True},
    "llama-square": {"intermediate_size": 32, "num_key_value_heads": 8, "vocab_size": 32},
    "llama-critic": {"kind": "AutoModelForSequenceClassification", "num_labels": 1},
    "llama-headless": {"kind": "AutoModel"},
    "qwen2-untied": {"tie_word_embeddings": False},
    "qwen3-tied": {"tie_word_embeddings": True},
    "qwen3_moe-mixed": {"mlp_only_layers": [1]},
    "deepseek_v3-plain-queries": {"q_lora_rank": None},
    "deepseek_v3-mtp": {},
    "glm4_moe-bare": {"attention_bias": False, "use_qk_norm": False},
    "glm4_moe-mtp": {},
    "ernie4_5-biases": {"use_bias": True, "tie_word_embeddings": False},
    "ernie4_5_moe-mtp": {},
}
"""Each starts with its family. Those that end in -mtp get a multi-token layer."""
TRAINED = ("llama", "qwen2", "phi3", "mixtral", "qwen3_moe", "deepseek_v3", "ernie4_5_moe")
"""Families that are also saved as FAMILY-trained: one torch file, with Adam's state by name."""
OPTIMIZERS = (
    *("sgd", "amsgrad", "rmsprop", "adafactor", "numbered", "stepless", "ema"),
    *("uncorrected", "lagging", "frozen", "flattened"),
)
"""Other contents of that file, saved as trained-NAME."""
QUANTIZED = ("llama-fp8", "qwen3_moe-fp8", "deepseek_v3-fp8", "llama-fp8-rows")
META = ("meta-one-rank", "meta-rows", "meta-columns")


def built():
    """Return the folder of the models, building them if this version of them is not cached."""
    scripts = Path(__file__), HERE / "building.py", HERE.parent / "support/models.py"
    recipe = b"".join(script.read_bytes() for script in scripts)
    folder = CACHE / f"models-{hashlib.sha256(recipe).hexdigest()[:12]}"
    if not folder.exists():
        print("Building the models, once.", flush=True)
        CACHE.mkdir(exist_ok=True)
        draft = Path(tempfile.mkdtemp(dir=CACHE))
        command = [sys.executable, "-m", "tests.recorded.building", draft]
        subprocess.run(command, check=True, cwd=HERE.parent.parent)
        draft.rename(folder)
    return folder
