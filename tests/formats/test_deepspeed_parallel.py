"""DeepSpeed's saves with pipeline, tensor and expert parallelism."""

import json
import re
import shutil

import pytest
import torch

import reshard
from tests.support.parallel_zero import copy_of, folder_of, variants, whole_truth, with_hf_names
from tests.support.tensors import assert_same, stored
from tests.support.torch_files import load_leniently

TIED, CUT = "deepspeed-3d-pipeline-tied", "deepspeed-3d-pipeline-tp2"
AUTOTP, MOE = "deepspeed-3d-autotp-zero2", "deepspeed-3d-moe"
BF16, FUSED = "deepspeed-3d-pipeline-bf16-zero0", "pipeline-tp2-fused"
KEYLESS = "tied-fp32-zero0"
INFO = "universal_checkpoint_info"
LAYOUT = """
[mesh]
pp = 2
tp = 2
[[tensors]]
match = "*.o_proj.weight"
split = { tp = 1 }
[[tensors]]
match = "*.down_proj.weight"
split = { tp = 1 }
[[tensors]]
match = "*.qkv_proj.weight"
split = { tp = 0 }
parts = [16, 8, 8]
[[tensors]]
match = "*.gate_up_proj.weight"
split = { tp = 0 }
parts = [8, 8]
"""
VOCABULARY = '[[tensors]]\nmatch = "tied_modules.*"\nsplit = { tp = 0 }\n'


def saved(case):
    return folder_of(case) / "ckpt"


def everything(source, folder, names="keep", **options):
    """The weights and their state, with frozen ones widened as the truth has them."""
    path = folder / "all.safetensors"
    reshard.merge(source, path, names=names, state="all", overwrite=True, **options)
    return {name: tensor.float() for name, tensor in stored(path).items()}


def edit(folder, pattern, change):
    paths = list(folder.glob(pattern))
    assert paths
    for path in paths:
        root = load_leniently(path)
        change(root)
        torch.save(root, path)


def edit_config(step, **changes):
    path = step.parent / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def refusal(cli, source, *options):
    return cli("merge", source, source / "out", *options, status=1).stderr


def hints(universal, name, slot="fp32"):
    found = torch.load(next(universal.glob(f"*/zero/{name}/{slot}.pt")), weights_only=True)
    return {key: value for key, value in found.items() if key != "param"}


@pytest.mark.parametrize("case", [case for case in variants() if case != KEYLESS])
def test_the_truth(tmp_path, case):
    assert_same(everything(saved(case), tmp_path), whole_truth(case))


@pytest.mark.parametrize("case", [FUSED, "autotp-phi3-uneven", "pipeline-frozen"])
def test_the_shards_that_inspect_lists_cover_each_weight_once(cli, case):
    for name, tensor in cli("inspect", saved(case), "--json").json["tensors"].items():
        if tensor["kind"] == "weight":
            counts = torch.zeros(tensor["shape"])
            for shard in (shard for shard in tensor["shards"] if not shard.get("replica")):
                ends = zip(shard["offset"], shard["shape"], strict=True)
                box = tuple(slice(start, start + size) for start, size in ends)
                added = torch.zeros(shard["shape"])
                added.view(-1)[slice(*shard.get("flat_range", [None]))] = 1
                counts[box] += added
            assert (counts == 1).all(), name


@pytest.mark.parametrize(
    ("case", "layout"),
    [
        (TIED, "ZeRO stage 1, dp=2, pp=2"),
        (CUT, "ZeRO stage 1, dp=1, pp=2, tp=2"),
        (AUTOTP, "ZeRO stage 2, dp=2, tp=2"),
        ("moe-zero0", "ZeRO stage 0, dp=2, ep=2"),
        ("pipeline-moe", "ZeRO stage 1, dp=2, pp=2, ep=2"),
    ],
)
@pytest.mark.parametrize("is_recorded", [True, False])
def test_the_layout(cli, tmp_path, case, layout, is_recorded):
    step = copy_of(case, tmp_path)
    if not is_recorded and case != "moe-zero0":
        edit(step, "mp_rank_*", lambda root: root.pop("checkpoint_parallel_dimensions"))
    assert cli("inspect", step, "--json").json["layout"] == layout


@pytest.mark.parametrize("case", [TIED, CUT, FUSED, "pipeline-twelve-layers"])
def test_a_usual_pipeline_takes_transformers_names(cli, tmp_path, case):
    printed = cli("merge", saved(case), tmp_path, "--state", "all")
    assert_same(tmp_path, with_hf_names(whole_truth(case), case))
    for old, new in json.loads((folder_of(case) / "case.json").read_text())["hf_names"].items():
        assert f"{old} -> {new}" in printed.stdout
    assert printed.stderr == ""


