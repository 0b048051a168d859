"""What real quantizers wrote goes through reshard, and gives the same logits in transformers."""

import json
import shlex

import pytest

from tests.support.releases import installed, judge
from tests.support.tensors import assert_same, stored

QUANTIZERS = (
    *("bitsandbytes==0.51.0", "compressed-tensors==0.21.0", "torchao==0.18.0"),
    *("optimum-quanto==0.2.7", "hqq==0.2.8.post1", "loguru==0.7.3", "termcolor==3.1.0"),
)
OF_QWEN2 = [
    *("qwen2-nf4", "qwen2-nested", "qwen2-stored_bf16", "qwen2-int8", "qwen2-w4a16"),
    *("qwen2-asymmetric", "qwen2-w8a8", "qwen2-fp8", "qwen2-nvfp4", "qwen2-ao_int8"),
    *("qwen2-ao_fp8", "qwen2-quanto4"),
]
LOADED = [
    *OF_QWEN2,
    *("tied-nested", "tied-ao_int8", "tied-quanto4", "phi3-int8", "phi3-asymmetric"),
    *("moe-nested", "moe-fp8", "gemma2-asymmetric", "gemma2-fp8", "neox-int8", "gpt2-nested"),
    *("llava-nested", "llava-int8", "llava-ao_int8"),
]
ONLY_SAVED = ["qwen2-hqq", "qwen2-quanto8"]
"""transformers does not load the first, and the second does not run on a CPU."""
DEQUANTIZED = [
    *("qwen2-nf4", "qwen2-nested", "qwen2-stored_bf16", "qwen2-stored_fp32", "qwen2-stored_int8"),
    *("qwen2-fp4", "qwen2-nested_fp4", "qwen2-blocks32", "qwen2-int8", "qwen2-w4a16", "qwen2-w8a8"),
    *("qwen2-asymmetric", "qwen2-w8a16", "qwen2-w3", "qwen2-naive", "qwen2-mixed", "qwen2-nvfp4"),
    *("qwen2-nvfp4a4", "qwen2-ct_mxfp4", "odd-nested", "odd-fp4", "odd-stored_bf16", "odd-int8"),
    *("odd-stored_fp32", "odd-rows", "odd-tensor", "odd-blocks", "odd-w8a8_blocks", "odd-w2"),
    *("wide-nested", "wide-blocks4096", "wide-asymmetric", "wide-nvfp4", "wide-int8", "wide-w3"),
    *("gpt2-nested", "gpt2-int8", "llava-nested", "llava-asymmetric", "moe-nested", "moe-experts"),
    *("oss-mxfp4", "tied-nested", "phi3-asymmetric", "neox-int8", "qwen2-nested_fp16"),
    *("llama4-linear", "qwen3vl-linear", "gemma4-linear", "granite-linear", "oss-linear"),
    *("moe-linear", "oss-unsloth", "tied-head"),
    *(
        f"qwen2-{method}-{dtype}"
        for method in ("nested", "int8", "asymmetric", "nvfp4")
        for dtype in ("float16", "float32")
    ),
]
OLD_RELEASE = "compressed-tensors==0.12.2", "loguru==0.7.3", "frozendict==2.4.6"
OF_OLD_RELEASE = ["qwen2-actorder", "wide-actorder", "qwen2-old_w3"]


def quantizers(*arguments):
    # bitsandbytes would compile its kernels anew for each shape.
    settings = {"OMP_NUM_THREADS": "1", "TORCHDYNAMO_DISABLE": "1"}
    libraries = [installed(*QUANTIZERS), installed("llmcompressor==0.15.0")]
    return judge("quantizers.py", *arguments, path=libraries, **settings)


def assert_same_logits(action, sources, results, names):
    said = quantizers(action, *(side / name for name in names for side in (sources, results)))
    verdicts = json.loads(said.stdout.splitlines()[-1])
    assert verdicts == {str(results / name): "same" for name in names}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("quantized")
    quantizers("save", folder, *LOADED, *ONLY_SAVED)
    return folder


