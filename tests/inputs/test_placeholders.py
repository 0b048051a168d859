"""What a sharded model has in the place of its weights is never taken for them."""

import shutil

import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import save_file

import reshard
from tests.support import corpus
from tests.support.corpus import REPORTS
from tests.support.tensors import assert_same, stored

E, M, V = torch.empty(0), torch.ones(4, 6), torch.ones(4)
LONG = torch.ones(40)
PARTLY = {"embed.weight": E, "up.weight": M, "up.bias": V}
LORA = "base_model.model.layers.0.q_proj.lora_{}.weight"


def save(tensors, path):
    tensors = {name: tensor.clone() for name, tensor in tensors.items()}
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix == ".safetensors":
        save_file(tensors, path)
    elif path.suffix == ".ckpt":
        torch.save({"state_dict": tensors, "epoch": 3}, path)
    elif path.suffix:
        torch.save(tensors, path)
    else:
        dcp.save({"model": tensors}, checkpoint_id=path, no_dist=True)
    return path


def refusal(cli, source, tmp_path):
    [problem] = cli("inspect", source, "--json", status=1).json["problems"]
    assert cli("verify", source, "--json", status=1).json["problems"] == [problem]
    for command in ("merge", "convert"):
        assert problem in cli(command, source, tmp_path / "out", status=1).stderr
    assert not (tmp_path / "out").exists()
    with pytest.raises(reshard.Error, match="in the place of weights"):
        reshard.open(source)
    return problem


def test_the_reported_saves(cli, tmp_path):
    problem = refusal(cli, REPORTS / "zero3-not-gathered/ckpt", tmp_path)
    assert all(word in problem for word in ("embed_in.weight", "[0]", "ZeRO-3", "global_stepN"))
    problem = refusal(cli, REPORTS / "fsdp1-flat-params/ckpt", tmp_path)
    assert "1._flat_param" in problem and "names and shapes" in problem


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("name", ["a.safetensors", "a.bin", "a.pt", "a.ckpt", "dcp"])
def test_only_the_large_weights_are_placeholders(cli, tmp_path, name):
    problem = refusal(cli, save(PARTLY | {"cache": E}, tmp_path / name), tmp_path)
    assert "(embed.weight)" in problem and "ZeRO-3" in problem


@pytest.mark.parametrize(
    ("tensors", "words"),
    [
        ({LORA.format("A"): M, LORA.format("B"): E}, "empty placeholders"),
        ({"experts.gate_up_proj": E, "router.weight": M}, "empty placeholders"),
        ({"rnn.weight_ih_l0": E, "rnn.bias_ih_l0": V}, "empty placeholders"),
        ({"alpha": E, "beta": E, "rotary.inv_freq": V}, "empty placeholders"),
        ({"experts.w13": E, "router.weight": M}, "empty placeholders"),
        ({"linear_0.w_0": E, "linear_0.b_0": V}, "empty placeholders"),
        ({"conv_in.weight": LONG, "conv_in.bias": V[:2], "mid.weight": M}, "flat pieces"),
        ({"fc.weight": E.to(torch.uint8), "norm.weight": V}, "empty placeholders"),
        ({"embed_tokens.weight": V, "lm_head.weight": E, "0.q_proj.weight": M}, "flat pieces"),
        ({"0.q_proj.weight": LONG, "0.k_proj.weight": V}, "flat pieces"),
        ({"0.weight": V, "1.weight": V, "1.bias": E}, "flat pieces"),
        ({"0.weight": LONG, "0.bias": V[:2], "1.weight": V, "1.bias": V[:3]}, "flat pieces"),
        ({"flat_param": V}, "flat buffers"),
        ({"layers.0._fsdp_wrapped_module.flat_param_0": V, "head.weight": M}, "flat buffers"),
        ({"fc.weight.ds_tensor": V}, "flat buffers"),
    ],
)
def test_kinds_of_placeholders(cli, tmp_path, tensors, words):
    assert words in cli("verify", save(tensors, tmp_path / "a.safetensors"), status=1).stdout


