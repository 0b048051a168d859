"""`--to deepspeed`, beside the files that the real DeepSpeed saved."""

import shutil

import pytest
import torch

import reshard
from reshard._formats.deepspeed.native import experts
from tests.support.corpus import checkpoint, copy_of, truth
from tests.support.tensors import assert_same, comparable, stored, tree_of
from tests.support.torch_files import load_leniently

TWO_GROUPS, MOE = "deepspeed-zero2-two-groups", "deepspeed-zero2-moe"
WHOLE = "mp_rank_00_model_states.pt"


def native(source, destination, **options):
    reshard.convert(source, destination, to="deepspeed", quiet=True, **options)
    return destination


def tag_of(folder):
    return folder / (folder / "latest").read_text()


def optimizer_in(folder, rank=0):
    [file] = tag_of(folder).glob(f"*zero_pp_rank_{rank}_mp_rank_00_optim_states.pt")
    return load_leniently(file)["optimizer_state_dict"]


def edit(file, change):
    """Changes a model_states file, which names no class of DeepSpeed's."""
    root = torch.load(file)
    change(root)
    torch.save(root, file)


def loaded_parts(file):
    """What DeepSpeed's loader takes from a file."""
    root = load_leniently(file)
    if "optimizer_state_dict" in root:
        saved = root["optimizer_state_dict"]
        keys = ("base_optimizer_state", "optimizer_state_dict", "fp32_flat_groups", "clip_grad")
        keys += ("single_partition_of_fp32_groups", "group_paddings", "param_alignment_paddings")
        parts = {key: saved.get(key) for key in (*keys, "partition_count", "dynamic_loss_scale")}
        return comparable(parts | {"scaler": vars(saved["loss_scaler"])})
    if "module" not in root:
        return comparable(root)
    keys = ("module", "optimizer", "global_steps", "global_samples", "dp_world_size", "num_experts")
    parts = {key: root.get(key) for key in keys}
    listed = () if root["optimizer"] else root["param_shapes"]  # Stage 0 loads none.
    parts["order"] = [[(name, tuple(shape)) for name, shape in own.items()] for own in listed]
    return comparable(parts)


@pytest.mark.parametrize(
    ("case", "layout", "detour"),
    [
        ("deepspeed-stage0", {"fsdp": 2, "zero": 0}, {"fsdp": 3, "zero": 3}),
        ("deepspeed-stage0-fp16", {"fsdp": 1, "zero": 0}, {"fsdp": 3, "zero": 2}),
        ("deepspeed-zero1-bf16", {"fsdp": 2}, {"fsdp": 5}),
        ("deepspeed-zero2-aligned", {"fsdp": 3}, {"fsdp": 2}),
        ("deepspeed-zero2-elastic", {"fsdp": 3}, {"fsdp": 2}),
        ("deepspeed-zero2-fp16", {"fsdp": 2}, {"fsdp": 40}),
        ("deepspeed-zero2-round-robin", {"fsdp": 3}, {"fsdp": 2}),
        (MOE, {"fsdp": 4, "ep": 2}, {"fsdp": 4, "ep": 4}),
        ("deepspeed-3d-moe", {"fsdp": 4, "ep": 2}, {"fsdp": 3}),
        ("deepspeed-zero3-lora", {"fsdp": 3, "zero": 3}, {"fsdp": 2, "zero": 1}),
        ("deepspeed-zero3-tied-uneven", {"fsdp": 4, "zero": 3}, {"fsdp": 3, "zero": 2}),
        ("deepspeed-zero3-twelve-ranks", {"fsdp": 12}, {"fsdp": 1}),
    ],
)
def test_there_and_back_gives_the_files_of_deepspeed(tmp_path, case, layout, detour):
    back = native(
        native(checkpoint(case), tmp_path / "there", **detour), tmp_path / "back", **layout
    )
    theirs = {file.name: loaded_parts(file) for file in tag_of(checkpoint(case)).iterdir()}
    assert {file.name: loaded_parts(file) for file in tag_of(back).iterdir()} == theirs
    assert tag_of(back).name == tag_of(checkpoint(case)).name