def test_a_merge_gives_the_same_tensors_and_logits(cli, saved, tmp_path):
    for name in (*LOADED, *ONLY_SAVED):
        assert not cli("merge", saved / name, tmp_path / name, "--max-shard-size", "8kB").stderr
        assert_same(tmp_path / name, saved / name)
    assert_same_logits("compare", saved, tmp_path, LOADED)


def test_so_does_the_way_through_a_sharded_checkpoint(cli, saved, tmp_path):
    names = [name for name in LOADED if "-ao_" not in name]
    for name in names:
        cli("convert", saved / name, tmp_path / f"{name}-dcp", "--to", "dcp", "--fsdp", 3)
        cli("merge", tmp_path / f"{name}-dcp", tmp_path / name, "--config", saved / name)
    assert_same_logits("compare", saved, tmp_path, names)


def test_a_cast_spares_the_quantized_modules_and_the_result_runs(cli, saved, tmp_path):
    names = [name for name in OF_QWEN2 if not name.endswith(("ao_int8", "ao_fp8", "quanto4"))]
    for name in names:
        job = ["merge", saved / name, tmp_path / name, "--dtype", "fp32"]
        if name.endswith(("nf4", "nested", "stored_bf16")):
            job += shlex.split(cli(*job, status=1).stderr.rstrip(".\n").partition(" with ")[2])
        elif name.endswith("nvfp4"):
            job += cli(*job, status=1).stderr.rstrip(".\n").split()[-2:]
        cli(*job)
        before, after = (
            {key: own for key, own in stored(side).items() if "_proj." in key and "bias" not in key}
            for side in (saved / name, tmp_path / name)
        )
        assert_same(after, before)
    assert_same_logits("near", saved, tmp_path, names)


@pytest.fixture(scope="module")
def known(saved):
    """The folder, with all that --dequantize knows."""
    quantizers("save", saved, *(name for name in DEQUANTIZED if name not in LOADED))
    judge("quantizers.py", "save", saved, *OF_OLD_RELEASE, path=[installed(*OLD_RELEASE)])
    return saved


@pytest.mark.parametrize("dtype", ["bf16", "fp16", "fp32"])
def test_dequantizing_gives_each_librarys_own_weights(cli, known, tmp_path, dtype):
    # FP8's products are rounded only to --dtype, and the library's first to the scales' dtype.
    names = [*DEQUANTIZED, *OF_OLD_RELEASE, *(["qwen2-fp8"] if dtype == "bf16" else [])]
    for name in names:
        assert not cli(
            "merge", known / name, tmp_path / name, "--dequantize", "--dtype", dtype
        ).stderr
    assert_same_logits("plain", known, tmp_path, names)


def test_dequantizing_depends_on_neither_memory_nor_shards(cli, known, tmp_path):
    for name in (own for own in DEQUANTIZED if own.startswith(("wide", "odd", "gpt2", "oss"))):
        whole, cut, out = (tmp_path / f"{name}-{own}" for own in ("whole", "cut", "out"))
        cli("merge", known / name, whole, "--dequantize")
        cli("convert", known / name, cut, "--to", "dcp", "--fsdp", 3, "--names", "keep")
        cli("merge", cut, out, "--dequantize", "--config", known / name, "--max-memory", "40kB")
        assert_same(out, whole)


def test_other_methods_are_refused_by_name(cli, saved, tmp_path):
    for name, title in {
        "ao_int8": "torchao",
        "ao_fp8": "torchao",
        "quanto4": "quanto",
        "quanto8": "quanto",
        "hqq": "HQQ",
    }.items():
        job = "merge", saved / f"qwen2-{name}", tmp_path / name
        assert f"by {title}" in cli(*job, "--dequantize", status=1).stderr


def test_a_model_that_is_partly_dequantized_loads(cli, known, tmp_path):
    names = ["qwen2-fp8", "qwen2-w4a16", "qwen2-w8a16", "qwen2-nvfp4", "qwen2-int8"]
    names += ["tied-nested", "llava-nested", "gpt2-nested"]
    for name in names:
        spared = "--keep-dtype", "*attn*"
        assert not cli("merge", known / name, tmp_path / name, "--dequantize", *spared).stderr
    assert_same_logits("near", known, tmp_path, names)
