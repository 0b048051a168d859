"""Published forms, quantized weights and ties."""

import pytest
import torch

import reshard
from tests.support.architectures import case, weights_in
from tests.support.tensors import assert_same, stored

pytestmark = pytest.mark.framework


def live_form_of(folder, out):
    reshard.convert(folder, out, to="dcp")
    return weights_in(out)


def test_experts_that_were_published_transposed(tmp_path):
    own = case("qwen3_vl_moe.image-text")
    turned = {n: t.transpose(1, 2) if ".experts." in n else t for n, t in own.saved.items()}
    published = own.as_folder(tmp_path / "published", turned)
    assert_same(own.loaded(published), own.live)
    assert_same(live_form_of(published, tmp_path / "dcp"), own.live)
    reshard.merge(published, tmp_path / "hf")
    assert_same(tmp_path / "hf", own.saved)
    reshard.convert(own.dcp, tmp_path / "like", like=published)
    assert_same(tmp_path / "like", published)
    model = own.new_model()
    reshard.load(model, published)
    assert_same(dict(model.state_dict()), own.live)


def test_a_square_expert_is_never_turned_and_that_is_said(tmp_path):
    own = case("qwen3_vl_moe.image-text", "square")
    turned = {n: t.transpose(1, 2) if ".experts." in n else t for n, t in own.saved.items()}
    published = own.as_folder(tmp_path / "published", turned)
    report = reshard.convert(published, tmp_path / "dcp", to="dcp")
    assert_same(weights_in(tmp_path / "dcp"), own.loaded(published))
    assert "down_proj" in report.warnings[0] and "square" in report.warnings[0]


def test_two_published_blocks_become_one_layer(tmp_path):
    own, published = case("dory.causal"), {}
    for name, tensor in own.saved.items():
        for module, odd, stored_as in [
            *(("self_attn", 0, "mixer"), ("mlp", 1, "mixer")),
            *(("lambda_1", 0, "attn_alpha"), ("lambda_2", 1, "mlp_alpha")),
        ]:
            words = name.split(".")
            if words[1:2] == ["layers"] and words[3] == module:
                name = ".".join([*words[:2], str(2 * int(words[2]) + odd), stored_as, *words[4:]])
        published[name] = tensor
    folder = own.as_folder(tmp_path / "published", published)
    assert any(".5.mixer." in name for name in published)
    assert_same(own.loaded(folder), own.live)
    assert_same(live_form_of(folder, tmp_path / "dcp"), own.live)


