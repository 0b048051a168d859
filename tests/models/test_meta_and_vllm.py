"""Neither runs here, so their forward passes are written out in tests/support/llama.py."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

import reshard
from tests.support import dcp
from tests.support.llama import meta_logits, vllm_logits
from tests.support.models import build, loaded, logits_of, saved
from tests.support.tensors import assert_same

pytestmark = [pytest.mark.framework, pytest.mark.xdist_group("transformers")]


@pytest.fixture(scope="module")
def meta():
    shapes = {"tok_embeddings": (104, 32), "output": (104, 32), "norm": (32,)}
    for layer in range(4):
        own = {
            **{f"attention.w{part}": (32 if part in "qo" else 8, 32) for part in "qkvo"},
            **{f"feed_forward.w{n}": (32, 48) if n == 2 else (48, 32) for n in (1, 2, 3)},
            **dict.fromkeys(("attention_norm", "ffn_norm"), (32,)),
        }
        shapes |= {f"layers.{layer}.{name}": shape for name, shape in own.items()}
    random = torch.Generator().manual_seed(1)
    return {
        f"{name}.weight": torch.randn(shape, generator=random) / 4 + ("norm" in name)
        for name, shape in shapes.items()
    }


def test_torchtitans_llama(meta, tmp_path):
    source = dcp.save({"model": meta}, tmp_path / "in")
    reshard.merge(source, tmp_path / "out", config=saved("llama", vocab_size=104))
    model, expected = loaded(tmp_path / "out"), meta_logits(meta, 4, 4)
    torch.testing.assert_close(logits_of(model), expected, atol=1e-4, rtol=0)
    for number, layer in enumerate(model.model.layers):  # Renamed, but not reordered.
        layer.self_attn.q_proj.weight.data = meta[f"layers.{number}.attention.wq.weight"]
        layer.self_attn.k_proj.weight.data = meta[f"layers.{number}.attention.wk.weight"]
    assert (logits_of(model) - expected).abs().max() > 0.05


def test_the_meta_naming():
    weights = dict(reshard.open(saved("llama"), names="meta").full())
    torch.testing.assert_close(
        meta_logits(weights, 4, 4), logits_of(build("llama")), atol=1e-4, rtol=0
    )


def consolidated(meta, folder, ranks, embedding_axis):
    folder.mkdir()
    for rank in range(ranks):
        state = {"rope.freqs": torch.ones(2)}
        for name, whole in meta.items():
            axis = embedding_axis if "tok_" in name else int(".wo." in name or ".w2." in name)
            pieces = (
                1
                if "norm" in name
                else min(ranks, 2)
                if ".wk." in name or ".wv." in name
                else ranks
            )
            state[name] = whole.chunk(pieces, axis)[rank * pieces // ranks].clone()
        torch.save(state, folder / f"consolidated.{rank:02d}.pth")
    params = {
        "dim": 32,
        "n_layers": 4,
        "n_heads": 8,
        "n_kv_heads": 2,
        "vocab_size": -1,
        "norm_eps": 1e-5,
    }
    (folder / "params.json").write_text(json.dumps(params))
    return folder


@pytest.mark.parametrize(("ranks", "embedding_axis"), [(1, 0), (2, 1), (4, 0)])
def test_consolidated_files(meta, tmp_path, ranks, embedding_axis):
    report = reshard.merge(
        consolidated(meta, tmp_path / "in", ranks, embedding_axis), tmp_path / "out"
    )
    assert list(report.dropped) == ["rope.freqs"]
    torch.testing.assert_close(
        logits_of(loaded(tmp_path / "out")), meta_logits(meta, 4, 4), atol=1e-4, rtol=0
    )


@pytest.mark.parametrize("lost", [1, 3])
def test_a_lost_consolidated_file(cli, meta, tmp_path, lost):
    source = consolidated(meta, tmp_path / "in", 4, 0)
    (source / f"consolidated.{lost:02d}.pth").unlink()
    assert "missing" in cli("merge", source, tmp_path / "out", "--names", "keep", status=1).stderr


def rank_files(folder, ranks):
    return [
        {
            k: v
            for file in folder.glob(f"model-rank-{rank}-part-*")
            for k, v in load_file(file).items()
        }
        for rank in range(ranks)
    ]


@pytest.mark.parametrize("tp", [1, 2, 8])
@pytest.mark.parametrize("family", ["llama", "qwen2", "phi3", "mixtral"])
def test_a_forward_pass_over_vllms_rank_files(tmp_path, family, tp):
    model = build(family, rope_parameters={"rope_type": "default", "rope_theta": 10000.0})
    model.save_pretrained(tmp_path / "in")
    reshard.convert(tmp_path / "in", tmp_path / "out", to="vllm", tp=tp, max_shard_size="10kB")
    ranks = rank_files(tmp_path / "out", tp)
    assert ranks[0]["lm_head.weight"].shape == (128 // tp, 32)
    assert ("model.embed_tokens.weight" in ranks[0]) == (family != "qwen2")
    config = json.loads((tmp_path / "out" / "config.json").read_text())
    torch.testing.assert_close(vllm_logits(ranks, config), logits_of(model), atol=1e-4, rtol=0)


def test_vllm_files_for_other_ranks(tmp_path):
    for tp in (2, 8):
        reshard.convert(saved("qwen2"), tmp_path / str(tp), to="vllm", tp=tp)
    reshard.convert(tmp_path / "8", tmp_path / "recut", tp=2)
    for actual, expected in zip(
        rank_files(tmp_path / "recut", 2), rank_files(tmp_path / "2", 2), strict=True
    ):
        assert_same(actual, expected)


def test_a_template_gives_the_buffers_that_its_vllm_wants(tmp_path):
    reshard.convert(saved("llama"), tmp_path / "plain", to="vllm", tp=2)
    template = shutil.copytree(tmp_path / "plain", tmp_path / "template")
    for file in template.glob("*.safetensors"):
        save_file(
            load_file(file) | {"model.layers.0.self_attn.attn._k_scale": torch.tensor(1.0)}, file
        )
    reshard.convert(saved("llama"), tmp_path / "out", like=template)
    for actual, expected in zip(
        rank_files(tmp_path / "out", 2), rank_files(template, 2), strict=True
    ):
        assert_same(actual, expected)
    reshard.merge(template, tmp_path / "back")
    assert_same(tmp_path / "back", saved("llama"))