def test_the_names_survive_globs_a_universal_checkpoint_and_verify(cli, tmp_path):
    assert "lacks" not in cli("convert", saved(TIED), tmp_path / "universal").stderr
    cli("merge", tmp_path / "universal", tmp_path / "hf")
    cli("verify", saved(TIED), tmp_path / "hf")
    cli("merge", saved(TIED), tmp_path / "part", "--include", "4.mlp.up_proj.weight")
    assert list(stored(tmp_path / "part")) == ["model.layers.2.mlp.up_proj.weight"]


def test_layers_within_wrappers_and_a_head_beside_its_norm(tmp_path):
    step = copy_of("pipeline-fp32-zero0", tmp_path)
    norm, head = (step / f"layer_0{number}-model_states.pt" for number in (3, 4))
    ends = {"norm.weight": norm, "out.weight": head}
    torch.save({name: torch.load(path)["weight"] for name, path in ends.items()}, norm)
    head.unlink()
    for path in step.glob("layer_0[12]-*"):
        torch.save({f"block.{name}": value for name, value in torch.load(path).items()}, path)
    expected = with_hf_names(whole_truth("pipeline-fp32-zero0"), "pipeline-fp32-zero0")
    assert_same(everything(step, tmp_path, names="hf"), expected)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"num_hidden_layers": 4}, "it has 3 layers with that model's names, and not 4"),
        ({"tie_word_embeddings": False}, "nothing in it would be lm_head.weight"),
        ({"intermediate_size": 35}, "2.mlp.gate_proj.weight has the shape [34, 24]"),
        ({"num_hidden_layers": "3"}, "sizes that are no whole numbers"),
        ({"model_type": "gpt2", "architectures": None}, "it has 0 layers"),
        ({"model_type": "mine", "architectures": None}, "does not know the model"),
    ],
)
def test_any_other_pipeline_needs_rules(cli, tmp_path, changes, cause):
    edit_config(step := copy_of(TIED, tmp_path), **changes)
    assert cause in (error := refusal(cli, step))
    assert "--rules" in error


def test_a_weight_that_the_model_lacks_must_be_left_out(cli, tmp_path):
    step = copy_of(TIED, tmp_path)
    torch.save({"gain": torch.ones(3)}, step / "layer_01-model_states.pt")
    assert "has no place for 1.gain" in refusal(cli, step)
    cli("merge", step, tmp_path / "out", "--exclude", "1.gain")


def test_two_weights_for_one_place(cli, tmp_path):
    step, norm = copy_of(TIED, tmp_path), whole_truth(TIED)["5.weight"]
    other = torch.arange(24.0)
    torch.save({"weight": other}, step / "layer_06-model_states.pt")
    assert "5.weight or 6.weight could be model.norm.weight" in refusal(cli, step)
    for left_out, taken in (("5.weight", other), ("6.weight", norm)):
        found = everything(step, tmp_path, names="hf", exclude=[left_out])
        assert torch.equal(found["model.norm.weight"], taken)
    torch.save({"norm.weight": other}, step / "layer_06-model_states.pt")
    assert "has no place for 5.weight" in refusal(cli, step)


def test_a_sequential_model_is_no_pipeline(cli, tmp_path):
    weights = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Linear(4, 2)).state_dict()
    torch.save(weights, tmp_path / "weights.pt")
    reshard.convert(tmp_path / "weights.pt", tmp_path / "run", to="deepspeed", zero=0)
    (tmp_path / "run/config.json").write_text('{"model_type": "mine"}')
    assert "names are unchecked" in cli("merge", tmp_path / "run", tmp_path / "out").stderr
    assert_same(tmp_path / "out", dict(weights))


def test_missing_optimizer_files_have_their_true_names(cli, tmp_path):
    for path in (step := copy_of(TIED, tmp_path)).glob("*optim_states.pt"):
        path.unlink()
    assert "/bf16_zero_pp_rank_0_mp_rank_00_optim_states.pt is missing" in refusal(cli, step)