@pytest.mark.parametrize("is_fused", [False, True])
def test_stage_0_reads_back_by_name(tmp_path, is_fused):
    """With a frozen weight, DeepSpeed's own file would not say whose state is where."""
    source = copy_of("deepspeed-zero1-bf16", tmp_path)
    like = native(source, tmp_path / "like", zero=0)
    if is_fused:

        def flatten(root):
            saved = root["optimizer"]
            saved["fp32_groups_flat"] = [
                torch.cat([t.flatten() for t in saved.pop("fp32_groups")[0]])
            ]
            saved["optimizer_state_dict"]["state"] = {}
            saved["optimizer_state_dict"]["param_groups"][0]["params"] = [0]
            saved["clip_grad"] = 0.5

        edit(tag_of(like) / WHOLE, flatten)
    out = native(source, tmp_path / "out", like=like)
    assert ("fp32_groups_flat" in torch.load(tag_of(out) / WHOLE)["optimizer"]) == is_fused
    assert reshard.verify(source, out, state="all").ok


def test_the_places_that_ds_to_universal_goes_by(tmp_path):
    out = native(checkpoint(TWO_GROUPS), tmp_path)
    for rank in range(3):
        ours, theirs = (
            [{n: vars(at) for n, at in own.items()} for own in saved["param_slice_mappings"]]
            for saved in (optimizer_in(out, rank), optimizer_in(checkpoint(TWO_GROUPS), rank))
        )
        assert ours == theirs


def test_like_gives_another_frameworks_state_its_groups_and_order(cli, tmp_path):
    like = checkpoint("deepspeed-zero2-round-robin")
    cli("convert", like, tmp_path / "dcp", "--to", "dcp", "--fsdp", 2)
    cli("convert", tmp_path / "dcp", tmp_path / "out", "--to", "deepspeed", "--like", like)
    for rank in range(3):
        ours, theirs = optimizer_in(tmp_path / "out", rank), optimizer_in(like, rank)
        for key in ("single_partition_of_fp32_groups", "base_optimizer_state"):
            assert comparable(ours[key]) == comparable(theirs[key])


def test_a_tie_that_only_like_has_is_told(tmp_path):
    like, weights = checkpoint("deepspeed-zero2-fp16"), stored(truth("deepspeed-zero2-fp16"))
    torch.save(weights | {"lm_head.weight": -weights["lm_head.weight"]}, tmp_path / "untied.pt")
    report = reshard.convert(tmp_path / "untied.pt", tmp_path / "out", to="deepspeed", like=like)
    assert any("ties lm_head.weight to embed.weight" in warning for warning in report.warnings)
    assert reshard.verify(like, tmp_path / "out").ok


def test_like_keeps_the_names_of_a_peft_model(tmp_path):
    like = native(checkpoint("dcp-lora"), tmp_path / "like", fsdp=2, zero=3, names="keep")
    out = native(checkpoint("dcp-lora"), tmp_path / "out", like=like)
    assert reshard.verify(like, out).ok


def test_like_alone_stays_universal_and_says_so(cli, tmp_path):
    source = checkpoint(TWO_GROUPS)
    result = cli("convert", source, tmp_path, "--like", source, "--json").json
    assert result["format"] == "deepspeed-universal"
    assert any("--to deepspeed " in note for note in result["notes"])
    assert "such as deepspeed" in cli("convert", source, tmp_path, "--fsdp", 2, status=2).stderr


def test_from_torch_it_suits_deepspeeds_own_adam_and_keeps_the_scripts_scaler(cli, tmp_path):
    source = checkpoint("dcp-fsdp2-adam-uneven")
    text = cli("convert", source, tmp_path, "--to", "deepspeed", "--fsdp", 3, "--verify").stdout
    assert "ZeRO 2 with dp=3, in fp32" in text
    assert "load_universal" not in text
    assert "With round_robin_gradients in its config" in text
    assert "load_lr_scheduler_states=False" in text
    saved = optimizer_in(tmp_path)
    assert type(saved["base_optimizer_state"]["state"][0]["step"]) is int
    assert saved["base_optimizer_state"]["param_groups"][0]["bias_correction"]
    assert not saved.keys() & {"loss_scaler", "clip_grad"}
    cli("verify", source, tmp_path)


