"""Write a Llama checkpoint with Megatron's own writer: bf16, TP 2, its default optimizer layout.

Usage: python make_megatron.py OUT

160 M parameters: 0.3 GB of weights beside 1.9 GB of flat buckets.
"""

import json
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[2]))

from tests.releases.test_megatron import run_jobs
from tests.support.megatron import DENSE, config_of

CONFIG = config_of(DENSE) | {
    "vocab_size": 32000,
    "hidden_size": 1024,
    "intermediate_size": 2816,
    "num_hidden_layers": 8,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "head_dim": 64,
}
FLAGS = (
    "--bf16 --use-distributed-optimizer --overlap-grad-reduce --tensor-model-parallel-size 2 "
    "--seq-length 64 --lr 0.001"
)

if __name__ == "__main__":
    out = Path(sys.argv[1]).resolve()
    job = {"config": CONFIG, "flags": [*FLAGS.split(), "--save", str(out)], "ranks": 2}
    with tempfile.TemporaryDirectory() as scratch:
        [verdict] = run_jobs("0.19.2", {"save": job}, Path(scratch)).values()
    assert verdict == "ok save", verdict
    (out / "config.json").write_text(json.dumps(CONFIG))
