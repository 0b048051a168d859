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


def quantizers(*arguments):
    return judge("quantizers.py", *arguments, path=[installed(*QUANTIZERS)], OMP_NUM_THREADS="1")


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


def test_a_model_that_is_partly_dequantized_loads_once_its_config_says_so(cli, saved, tmp_path):
    source, out = saved / "qwen2-fp8", tmp_path / "qwen2-fp8"
    assert "`ignore`" in cli("merge", source, out, "--dequantize", "--keep-dtype", "*attn*").stderr
    config = json.loads((out / "config.json").read_text())
    config["quantization_config"]["ignore"] += ["re:.*mlp.*"]
    (out / "config.json").write_text(json.dumps(config))
    assert_same_logits("near", saved, tmp_path, ["qwen2-fp8"])