def test_dtype_is_the_precision_of_training_and_rounds_no_master(tmp_path):
    out = native(checkpoint(TWO_GROUPS), tmp_path / "out", dtype="bf16")
    assert len(list(tag_of(out).glob("bf16_*"))) == 3
    module = load_leniently(tag_of(out) / WHOLE)["module"]
    assert_same(module, {n: t.bfloat16() for n, t in stored(truth(TWO_GROUPS)).items()})
    assert reshard.verify(checkpoint(TWO_GROUPS), out).ok


def test_client_state_and_the_tag_stay(tmp_path):
    source = copy_of("deepspeed-zero3-lora", tmp_path)
    tag = tag_of(source).rename(source / "epoch-1")
    (source / "latest").write_text(tag.name)
    for rank in range(3):
        edit(
            tag / f"zero_pp_rank_{rank}_{WHOLE}",
            lambda root, rank=rank: root.update(step=70 + rank),
        )

    def steps(folder):
        return [
            torch.load(file)["step"] for file in sorted(folder.glob("epoch-1/*model_states.pt"))
        ]

    assert steps(native(source, tmp_path / "same")) == [70, 71, 72]
    report = reshard.convert(source, tmp_path / "two", to="deepspeed", fsdp=2)
    assert steps(tmp_path / "two") == [70, 70]
    assert "Every rank gets the client state of rank 0: step" in report.notes


def test_groups_of_experts_are_cut_anew_at_the_size_limit(tmp_path, monkeypatch):
    """An expert has 110 elements, so the limit holds two. The scheduler follows the groups."""
    monkeypatch.setattr(experts, "_LARGEST_GROUP", 220)
    source = copy_of(MOE, tmp_path)
    edit(tag_of(source) / WHOLE, lambda root: root.update(lr_scheduler={"base_lrs": [1.0, 2.0]}))
    one = native(source, tmp_path / "one", fsdp=2)
    root = load_leniently(tag_of(one) / WHOLE)
    numbers = [[name.split(".")[-2] for name in group] for group in root["param_shapes"][1:]]
    assert numbers == [list("0011"), list("2233")]
    assert root["lr_scheduler"] == {"base_lrs": [1.0, 2.0, 2.0]}
    back = native(one, tmp_path / "back", fsdp=4, ep=2)
    assert loaded_parts(next(tag_of(back).glob("*rank_3_*"))) == loaded_parts(
        next(tag_of(source).glob("*rank_3_*"))
    )
    monkeypatch.undo()
    with pytest.raises(reshard.Error, match="by a rule of its own"):
        native(one, tmp_path / "unknown", fsdp=4, ep=2)


def test_sub_groups_of_an_unsaved_config_are_kept_or_refused(tmp_path):
    source = copy_of("deepspeed-zero3-tied-uneven", tmp_path)
    for file in tag_of(source).glob("*model_states.pt"):
        edit(file, lambda root: root.update(ds_config="ds_config.json"))
    ours, theirs = optimizer_in(native(source, tmp_path / "same")), optimizer_in(source)
    assert comparable(ours["fp32_flat_groups"]) == comparable(theirs["fp32_flat_groups"])
    with pytest.raises(reshard.Error, match="sub_group_size"):
        native(source, tmp_path / "other", fsdp=2)


@pytest.mark.parametrize(("stage", "members"), [(2, [[0]]), (3, [[], [0]])])
def test_a_group_of_frozen_weights_stays_only_at_stage_3(tmp_path, stage, members):
    weights = {"frozen.weight": torch.ones(3), "trained.weight": torch.ones(5)}
    state = {"step": torch.tensor(2.0), "exp_avg": torch.ones(5), "exp_avg_sq": torch.ones(5)}
    groups = [{"lr": 0.1, "params": [name]} for name in weights]
    optimizer = {"state": {"trained.weight": state}, "param_groups": groups}
    torch.save({"model": weights, "optimizer": optimizer}, tmp_path / "run.pt")
    saved = optimizer_in(native(tmp_path / "run.pt", tmp_path / "out", fsdp=2, zero=stage))
    inner = saved["optimizer_state_dict" if stage == 3 else "base_optimizer_state"]
    assert [group["params"] for group in inner["param_groups"]] == members