@pytest.mark.parametrize(
    ("case", "file"),
    [
        (TIED, "layer_03-model_states.pt"),
        (TIED, "mp_rank_00_model_states.pt"),
        (TIED, "mp_rank_01_model_states.pt"),
        (TIED, "bf16_zero_pp_rank_1_mp_rank_01_optim_states.pt"),
        (BF16, "layer_00-model_states.pt"),
        (BF16, "layer_04-model_states.pt"),
        (BF16, "bf16_zero_pp_rank_1_mp_rank_00_optim_states.pt"),
        ("pipeline-fp32-zero0", "layer_04-model_states.pt"),
        (CUT, "layer_02-model_01-model_states.pt"),
        (CUT, "mp_rank_03_model_states.pt"),
        (CUT, "bf16_zero_pp_rank_0_mp_rank_02_optim_states.pt"),
        (AUTOTP, "mp_rank_01_model_states.pt"),
        (AUTOTP, "bf16_zero_pp_rank_0_mp_rank_01_optim_states.pt"),
        ("autotp-zero3-frozen", "zero_pp_rank_1_mp_rank_01_model_states.pt"),
        (MOE, "layer_1_expert_5_mp_rank_00_model_states.pt"),
        ("moe-zero0", "expp_rank_0_mp_rank_00_optim_states.pt"),
    ],
)
def test_a_missing_file_is_named(cli, tmp_path, case, file):
    ((step := copy_of(case, tmp_path)) / file).unlink()
    assert file in refusal(cli, step)
    result = cli("inspect", step, status=1)
    assert file in result.stdout + result.stderr


def test_a_missing_last_expert_rank_costs_only_the_state(cli, tmp_path):
    step = copy_of("moe-zero0", tmp_path)
    (step / "expp_rank_1_mp_rank_00_optim_states.pt").unlink()
    assert "expp_rank_1_mp" in cli("convert", step, tmp_path / "out", status=1).stderr
    cli("merge", step, tmp_path / "out")
    assert_same(tmp_path / "out", folder_of("moe-zero0") / "weights.safetensors")


def test_a_tied_module_whose_key_is_not_saved(cli, tmp_path):
    source, truth = saved(KEYLESS), whole_truth(KEYLESS)
    assert_same(everything(source, tmp_path, names="hf"), with_hf_names(truth, KEYLESS))
    error = cli("convert", source, tmp_path / "universal", status=1).stderr
    rule = re.search("`(.* -> tied_modules.KEY.weight)`", error)[1]
    reshard.convert(source, tmp_path / "universal", rules=[rule.replace("KEY", "embed")])
    assert_same(everything(tmp_path / "universal", tmp_path), truth)


def test_stages_of_two_saves(cli, tmp_path):
    edit(step := copy_of(TIED, tmp_path), "mp_rank_01*", lambda root: root.update(global_steps=9))
    assert "mp_rank_01_model_states.pt is of step 9" in refusal(cli, step)


def test_a_tied_weight_that_differs_by_stage_gets_a_warning(cli, tmp_path):
    def shift(root):
        kept = ("single_partition_of_fp32_groups", "base_optimizer_state")
        root["optimizer_state_dict"] = {key: root["optimizer_state_dict"][key] for key in kept}
        root["optimizer_state_dict"][kept[0]][0].data += 1

    edit(step := copy_of(TIED, tmp_path), "*mp_rank_01_optim_states.pt", shift)
    result = cli("merge", step, tmp_path / "out", "--names", "keep")
    assert "different values of tied_modules.embed.weight" in result.stderr
    name = "tied_modules.embed.weight"
    assert torch.equal(stored(tmp_path / "out")[name], whole_truth(TIED)[name])


def test_the_order_of_expert_ranks_where_the_config_was_a_path(tmp_path):
    for case in (MOE, "moe-data-first"):
        edit(step := copy_of(case, tmp_path), "mp_*", lambda root: root.update(ds_config="ds.json"))
        assert_same(everything(step, tmp_path), whole_truth(case))


@pytest.mark.parametrize("case", [AUTOTP, "autotp-phi3-uneven", "autotp-sub-parameters"])
@pytest.mark.parametrize("has_map", [True, False])
def test_recorded_cuts_need_no_config(tmp_path, case, has_map):
    step = copy_of(case, tmp_path, config=False)
    if not has_map:
        edit(step, "mp_rank_*", lambda root: root[INFO].pop("affine_map"))
    assert_same(everything(step, tmp_path), whole_truth(case))


def test_old_lists_lack_the_copies_and_the_fused_parts(cli, tmp_path):
    step = copy_of("autotp-0192-phi3", tmp_path, config=False)
    assert "it may be fused, and only the model's --config" in refusal(cli, step)
    fused = ["*.qkv_proj.*", "*.gate_up_proj.*"]
    rest = {
        n: t for n, t in whole_truth("autotp-0192-phi3").items() if not re.search("qkv|gate", n)
    }
    assert_same(everything(step, tmp_path, exclude=fused), rest)


