"""Each file of each format lost, emptied, cut short and with flipped bits."""

import random
import shutil

import pytest

import reshard
from tests.support.corpus import CORPUS, checkpoint
from tests.support.tensors import bits, stored

CASES = [
    *("dcp-fsdp2-adam-uneven", "dcp-safetensors", "dcp-hf-writer", "dcp-accelerate"),
    *(
        "paddle-tp2-pp2",
        "paddle-sharding3-flat",
        "paddle-tp2-safetensors",
        "hf-safetensors-moe",
        "hf-bin-tied",
    ),
    *("megatron-dist-optim-v012", "megatron-legacy-llama-tp2pp2", "verl-fsdp2"),
    *(
        "deepspeed-zero3-lora",
        "deepspeed-zero2-moe",
        "deepspeed-stage0",
        "deepspeed-universal-from-zero3",
    ),
    *("vllm", "torch", "meta"),
]
WITHOUT_CHECKSUMS = ("paddle", "safetensors", "dcp-hf", "vllm")
FLIPS = 6


def made(case, folder):
    if (CORPUS / case).exists():
        return shutil.copytree(CORPUS / case, folder) / "ckpt"
    llama = checkpoint("megatron-dist-llama-tp2pp2")
    if case == "vllm":
        reshard.convert(llama, folder / "ckpt", to="vllm", tp=2, max_shard_size="30kB")
    else:
        reshard.merge(
            llama,
            folder / "ckpt" / ("consolidated.00.pth" if case == "meta" else "model.pt"),
            names="meta",
        )
    if case == "meta":
        (folder / "ckpt" / "params.json").write_text(
            '{"dim": 32, "n_layers": 4, "n_heads": 8, "n_kv_heads": 4}'
        )
    return folder / "ckpt"


def outcome(source, out):
    """None for a clean refusal."""
    try:
        reshard.merge(source, out, names="keep", state="all")
    except reshard.Error:
        assert not out.exists()
        return None
    result = {
        name: (tensor.dtype, tensor.shape, bits(tensor)) for name, tensor in stored(out).items()
    }
    shutil.rmtree(out)
    return result


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES)
def test_the_truth_or_a_clean_refusal(tmp_path, case):
    source, out, digests = (
        made(case, tmp_path / "case"),
        tmp_path / "out",
        tmp_path / "digests.json",
    )
    truth, seeded = outcome(source, out), random.Random(case)
    assert truth and reshard.verify(source, save=digests).ok
    for file in sorted(path for path in source.rglob("*") if path.is_file()):
        content = file.read_bytes()
        for kept in (None, 0, len(content) // 2, len(content) - 1):
            file.unlink() if kept is None else file.write_bytes(content[:kept])
            assert outcome(source, out) in (truth, None), (file, kept)
        for _ in range(FLIPS if content else 0):
            flipped, at = bytearray(content), seeded.randrange(len(content))
            flipped[at] ^= 1 << seeded.randrange(8)
            file.write_bytes(flipped)
            if outcome(source, out) not in (truth, None):
                is_unchecked = file.name == ".metadata" or any(
                    word in case for word in WITHOUT_CHECKSUMS
                )
                assert is_unchecked or file.suffix == ".json", (file, at)
                assert not reshard.verify(source, digests, state="all").ok, (file, at)
        file.write_bytes(content)