@pytest.mark.parametrize(
    ("options", "layout"),
    [
        ({"ep": 4}, "ep=4, dp=4"),
        ({"like": checkpoint(MOE), "fsdp": 2}, "ep=2, dp=2"),
        ({"like": checkpoint(MOE), "ep": 1}, "ep=1, dp=4"),
        ({"fsdp": 2}, "ep=1, dp=2"),
    ],
)
def test_a_size_that_is_not_given(tmp_path, options, layout):
    saved = optimizer_in(native(checkpoint(MOE), tmp_path, **options))
    ranks, sharing_experts = saved["partition_count"]
    assert f"ep={ranks // sharing_experts}, dp={ranks}" == layout


@pytest.mark.parametrize(
    ("case", "saved_by", "ranks", "is_unseen"),
    [
        ("deepspeed-zero2-round-robin", 1, 2, True),
        ("deepspeed-zero2-round-robin", 12, 2, True),
        ("deepspeed-zero2-round-robin", 2, 3, False),
        ("deepspeed-zero2-fp16", 2, 3, False),
        ("deepspeed-zero2-fp16", 12, 1, False),
    ],
)
def test_round_robin_that_no_file_shows_is_told(tmp_path, case, saved_by, ranks, is_unseen):
    source = native(checkpoint(case), tmp_path / "source", fsdp=saved_by)
    edit(tag_of(source) / WHOLE, lambda root: root.update(ds_config="ds_config.json"))
    report = reshard.convert(source, tmp_path / "out", to="deepspeed", fsdp=ranks)
    assert any("round_robin_gradients" in warning for warning in report.warnings) == is_unseen
    if not is_unseen:
        known = native(checkpoint(case), tmp_path / "known", fsdp=ranks)
        ours, theirs = (optimizer_in(f)["base_optimizer_state"] for f in (tmp_path / "out", known))
        assert comparable(ours) == comparable(theirs)


def test_a_weight_that_was_never_updated(tmp_path):
    weights = {"idle.weight": torch.ones(3), "busy.weight": torch.ones(5)}

    def saved_run(file, updated):
        state = {
            name: {"step": torch.tensor(2.0), "exp_avg": weight + 1, "exp_avg_sq": weight + 2}
            for name, weight in weights.items()
            if name in updated
        }
        optimizer = {"state": state, "param_groups": [{"lr": 0.1, "params": list(weights)}]}
        torch.save({"model": weights, "optimizer": optimizer}, tmp_path / file)
        return tmp_path / file

    source = saved_run("run.pt", ["busy.weight"])
    report = reshard.convert(source, tmp_path / "frozen", to="deepspeed")
    assert any("script that freezes idle.weight" in warning for warning in report.warnings)
    like = native(saved_run("all.pt", weights), tmp_path / "like")
    report = reshard.convert(source, tmp_path / "out", to="deepspeed", like=like)
    assert any("never updated idle.weight" in warning for warning in report.warnings)
    state = optimizer_in(tmp_path / "out")["base_optimizer_state"]["state"][0]
    assert state["exp_avg"].tolist() == [0] * 3 + [2] * 5


def test_like_with_no_config_gives_its_loss_scaler(tmp_path):
    like = copy_of("deepspeed-zero2-fp16", tmp_path)
    edit(tag_of(like) / WHOLE, lambda root: root.update(ds_config="ds_config.json"))
    reshard.convert(like, tmp_path / "dcp", to="dcp")
    out = native(tmp_path / "dcp", tmp_path / "out", like=like)
    assert vars(optimizer_in(out)["loss_scaler"]) == vars(optimizer_in(like)["loss_scaler"])


def test_a_script_with_no_scheduler_is_told_of_none(cli, tmp_path):
    text = cli("convert", checkpoint(TWO_GROUPS), tmp_path, "--to", "deepspeed").stdout
    assert f'engine.load_checkpoint("{tmp_path}")' in text


def test_16_bit_weights_equal_the_masters_that_they_became(tmp_path):
    source = checkpoint("hf-safetensors")
    assert reshard.verify(source, native(source, tmp_path / "out", fsdp=2)).ok
    trained = checkpoint("deepspeed-zero2-fp16")
    reshard.merge(trained, tmp_path / "rounded.pt", dtype="fp16")
    found = reshard.verify(tmp_path / "rounded.pt", trained).differences
    assert "elements differ" in found["embed.weight"]