@pytest.mark.parametrize(
    "tensors",
    [
        {"fc.weight": M, "fc._extra_state": E.to(torch.uint8), "buffer": E, "dummy_param": E},
        {"fc.weight": M, "fc.bias": E, "fc.g_idx": E.int(), "dummy.weight": E},
        {"fc.weight": M, "fc.weight_fake_quant.min_val": E, "loss.weight": E, "pos_weight": E},
        {"embed.weight": M[:, :0], "fc.weight": M[:0], "fc.bias": E, "norm.weight": E},
        {"1.weight": E, "1.bias": E, "1.running_mean": E, "2.weight": M},
        {"norm.weight": V, "norm.bias": V, "act.weight": V[:1], "fc_norm.weight": V, "gain": V},
        {"linear.weight": V, "linear.bias": V[:1], "ln_proj.weight": V, "bn_fc.weight": V},
        {"proj.weight": V, "proj.bias": V, "norm.query.weight": V, "norm.key.weight": V},
        {"unused": E},
        {"a.fc.weight": V, "b.fc.weight": V, "b.fc.bias": V[:2]},
    ],
)
def test_really_empty_tensors_and_vectors_are_legal(cli, tmp_path, tensors):
    source = save(tensors, tmp_path / "a.safetensors")
    assert cli("inspect", source, "--json").json["problems"] == []
    assert not cli("merge", source, tmp_path / "out.safetensors").stderr
    assert_same(tmp_path / "out.safetensors", tensors)


@pytest.mark.parametrize("name", ["extra.weight", "pos_embed"])
def test_one_empty_tensor_with_a_vague_name_is_only_warned_of(cli, tmp_path, name):
    tensors = {name: E, "fc.weight": M}
    source = save(tensors, tmp_path / "a.safetensors")
    assert f"{name} has the shape [0]" in cli("merge", source, tmp_path / "out").stderr
    assert_same(tmp_path / "out", tensors)


@pytest.mark.parametrize(
    ("saved", "step"),
    [
        ("run", "run/global_step7"),
        ("run", "run/checkpoint-7/global_step7"),
        ("run/final", "run/checkpoint-7/global_step7"),
    ],
)
def test_the_step_with_the_real_weights_is_named(cli, tmp_path, saved, step):
    case = "deepspeed-zero3-tied-uneven"
    shutil.copytree(next(corpus.checkpoint(case).glob("global_step*")), tmp_path / step)
    (tmp_path / step).with_name("global_step9").mkdir()
    truth = stored(corpus.truth(case))
    save(dict.fromkeys(truth, E), tmp_path / saved / "model.safetensors")
    error = cli("merge", tmp_path / saved, tmp_path / "out", status=1).stderr
    assert f"may be in {tmp_path / step}: pass that" in error
    cli("merge", tmp_path / step, tmp_path / "out.safetensors", "--names", "keep")
    assert_same(tmp_path / "out.safetensors", truth)


def test_a_whole_file_beside_the_placeholders_is_named(cli, tmp_path):
    whole = PARTLY | {"embed.weight": M}
    save(PARTLY, tmp_path / "run/model.safetensors")
    save({"other.weight": M}, tmp_path / "run/a_head.bin")
    real = save(whole, tmp_path / "run/pytorch_model.bin")
    assert f"may be in {real}:" in cli("merge", real.parent, tmp_path / "out", status=1).stderr
    cli("merge", real, tmp_path / "out")
    assert_same(tmp_path / "out", whole)


def test_leaving_out_all_placeholders_gives_the_rest(cli, tmp_path):
    source = save(PARTLY | {"head.weight": E}, tmp_path / "a.safetensors")
    out, globs = tmp_path / "out.safetensors", ("--include", "up.*")
    cli("merge", source, out, "--exclude", "embed.*", status=1)
    assert "They are left out" in cli("merge", source, out, *globs).stderr
    assert_same(out, {"up.weight": M, "up.bias": V})
    cli("verify", out, source, *globs)
    assert "placeholders" in cli("verify", out, source, status=1).stdout


def test_a_glob_for_the_container_does_not_let_them_through(cli, tmp_path):
    source = save(PARTLY, tmp_path / "a.ckpt")
    error = cli("merge", source, tmp_path / "out", "--include", "state_dict.*", status=1).stderr
    assert "placeholders" in error


def test_leaving_out_flat_matrices_does_not_vouch_for_the_vectors(cli, tmp_path):
    tensors = {"q_proj.weight": V, "norm.weight": V[:3], "lm_head.weight": E}
    source = save(tensors, tmp_path / "a.safetensors")
    cli("merge", source, tmp_path / "out", "--include", "norm.*", status=1)


def test_placeholders_beside_a_sound_model(cli, tmp_path):
    torch.save({"model": {"fc.weight": M}, "ema": {"fc.weight": E}}, tmp_path / "a.pt")
    assert "ema.fc.weight" in cli("merge", tmp_path / "a.pt", tmp_path / "out").stderr
    assert_same(tmp_path / "out", {"fc.weight": M})
    error = cli("merge", tmp_path / "a.pt", tmp_path / "ema", "--include", "ema.*", status=1).stderr
    assert "placeholders" in error
