"""Megatron saves its default checkpoint, and resumes from our result at another layout."""

import json
from typing import NamedTuple

import pytest
import torch

import reshard
from tests.releases.test_megatron import run_jobs
from tests.support.megatron import config_of, flags_in, without_args
from tests.support.tensors import assert_same, stored

ODD = config_of("megatron-default-optim-tp2") | {"num_hidden_layers": 4}
TIED = config_of("megatron-default-legacy-optim")
ROUND = TIED | {"hidden_size": 64, "head_dim": 32}
"""It leaves no gaps. Megatron cannot save every tiny model that has some."""
NORMED = config_of("megatron-default-optim-te-pp2")
SPARSE = config_of("megatron-default-optim-mixtral")
LATENT = {key: value for key, value in ODD.items() if key != "head_dim"} | {
    "model_type": "deepseek_v3",
    "architectures": ["DeepseekV3ForCausalLM"],
    "num_key_value_heads": 4,
    "q_lora_rank": 10,
    "kv_lora_rank": 12,
    "v_head_dim": 6,
    "qk_nope_head_dim": 6,
    "qk_rope_head_dim": 4,
    "first_k_dense_replace": 1,
    "n_routed_experts": 4,
    "n_shared_experts": 1,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 10,
    "n_group": 1,
    "topk_group": 1,
}

SHARED = "--lr 0.01 --make-vocab-size-divisible-by 8 --no-save-rng"
DISTRIBUTED = "--use-distributed-optimizer"
BUCKETS = f"{DISTRIBUTED} --overlap-grad-reduce --ddp-bucket-size 2500"
LEGACY = "--ckpt-format torch"
CHUNKS = "--num-layers-per-virtual-pipeline-stage 1"
DEEPSEEK = (
    "--bf16 --multi-latent-attention --q-lora-rank 10 --kv-lora-rank 12 --qk-head-dim 6 "
    "--v-head-dim 6 --qk-pos-emb-head-dim 4 --qk-layernorm --moe-layer-freq [0,1,1,1] "
    "--moe-shared-expert-intermediate-size 10 --moe-router-enable-expert-bias "
    "--moe-router-score-function sigmoid"
)
EARLY_GATHER = "--overlap-param-gather --overlap-param-gather-with-optimizer-step"
MULTI_TOKEN = "--bf16 --mtp-num-layers 1"
TP2, PP2, EP2 = {"tp": 2}, {"pp": 2}, {"ep": 2}


class Run(NamedTuple):
    config: dict
    saving: str
    """The flags of the job that saves."""
    ranks: int
    old: dict
    new: dict
    both: str = "--bf16"
    """The flags of that job and of the one that resumes."""
    te_order: bool = False


RUNS = {
    "tp-to-pp": Run(ODD, BUCKETS, 4, TP2, PP2),
    "chunks": Run(ROUND, f"{BUCKETS} {CHUNKS}", 4, TP2 | PP2, {}, te_order=True),
    "uneven": Run(ODD, f"{DISTRIBUTED} --decoder-first-pipeline-num-layers 1", 2, PP2, TP2),
    "layout": Run(ODD, f"{DISTRIBUTED} --pipeline-model-parallel-layout E|ttt|t|L", 2, PP2, {}),
    "float32": Run(ODD, DISTRIBUTED, 2, TP2, {}, ""),
    "float16": Run(ODD, DISTRIBUTED, 2, TP2, {}, "--fp16 --initial-loss-scale 2"),
    "decoupled": Run(ODD, DISTRIBUTED, 2, PP2, {}, "--decoupled-lr 0.02 --decoupled-min-lr 0"),
    "ep-to-more": Run(SPARSE, BUCKETS, 2, EP2, {"ep": 4}, te_order=True),
    "ep-to-none": Run(SPARSE, DISTRIBUTED, 4, EP2 | PP2, TP2),
    "to-ep": Run(SPARSE, DISTRIBUTED, 2, TP2, EP2),
    "expert-tp": Run(SPARSE, DISTRIBUTED, 4, TP2 | EP2, EP2),
    "whole-experts": Run(SPARSE, f"{BUCKETS} --expert-tensor-parallel-size 1", 2, TP2 | EP2, {}),
    "latent": Run(LATENT, DISTRIBUTED, 4, EP2 | PP2, {"ep": 4}, DEEPSEEK),
    "latent-tp": Run(LATENT, DISTRIBUTED, 2, TP2, EP2, DEEPSEEK),
    "multi-token": Run(ODD, DISTRIBUTED, 2, PP2, {}, MULTI_TOKEN),
    "first-chunk-apart": Run(ODD, f"{BUCKETS} {LEGACY} {CHUNKS} {EARLY_GATHER}", 2, PP2, {}),
    "rank-files": Run(TIED, f"{BUCKETS} {LEGACY} {CHUNKS}", 4, TP2 | PP2, {}),
    "rank-files-ep": Run(SPARSE, f"{BUCKETS} {LEGACY}", 4, TP2 | EP2, PP2),
    "rank-files-dp3": Run(TIED, f"{BUCKETS} {LEGACY}", 6, PP2, TP2, "--bf16 --global-batch-size 6"),
    "plain": Run(TIED, f"{LEGACY} {CHUNKS}", 2, PP2, TP2),
    "plain-norm-decay": Run(NORMED, LEGACY, 2, TP2, PP2, "--bf16 --apply-wd-to-qk-layernorm"),
    "plain-ep": Run(SPARSE, LEGACY, 2, EP2, {"ep": 4}),
    "plain-float32": Run(ODD, LEGACY, 2, TP2, PP2, ""),
}
RELEASES = {"0.19.2": list(RUNS), "0.21.0": ["chunks", "expert-tp", "rank-files-ep", "plain"]}
OUTCOMES = {"loaded": "weights", "loaded_optimizer": "optimizer", "stepped": "stepped"}
"""What the resumed job has, and the file of the unbroken one that it must equal."""