@pytest.mark.parametrize("method", ["mxfp8", "nvfp4"])
def test_experts_that_transformers_dequantizes(method, tmp_path):
    own, published = case("inkling2_loop_text.causal", "square"), {}
    for name, tensor in own.saved.items():
        published[name] = tensor
        if ".experts.w" not in name:
            continue
        *rows, columns = tensor.shape
        if method == "mxfp8":
            published[name] = (20 * tensor).to(torch.float8_e4m3fn)
            published[f"{name}_scale"] = torch.randint(120, 130, (*rows, columns // 32)).byte()
        else:
            published[name] = torch.randint(256, (*rows, columns // 2)).byte()
            published[f"{name}_scale"] = torch.rand(*rows, columns // 16).to(torch.float8_e4m3fn)
            published[f"{name}_amax"] = torch.rand(rows[0]) + 1
            published[f"{name}_outer_scale_denominator"] = torch.full(rows[:1], 2688.0)
    folder = own.as_folder(tmp_path / "published", published)
    assert len(published) > len(own.saved)
    report = reshard.convert(folder, tmp_path / "dcp", to="dcp")
    assert_same(weights_in(tmp_path / "dcp"), own.loaded(folder))
    assert not report.warnings
    reshard.merge(folder, tmp_path / "hf")
    assert_same(tmp_path / "hf", folder)


def test_older_names_and_buffers(cli, tmp_path):
    own = case("gpt2.causal")
    old = {name.removeprefix("transformer."): tensor for name, tensor in own.saved.items()}
    folder = own.as_folder(tmp_path / "old", old | {"h.0.attn.bias": torch.ones(1, 1, 4, 4)})
    result = cli("merge", folder, tmp_path / "hf", "--json")
    assert_same(tmp_path / "hf", own.saved)
    assert list(result.json["dropped"]) == ["h.0.attn.bias"]
    cli("verify", folder, tmp_path / "hf")
    cli("verify", own.dcp, folder)
    cli("convert", own.dcp, tmp_path / "like", "--like", folder)
    assert_same(tmp_path / "like", old)
    cli("merge", folder, tmp_path / "kept", "--names", "keep")
    assert_same(tmp_path / "kept", folder)

    own = case("bert.masked")
    old = {
        n.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta"): t
        for n, t in own.saved.items()
    }
    assert_same(live_form_of(own.as_folder(tmp_path / "bert", old), tmp_path / "dcp"), own.live)


def test_multi_token_layers_stay_in_a_folder_and_not_in_a_trainers(tmp_path):
    own, extra = case("qwen3_next.causal"), {"mtp.fc.weight": torch.ones(4, 4)}
    folder = own.as_folder(tmp_path / "in", own.saved | extra)
    assert not reshard.merge(folder, tmp_path / "hf").warnings
    assert_same(tmp_path / "hf", own.saved | extra)
    assert list(reshard.convert(folder, tmp_path / "dcp", to="dcp").dropped) == list(extra)


def test_a_tie_of_different_values_is_refused_unless_no_config_can_undo_it(cli, tmp_path):
    for name, status in (("gpt2.causal", 1), ("t5.seq2seq", 0)):
        own = case(name)
        weights = own.live | {"lm_head.weight": own.live["lm_head.weight"] + 1}
        source = own.as_dcp(tmp_path / name, {"model": weights})
        said = cli("merge", source, tmp_path / "hf", status=status).stderr
        assert ("lm_head.weight differs from" in said) == bool(status)
    assert_same(own.loaded(tmp_path / "hf"), weights)


def in_fp8(weights, block):
    quantized = dict(weights)
    for name, tensor in weights.items():
        if ".experts." in name and tensor.ndim == 2:
            quantized[name] = (20 * tensor).to(torch.float8_e4m3fn)
            quantized[f"{name}_scale_inv"] = torch.rand([-(-n // block) for n in tensor.shape])
    return quantized, {"quant_method": "fp8", "weight_block_size": [block, block]}


def test_fp8_scales_follow_their_experts(cli, tmp_path):
    own = case("qwen3_next.causal")
    weights, settings = in_fp8(own.saved, 8)
    folder = own.as_folder(tmp_path / "in", weights, quantization_config=settings)
    live, start = live_form_of(folder, tmp_path / "dcp"), "model.layers.0.mlp.experts"
    halves = [weights[f"{start}.3.{half}_proj.weight_scale_inv"] for half in ("gate", "up")]
    assert torch.equal(live[f"{start}.gate_up_proj_scale_inv"][3], torch.cat(halves))
    cli("merge", tmp_path / "dcp", tmp_path / "back")
    assert_same(tmp_path / "back", weights)

    weights, settings = in_fp8(own.saved, 16)
    folder = own.as_folder(tmp_path / "uneven", weights, quantization_config=settings)
    assert "--dequantize" in cli("convert", folder, tmp_path / "no", "--to", "dcp", status=1).stderr
    cli("merge", folder, tmp_path / "same")
    assert_same(tmp_path / "same", weights)


def test_packed_weights_are_renamed_but_not_stacked(cli, tmp_path):
    own, weights = case("qwen3_next.causal"), {}
    for name, tensor in own.saved.items():
        if name.endswith(("up_proj.weight", "q_proj.weight")):
            module = name.removesuffix("weight")
            weights |= {module + part: torch.ones(2, 3).int() for part in ("qweight", "qzeros")}
        else:
            weights[name] = tensor
    folder = own.as_folder(tmp_path / "in", weights, quantization_config={"quant_method": "awq"})
    assert not cli("merge", folder, tmp_path / "hf").stderr
    assert_same(tmp_path / "hf", weights)
    assert "is quantized" in cli("convert", folder, tmp_path / "no", "--to", "dcp", status=1).stderr


def test_fp16_spares_more_than_bf16(tmp_path):
    own = case("t5.seq2seq")
    reshard.merge(own.dcp, tmp_path / "hf", dtype="fp16")
    theirs = own.model_class.from_pretrained(own.hf, dtype=torch.float16).state_dict()
    ours = stored(tmp_path / "hf")
    assert_same(ours, {name: theirs[name] for name in ours})
    assert {tensor.dtype for tensor in ours.values()} == {torch.float16, torch.float32}
    opened = dict(reshard.open(own.hf).full(dtype="fp16"))
    assert_same(opened, ours)


def test_a_part_of_the_model(cli, tmp_path):
    own = case("qwen3_next.causal")
    cli("merge", own.dcp, tmp_path / "hf", "--include", "model.layers.1.*")
    assert_same(tmp_path / "hf", {n: t for n, t in own.saved.items() if ".layers.1." in n})
    arguments = "--to", "dcp", "--exclude", "*.experts.2.up_proj.*"
    said = cli("convert", own.hf, tmp_path / "dcp", *arguments, status=1).stderr
    assert "experts.2.up_proj.weight is left out" in said


def test_a_layout_that_the_plans_do_not_give(cli, tmp_path):
    def refusal(name, *options):
        return cli(
            "convert", case(name).hf, tmp_path / "out", "--to", "dcp", *options, status=1
        ).stderr

    assert "no tensor-parallel plan" in refusal("bert.masked", "--tp", 2)
    assert "no expert-parallel plan" in refusal("gemma3.causal", "--ep", 2)
    assert "would work: 1, 2, 4." in refusal("gemma3.causal", "--tp", 3)
    assert "would work: 1, 2, 4." in refusal("qwen3_next.causal", "--ep", 3)
    assert "--names hf" in refusal("qwen3_next.causal", "--ep", 2, "--names", "keep")
