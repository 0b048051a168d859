"""python sglang_load.py SHARDED HF_FOLDER [--save] [--FLAG ...] [SHARDED HF_FOLDER ...]

Builds SGLang's own model twice on each tensor-parallel rank (CPU, gloo), fills one from SHARDED
with the `sharded_state` loader and the other from HF_FOLDER with the default loader, and requires
equal tensors, bit for bit: the state dict, and what modules derive and keep beside it, such as
`w_kc`, `w_vc` and the rotary tables. The number of ranks is read off SHARDED's file names. The
flags after a pair are those of `sglang.launch_server`, with any value after an `=`. Prints `ok` or
`FAIL` for each pair, and exits 1 if any failed. With --save, SHARDED is first written by SGLang
itself, at the number of ranks that ends its name (`own-2`). Each pair takes its own --save.

No kernel runs, so there is no forward pass, and what a kernel repacks after loading is not seen.
tests/support/sglang.py says what to install.
"""

import re
import sys
from pathlib import Path

import sglang_engine as engine
import torch
from judging import holds


def tensors_of(model):
    found = dict(model.state_dict())
    for prefix, module in model.named_modules():
        held = (vars(module) | module._buffers).items()
        found |= {f"{prefix}.{name}": t for name, t in held if isinstance(t, torch.Tensor)}
    return found


def same(got, want):
    return got.dtype == want.dtype and torch.equal(got.double(), want.double())


def judge(rank, ranks, store, sharded, plain, flags, save):
    flags = ["--tp-size", ranks, *flags]  # A later --tp-size wins, as a pipeline needs.
    usual = engine.settings(*flags, "--model-path", plain, "--load-format", "auto")
    engine.start(usual, rank, ranks, store)
    reference = engine.loaded(usual)
    if save:
        engine.ShardedStateLoader.save_model(reference, str(sharded))
    fast = engine.settings("--load-format", "sharded_state", *flags, "--model-path", sharded)
    got, want = tensors_of(engine.loaded(fast)), tensors_of(reference)
    assert got.keys() == want.keys(), f"only one model has {sorted(got.keys() ^ want.keys())[:3]}"
    wrong = [name for name in want if not same(got[name], want[name])]
    assert not wrong, f"{len(wrong)} of {len(want)} tensors differ on rank {rank}: {wrong[:3]}"
    torch.distributed.barrier()


def jobs_in(words):
    """Yields each pair of folders with its flags."""
    while words:
        sharded, plain, *words = words
        flags = []
        while words and words[0].startswith("--"):
            flags.append(words.pop(0))
        yield Path(sharded), Path(plain), flags


def main(*words):
    if len(words) < 2:
        sys.exit(__doc__)
    verdicts = []
    for sharded, plain, flags in jobs_in(words):
        if save := "--save" in flags:
            flags.remove("--save")
            sharded.mkdir()
            (sharded / "config.json").write_bytes((plain / "config.json").read_bytes())
            ranks = int(sharded.name.split("-")[-1])
        else:
            ranks = len({re.findall(r"\d+", f.name)[-2] for f in sharded.glob("model-*-part-*")})
        verdicts.append(holds(sharded.name, ranks, judge, sharded, plain, flags, save))
    sys.exit(not all(verdicts))


if __name__ == "__main__":
    main(*sys.argv[1:])
