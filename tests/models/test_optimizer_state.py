"""torch's Adam state, through renames, fusions and transposes, into the other frameworks."""

import numpy as np
import pytest
import torch
from torch.distributed.checkpoint.state_dict import get_state_dict

import reshard
from tests.support import dcp
from tests.support.models import build, logits_of, saved
from tests.support.processes import python
from tests.support.tensors import assert_same, stored

pytestmark = [pytest.mark.framework, pytest.mark.xdist_group("transformers")]


def trained(family, folder, kind=torch.optim.AdamW):
    """Saves after three steps, and returns the model after a fourth.

    The gradient of that one is a function of each element, and so the same in any packing.
    """
    model = build(family)
    groups = [
        {
            "params": [p for p in model.parameters() if (p.ndim > 1) == decays],
            "weight_decay": 0.1 * decays,
        }
        for decays in (True, False)
    ]
    optimizer = kind(
        groups, lr=0.02, **({"betas": (0.8, 0.95)} if kind is torch.optim.AdamW else {})
    )
    torch.manual_seed(0)
    for step in range(4):
        if step == 3:
            weights, state = get_state_dict(model, optimizer)
            model.config.save_pretrained(dcp.save({"model": weights, "optim": state}, folder))
        for parameter in model.parameters():
            parameter.grad = (
                torch.randn_like(parameter) if step < 3 else torch.sin(7 * parameter.data)
            )
        optimizer.step()
    return model


def test_megatron_takes_the_step_that_torch_takes(tmp_path):
    models = {
        family: trained(family, tmp_path / f"{family}-in") for family in ("qwen2", "qwen3_moe")
    }
    for family in models:
        options = {"to": "megatron", "names": "megatron-local", "tp": 2, "pp": 2}
        reshard.convert(tmp_path / f"{family}-in", tmp_path / family, **options)
    python("-m", "tests.programs.megatron_step", *(tmp_path / family for family in models))
    for family, model in models.items():
        resumed, control = (np.load(tmp_path / f"{family}{end}.npy") for end in ("", "-control"))
        np.testing.assert_allclose(resumed, logits_of(model), atol=2e-4)
        assert np.abs(control - resumed).max() > 0.05


def test_paddle_takes_the_step_that_torch_takes(tmp_path):
    trained("qwen3", tmp_path / "in").save_pretrained(tmp_path / "after")
    reshard.convert(tmp_path / "in", tmp_path / "out", to="paddle", tp=2)
    reshard.convert(tmp_path / "after", tmp_path / "expected", to="paddle", tp=2)
    python("-m", "tests.programs.paddle_step", tmp_path / "out")
    resumed, control = (stored(tmp_path / f"out{end}.safetensors") for end in ("", "-control"))
    expected = dict(reshard.open(tmp_path / "expected").full())
    assert any("qkv_proj" in name for name in expected)
    torch.testing.assert_close(resumed, expected, atol=1e-6, rtol=1e-5)
    assert all((control[name] - resumed[name]).abs().max() > 1e-3 for name in expected)


@pytest.mark.parametrize("to", ["megatron", "paddle", "deepspeed-universal", "verl"])
@pytest.mark.parametrize("family", ["qwen2", "mixtral"])
def test_the_state_comes_back_to_torch(tmp_path, family, to):
    trained(family, tmp_path / "in")
    reshard.convert(tmp_path / "in", tmp_path / "there", to=to)
    reshard.convert(tmp_path / "there", tmp_path / "back", to="dcp")
    before, after = (
        dcp.tree_in(tmp_path / "in")["optim"],
        dcp.tree_in(tmp_path / "back")["optimizer"],
    )
    assert before["state"].keys() == after["state"].keys()
    for name, slots in before["state"].items():
        assert_same(after["state"][name], slots)
    assert {tuple(group["betas"]) for group in after["param_groups"]} == {(0.8, 0.95)}


@pytest.mark.parametrize("to", ["megatron", "paddle", "deepspeed-universal"])
def test_factored_moments_stop_the_job(cli, tmp_path, to):
    trained("qwen3", tmp_path / "in", torch.optim.Adafactor)
    error = cli("convert", tmp_path / "in", tmp_path / "out", "--to", to, status=1).stderr
    assert "row_var" in error
    assert "--state model" in error
    assert not (tmp_path / "out").exists()
    cli("convert", tmp_path / "in", tmp_path / "out", "--to", to, "--state", "model")


def test_an_ema_copy_follows_its_weight(tmp_path):
    weights = build("qwen3").state_dict()
    ema = {name: tensor + 1 for name, tensor in weights.items()}
    source = dcp.save({"model": weights, "ema": ema}, tmp_path / "in")
    reshard.convert(source, tmp_path / "out", names="paddle", config=saved("qwen3"))
    tree = dcp.tree_in(tmp_path / "out")
    assert "model.layers.0.self_attn.qkv_proj.weight" in tree["model"]
    assert_same(tree["ema"], {name: tensor + 1 for name, tensor in tree["model"].items()})
