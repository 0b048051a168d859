"""--rules."""

from bench.harness import DATA, OUT, Job, cp, python, reshard

PADDLE_ENGINE = """
import sys
from paddle.distributed.flex_checkpoint.aoa.aoa_engine import AOAEngine
from paddle.distributed.flex_checkpoint.dcp.sharded_weight import ShardedWeightDesc
from safetensors import safe_open
keys = safe_open(sys.argv[1], "np").keys()
shards = {key: [ShardedWeightDesc(key, (4, 4), (4, 4), (0, 0), "float32")] for key in keys}
AOAEngine({"aoa_statements": open(sys.argv[2]).read().splitlines()}, shards, None)
"""


def plan(source, label="reshard"):
    return reshard("merge", source, OUT, "--rules", DATA / "experts.aoa", "--dry-run", label=label)


def paddle(source, label):
    return python(label, PADDLE_ENGINE, source, DATA / "experts.aoa", rounds=1)


def jobs(inputs):
    yield Job(
        "plan rules for 61 layers x 256 experts",
        lambda: [
            inputs.made(f"experts-{n}.safetensors", "make_experts.py", str(n)) for n in (61, 6)
        ],
        lambda whole, tenth: [
            plan(whole),
            plan(tenth, "6 layers"),
            paddle(whole, "Paddle's engine"),
            paddle(tenth, "Paddle's engine on 6 layers"),
        ],
        most_ratio=61 / 6,
    )
    yield Job(
        "transpose every linear weight of the Paddle checkpoint",
        lambda: [inputs.paddle()],
        lambda src: [reshard("merge", src, OUT, "--rules", DATA / "transpose.aoa"), cp(src)],
        most_ratio=1.5,
        most_mib=400,
    )