def test_lists_that_lack_the_copies_still_cut_the_biases(tmp_path):
    def forget(root):
        del root[INFO]["affine_map"], root[INFO]["tp_replicated_parameter_patterns"]

    edit(step := copy_of(AUTOTP, tmp_path, config=False), "mp_rank_*", forget)
    assert_same(everything(step, tmp_path), whole_truth(AUTOTP))


def test_a_trainers_own_lists_and_its_padded_vocabulary(cli, tmp_path):
    fused = {"patterns": [r"\d+.self_attn.qkv"], "shape": ((16, 8, 8), 16), "partition_dim": 0}
    lists = {
        "tp_replicated_parameter_patterns": [r"\d+.*norm.weight", r"3.weight"],
        "parameter_with_row_parallelism_patterns": [r"\d+.\w+.(o|down)_proj.weight"],
        "parameter_with_2_sub_params_cat_dim_0": [r"\d+.mlp.gate_up_proj.weight"],
        "parameter_with_sub_params": [fused],
        "vocabulary_parameter_patterns": ["tied_modules.embed.weight"],
        "original_vocab_size": 53,
    }
    step = copy_of(FUSED, tmp_path, config=False)
    edit(step, "mp_rank_*", lambda root: root.update({INFO: lists}))
    assert_same(everything(step, tmp_path), whole := whole_truth(FUSED))
    assert "Cut the padding off" in cli("convert", step, tmp_path / "universal").stdout
    whole |= {name: tensor[:53] for name, tensor in whole.items() if "embed" in name}
    assert_same(everything(tmp_path / "universal", tmp_path), whole)


def first_piece(info):
    return info["affine_map"]["params"][r"^model\.norm\.weight$"]["ranks"][0]["pieces"][0]


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda info: info["affine_map"].update(version=2), "affine map of version 2"),
        (lambda info: first_piece(info).update(scale=0.5), "times a scale"),
        (lambda info: first_piece(info).update(source=[0, [2]]), "no block of the shape [24]"),
        (
            lambda info: info.update(autotp_unsupported_parameter_patterns={"lm_head": "Odd."}),
            "lm_head.weight: AutoTP could not record its cut (Odd)",
        ),
        (lambda info: info.update(vocabulary_parameter_patterns=["(a+)+$"]), "does not run"),
    ],
)
def test_records_that_are_refused_by_name(cli, tmp_path, change, cause):
    edit(step := copy_of(AUTOTP, tmp_path), "mp_rank_*", lambda root: change(root[INFO]))
    assert cause in refusal(cli, step)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"checkpoint_parallel_dimensions": {"pp_degree": 1, "tp_degree": 1}}, "Ulysses"),
        ({"num_experts": [2]}, "deepspeed.moe under tensor parallelism"),
    ],
)
def test_layouts_that_are_refused_by_name(cli, tmp_path, changes, cause):
    edit(step := copy_of(AUTOTP, tmp_path), "mp_rank_*", lambda root: root.update(changes))
    assert cause in refusal(cli, step)


@pytest.mark.parametrize("case", [CUT, "autotp-0169-phi3"])
def test_cuts_that_nothing_gives_are_not_guessed(cli, tmp_path, case):
    step = copy_of(case, tmp_path, config=False)
    assert re.search("does not record on which axis.*--config.*--from-layout", refusal(cli, step))
    assert "tp=2" in cli("inspect", step, status=1).stdout
    cli("merge", saved(TIED), step, "--overwrite")
    assert sorted(path.name for path in step.iterdir()) == ["config.json", "model.safetensors"]


@pytest.mark.parametrize(
    ("size", "cause"), [(17, "hold copies of it, but the values differ"), (35, "do not make the")]
)
def test_the_config_of_another_model(cli, tmp_path, size, cause):
    edit_config(step := copy_of(CUT, tmp_path), intermediate_size=size)
    assert cause in refusal(cli, step)
    assert re.search(f"{cause}.*the right --config", refusal(cli, step, "--names", "keep"))


def test_copies_of_a_vocabulary_are_not_taken_for_its_slices(cli, tmp_path):
    edit_config(step := copy_of(CUT, tmp_path), vocab_size=64)
    assert "copies of it, whose 53 rows are fewer than the vocabulary" in refusal(cli, step)
    edit_config(step, vocab_size=106)
    assert "slice of 0.weight, 4.weight, but" in cli("merge", step, tmp_path / "out").stderr