def test_an_order_that_tears_modules_apart_is_refused(tmp_path):
    reshard.convert(checkpoint("deepspeed-zero2-round-robin"), tmp_path / "dcp", to="dcp")
    with pytest.raises(reshard.Error, match="another order than its model's"):
        native(tmp_path / "dcp", tmp_path / "out", fsdp=2)


def test_an_order_that_differs_from_the_models_is_refused(tmp_path):
    reshard.convert(checkpoint("dcp-fsdp2-adam-uneven"), tmp_path / "run.pt")
    root = torch.load(tmp_path / "run.pt")
    [optimizer] = (value for value in root.values() if "param_groups" in str(value))
    optimizer = optimizer if "param_groups" in optimizer else optimizer["optim"]
    optimizer["param_groups"][0]["params"].reverse()
    torch.save(root, tmp_path / "run.pt")
    shutil.copy(checkpoint("dcp-fsdp2-adam-uneven").parent / "config.json", tmp_path)
    with pytest.raises(reshard.Error, match=r"another order than its model's.*--like"):
        native(tmp_path / "run.pt", tmp_path / "out", config=tmp_path / "config.json")


@pytest.mark.parametrize(
    ("case", "options", "status", "words"),
    [
        (MOE, "--fsdp 4 --ep 2 --zero 3", 1, "does not run at ZeRO 3"),
        (MOE, "--fsdp 3 --ep 2", 2, "a multiple of 2"),
        (MOE, "--fsdp 3 --ep 3", 1, "These would work: 1, 2, 4"),
        (MOE, "--exclude *experts.1.*", 1, "in all 4 experts"),
        (TWO_GROUPS, "--fsdp 2 --ep 2", 1, "this model has none"),
        (TWO_GROUPS, "--tp 2", 2, "takes only --fsdp, --ep"),
        (TWO_GROUPS, "--state optimizer", 1, "Pass --state all"),
        (TWO_GROUPS, f"--like {checkpoint('deepspeed-universal')}", 2, "deepspeed-universal"),
        (TWO_GROUPS, f"--like {checkpoint('deepspeed-zero2-fp16')}", 1, "which the source lacks"),
        ("deepspeed-3d-pipeline-tied", "--fsdp 2", 1, "saved by a pipeline"),
        (TWO_GROUPS, f"--like {checkpoint('deepspeed-3d-autotp-zero2')}", 1, "data parallelism"),
        ("deepspeed-zero2-elastic", "--zero 3", 1, "elastic_checkpoint"),
        ("deepspeed-zero2-aligned", "--for deepspeed==0.19.6", 1, "no parameter_alignment"),
        ("deepspeed-zero1-bf16", "--zero 0 --for deepspeed==0.17.5", 1, "At ZeRO 0 in bf16"),
        ("megatron-dist-optim-reshardable", "--fsdp 2", 1, "optimizer groups. Pass --like"),
        ("paddle-tp2-tied", "--fsdp 2", 1, "the order of the model's parameters. Pass --like"),
    ],
)
def test_refusals(cli, tmp_path, case, options, status, words):
    arguments = (checkpoint(case), tmp_path / "out", "--to", "deepspeed", *options.split())
    assert words in cli("convert", *arguments, status=status).stderr
    assert not (tmp_path / "out").exists()


def test_overwriting_leaves_no_rank_of_the_old_layout(cli, tmp_path):
    command = ("convert", checkpoint(TWO_GROUPS), tmp_path, "--to", "deepspeed")
    planned = cli(*command, "--fsdp", 4, "--zero", 3, "--dry-run", "--json").json["files"]
    assert not tree_of(tmp_path)
    cli(*command, "--fsdp", 4, "--zero", 3)
    assert {name: len(content) for name, content in tree_of(tmp_path).items()} == planned
    assert "--overwrite" in cli(*command, "--fsdp", 2, status=1).stderr
    written = cli(*command, "--fsdp", 2, "--overwrite", "--json").json["files"]
    assert tree_of(tmp_path).keys() == written.keys()
    assert "ZeRO stage 2, dp=2" in cli("inspect", tmp_path).stdout