def sizes(tp=1, pp=1, ep=1):
    axes = {"tensor": tp, "pipeline": pp, "expert": ep}
    return " ".join(f"--{axis}-model-parallel-size {size}" for axis, size in axes.items())


def passed(release, jobs, folder):
    assert run_jobs(release, jobs, folder) == {name: f"ok {name}" for name in jobs}


def save(release, folder):
    jobs = {}
    for name in RELEASES[release]:
        run = RUNS[name]
        flags = f"{SHARED} {run.saving} {run.both} {sizes(**run.old)}".split()
        flags += ["--save", str(folder / name / "ckpt")]
        jobs[name] = dict(run._asdict(), flags=flags)
    passed(release, jobs, folder)
    for name in jobs:
        if RUNS[name].both != MULTI_TOKEN:  # No config describes such a model.
            (folder / name / "config.json").write_text(json.dumps(RUNS[name].config))
    return folder


@pytest.fixture(scope="module", params=RELEASES)
def saved(request, tmp_path_factory):
    return request.param, save(request.param, tmp_path_factory.mktemp("saved"))


@pytest.mark.xdist_group("megatron")
def test_megatron_resumes_with_the_exact_state(saved, tmp_path):
    (release, folder), jobs = saved, {}
    for name in RELEASES[release]:
        run, new = RUNS[name], {"tp": 1, "pp": 1, "ep": 1} | RUNS[name].new
        options = {"to": "megatron", "for_": f"megatron-core=={release}", **new}
        report = reshard.convert(folder / name / "ckpt", tmp_path / "ours" / name, **options)
        flags = f"{SHARED} {run.both} {sizes(**new)}".split() + flags_in(report)
        ranks = new["pp"] * max(new["tp"], new["ep"])
        jobs[name] = {"config": run.config, "flags": flags, "ranks": ranks, "keeps_state": True}
    passed(release, jobs, tmp_path)
    for name in jobs:
        for ours, theirs in OUTCOMES.items():
            found = stored(tmp_path / name / f"{ours}.safetensors")
            wanted = stored(folder / name / f"{theirs}.safetensors")
            torch.testing.assert_close(found, wanted, atol=0, rtol=0, msg=f"{name}: {{}}".format)


@pytest.mark.xdist_group("megatron")
def test_the_state_is_found_with_args_and_without(saved, tmp_path):
    release, folder = saved
    for name in RELEASES[release]:
        source, report = folder / name / "ckpt", reshard.verify(folder / name / "ckpt")
        assert report.ok and any(key.endswith("weight.exp_avg") for key in report.digests), name
        if LEGACY not in RUNS[name].saving:
            bare = without_args(source, tmp_path / "bare" / name)
            assert reshard.verify(bare).digests == report.digests, name
        if (folder / name / "config.json").exists():
            reshard.merge(source, tmp_path / name, state="all")
            wanted = stored(folder / name / "optimizer.safetensors")
            if name == "plain-float32":
                wanted = {key: value for key, value in wanted.items() if ".master" not in key}
            assert_same(tmp_path / name, stored(folder / name / "weights.safetensors") | wanted)