def test_biases_that_a_parallel_residual_may_sum(cli, tmp_path):
    edit_config(step := copy_of(CUT, tmp_path), mlp_bias=True)
    for path in step.glob("layer_0[12]-*"):
        sizes = {"gate": 17, "up": 17, "down": 24}
        biases = {f"mlp.{name}_proj.bias": torch.ones(size) for name, size in sizes.items()}
        torch.save(torch.load(path) | biases, path)
    assert cli("merge", step, tmp_path / "out").stderr == ""
    edit_config(step, use_parallel_residual=True)
    warning = cli("merge", step, tmp_path / "parallel").stderr
    assert re.search("rank's 1.mlp.down_proj.bias, 2.mlp.down_proj.bias. .* by 2", warning)


def test_like_takes_its_cuts_from_the_config_of_the_source(cli, tmp_path):
    like = copy_of(CUT, tmp_path, config=False)
    cli("convert", saved(CUT), tmp_path / "out", "--like", like)
    assert_same(everything(tmp_path / "out", tmp_path), whole_truth(CUT))
    (tmp_path / "out/config.json").unlink()
    error = cli("convert", tmp_path / "out", tmp_path / "again", "--like", like, status=1).stderr
    assert re.search("--like: .* does not record on which axis", error)


def test_a_layout_file_gives_the_cuts(cli, tmp_path):
    step, layout = copy_of(FUSED, tmp_path, config=False), tmp_path / "layout.toml"
    layout.write_text(LAYOUT + VOCABULARY)
    assert_same(everything(step.parent, tmp_path, from_layout=layout), whole_truth(FUSED))
    layout.write_text(LAYOUT)
    error = refusal(cli, step, "--from-layout", layout)
    assert re.search("tied_modules.embed.weight: by .* Correct .*layout.toml", error)
    layout.write_text(LAYOUT + VOCABULARY + VOCABULARY.replace("tied_modules.*", "3.weight"))
    warning = cli("merge", step, tmp_path / "out", "--from-layout", layout).stderr
    assert "has a slice of 3.weight, but their values look the same" in warning
    layout.write_text(LAYOUT.replace("tp = 2", "tp = 4"))
    assert "was saved with tp=2" in refusal(cli, step, "--from-layout", layout)


def test_universal_output_says_how_each_tensor_is_cut(tmp_path):
    reshard.convert(saved(FUSED), tmp_path / "once")
    (tmp_path / "once/config.json").unlink()
    reshard.convert(tmp_path / "once", tmp_path / "twice")
    for folder in (tmp_path / "once", tmp_path / "twice"):
        assert hints(folder, "1.mlp.down_proj.weight", "exp_avg_sq") == {"cat_dim": 1}
        assert hints(folder, "1.mlp.gate_up_proj.weight") == {"cat_dim": 0, "param_n_sub_params": 2}
        parts = hints(folder, "2.self_attn.qkv_proj.weight")["sub_param_shape"]
        assert (parts.shape, parts.partition_dim) == (((16, 8, 8), 16), 0)
        assert hints(folder, "tied_modules.embed.weight") == {"cat_dim": 0, "vocab_tensor": True}
        assert hints(folder, "3.weight") == {}


def test_a_source_at_tp_1_takes_the_cuts_of_its_family(cli, tmp_path):
    step = copy_of(TIED, tmp_path)
    assert "only at TP 1" not in cli("convert", step, tmp_path / "out").stdout
    assert hints(tmp_path / "out", "2.self_attn.o_proj.weight") == {"cat_dim": 1}
    (step.parent / "config.json").unlink()
    shutil.rmtree(tmp_path / "out")
    assert "only at TP 1" in cli("convert", step, tmp_path / "out").stdout


def test_universal_output_cannot_serve_expert_ranks(cli, tmp_path):
    plainly = "cannot serve experts at EP above 1.*--to deepspeed --fsdp N --ep M"
    assert re.search(plainly, cli("convert", saved(MOE), tmp_path / "out").stderr)
    assert re.search(
        plainly, cli("convert", saved(MOE), tmp_path / "ep", "--ep", 2, status=2).stderr
    )


@pytest.mark.parametrize(("case", "is_fused"), [("autotp-phi3-uneven", True), (AUTOTP, False)])
def test_the_summary_names_the_autotp_that_misloads_fused_weights(tmp_path, case, is_fused):
    report = reshard.convert(copy_of(case, tmp_path), tmp_path / "out")
    assert any("AutoTP of 0.19.2" in line for line in report.loading) == is_fused


def test_a_pipeline_with_experts_is_a_pipeline_too(tmp_path):
    with pytest.raises(reshard.Error, match="saved by a pipeline"):
        reshard.convert(copy_of("pipeline-moe", tmp_path), tmp_path / "out", to="deepspeed", fsdp=2)
