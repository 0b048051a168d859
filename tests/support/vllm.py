"""Trying a real release of vLLM in both directions, with one process for each."""

import json
import sys
from functools import cache, cached_property
from pathlib import Path

import pytest
from packaging.version import Version
from safetensors.torch import load_file

import reshard
from tests.support import releases
from tests.support.models import FAMILIES
from tests.support.served import served
from tests.support.tensors import assert_same, stored

APART = Path(sys.prefix) / "apart/vllm"
EACH_FAMILY = [(family, tp) for family in FAMILIES for tp in (1, 2)]
SPECIAL = [
    ("llama", 4),  # More ranks than key/value heads.
    ("llama.tied", 2),
    ("llama.biased", 2),
    ("qwen2.tied-scoring", 2),
    ("qwen3_moe.dense-first", 2),
    ("deepseek_v3.full-q", 2),
    ("deepseek_v3.unshared", 1),
    ("glm4_moe.unshared", 1),
    ("qwen3_moe.fp8", 2),
    ("deepseek_v3.fp8", 2),
    ("mixtral.channels", 2),
]


def rank_files(folder):
    """All tensors of a folder, each named with its rank."""
    return {
        f"{file.name.partition('-part-')[0]} {name}": tensor
        for file in folder.glob("model-*-part-*")
        for name, tensor in load_file(file).items()
    }


@cache
def recorded_keys(release, consumer="vllm"):
    """For each variant, the keys that a release has: `name dtype`, and ` = value` for a scalar."""
    keys = {}
    record = json.loads((releases.RECORDED / f"{consumer}/{release}.json").read_text())
    for variants, own in record.items():
        for variant in variants.split():
            keys.setdefault(variant, set()).update(own)
    return keys


class Trial:
    """A release, and for each (variant, ranks) the folder that reshard writes and its own."""

    source = truth = staticmethod(served)
    """A variant's folder for reshard, and the one that vLLM's usual loader reads."""

    def __init__(self, release, path, cases, root):
        self.release, self.path, self.cases, self.root = release, path, cases, root

    def verdicts(self, pairs, *options):
        folders = [folder for pair in pairs for folder in pair]
        result = releases.judge("vllm_load.py", *folders, *options, path=self.path, check=False)
        lines = [line for line in result.stdout.splitlines() if line.startswith(("ok ", "FAIL "))]
        assert len(lines) == len(pairs), result.stderr[-6000:]
        return lines

    def ours(self, variant, tp):
        return self.root / f"ours-{variant}-{tp}"

    def own(self, variant, tp):
        folder = self.root / f"own-{variant}-{tp}"
        assert self._saved[variant, tp] == f"ok {folder.name}"
        return folder

    @cached_property
    def _saved(self):
        pairs = [(self.root / f"own-{name}-{tp}", self.truth(name)) for name, tp in self.cases]
        return dict(zip(self.cases, self.verdicts(pairs, "--save"), strict=True))

    @cached_property
    def _loaded(self):
        for name, tp in self.cases:
            wanted = f"vllm=={self.release}"
            reshard.convert(self.source(name), self.ours(name, tp), to="vllm", tp=tp, for_=wanted)
        pairs = [(self.ours(name, tp), self.truth(name)) for name, tp in self.cases]
        return dict(zip(self.cases, self.verdicts(pairs), strict=True))

    def check_loading(self, variant, tp):
        assert self._loaded[variant, tp] == f"ok {self.ours(variant, tp).name}"
        assert reshard.verify(self.source(variant), self.ours(variant, tp)).ok

    def check_reading(self, variant, tp, scratch):
        own, truth = self.own(variant, tp), served(variant)
        release = None
        if variant == "phi3" and tp > 1 and Version(self.release) >= Version("0.14.0"):
            with pytest.raises(reshard.CheckpointError, match="--from vllm==VERSION"):
                reshard.merge(own, scratch / "merged")
            release = f"vllm=={self.release}"
        assert not reshard.merge(own, scratch / "merged", from_=release).warnings
        assert_same(scratch / "merged", {n: t for n, t in stored(truth).items() if t.numel()})
        reshard.convert(truth, scratch / "like", like=own, for_=release)
        assert_same(rank_files(scratch / "like"), rank_files(own))
