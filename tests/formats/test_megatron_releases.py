"""What each release of Megatron needs, by what the real ones saved and by their source."""

import json
import pickletools
import shutil
import signal
import zipfile

import pytest
import torch
import yaml

import reshard
from tests.support import megatron
from tests.support.corpus import CORPUS, checkpoint, truth
from tests.support.megatron import DENSE, SPARSE, TIED, common_of, flags_in, outline, step_folder
from tests.support.releases import RECORDED
from tests.support.tensors import assert_same, stored
from tests.support.torch_files import load_leniently

FOLDER = RECORDED / "megatron-core"
RELEASES = sorted(path.stem for path in FOLDER.glob("*.json"))
OLD, NEW = "megatron-dist-optim-v012", "megatron-dist-optim-reshardable"
BUCKETS = "megatron-dist-qwen3-v019"


def recorded(release):
    return json.loads((FOLDER / f"{release}.json").read_text())


def convert(source, out, release=None, **options):
    wish = {"for_": f"megatron-core=={release}"} if release else {}
    return reshard.convert(source, out, **{"to": "megatron"} | wish | options)


def from_hf(case, out, release=None, **options):
    return convert(truth(case), out, release, config=CORPUS / case / "config.json", **options)


def edited(source, folder, edit):
    """A copy, with no config near it, after `edit` has changed its common state."""
    copy = shutil.copytree(source, folder / "run" / "ckpt")
    common = common_of(copy)
    plain = int | float | str | None
    fields = {name: v for name, v in vars(common["args"]).items() if isinstance(v, plain)}
    common["args"] = type(common["args"])(**fields)
    common.pop("rerun_state_machine", None)
    edit(common)
    torch.save(common, step_folder(copy) / "common.pt")
    return copy


def with_args(case, folder, **changes):
    return edited(checkpoint(case), folder, lambda common: vars(common["args"]).update(changes))


def groups_in(folder):
    return common_of(folder)["optimizer"]["optimizer"]["param_groups"]


@pytest.fixture(scope="module")
def from_torch(tmp_path_factory):
    folder = tmp_path_factory.mktemp("torch")
    for case in (NEW, SPARSE):
        megatron.trained_by_torch(case, folder / case, lr=0.01)
    return folder


@pytest.mark.parametrize("release", RELEASES)
@pytest.mark.parametrize(
    ("model", "case", "layout"), [("dense", NEW, {"tp": 2}), ("sparse", SPARSE, {"ep": 2})]
)
def test_the_keys_and_groups_are_a_releases_own(tmp_path, from_torch, release, model, case, layout):
    options = {"names": "megatron-local", "vocab_multiple": 8, **layout}
    convert(from_torch / case, tmp_path, release, **options)
    ours, theirs = outline(tmp_path), recorded(release)[model]
    assert ours["layouts"] == theirs["layouts"]
    assert ours["groups"] == [[g | {"min_lr": 0.0} for g in own] for own in theirs["groups"]]
    if release == "0.14.0":  # It takes either kind of key, as content_metadata says.
        assert not common_of(tmp_path)["content_metadata"]["chained_optim_avoid_prefix"]
        ours["keys"] = {
            key.split(".", key.startswith("ch"))[-1]: n for key, n in ours["keys"].items()
        }
    assert all("_extra_state" in key for key in ours["keys"].keys() - theirs["keys"].keys())
    for key, shape in theirs["keys"].items():
        if "fp32_param.embedding" in "".join(theirs["keys"]) and "optimizer.state" in key:
            is_padded = "word_embeddings" in key or "output_layer" in key
            shape = [1, 1, torch.Size(shape).numel()] if is_padded else shape
        assert ours["keys"][key] == shape, key


def test_flattened_gate_and_up_are_apart_at_tp_1(tmp_path):
    convert(checkpoint(OLD), tmp_path, tp=1, verify=True)
    keys = outline(tmp_path)["keys"]
    for slot in ("fp32_param", "exp_avg", "exp_avg_sq"):
        assert keys[f"optimizer.state.{slot}.decoder.layers.mlp.linear_fc1.weight"] == [
            2,
            2,
            1,
            768,
        ]
    assert "rerun_state_machine" not in common_of(tmp_path)


@pytest.mark.parametrize("layout", [{"tp": 2}, {"tp": 4, "pp": 2}])
def test_no_flattened_master_is_in_a_file_before_its_weight(tmp_path, layout):
    convert(checkpoint(NEW), tmp_path, "0.12.3", **layout)
    files = {}
    for index, at in megatron.index_of(tmp_path).storage_data.items():
        layer = index.offset[0] if index.offset and ".layers." in index.fqn else None
        files.setdefault((index.fqn, layer), set()).add(at.relative_path)
    prefix = "optimizer.state.fp32_param."
    masters = {key: own for key, own in files.items() if key[0].startswith(prefix)}
    assert len(masters) == 14
    for (key, layer), own in masters.items():
        weights = files[key.removeprefix(prefix), layer]
        assert own == ({max(weights)} if "word_embeddings" in key else weights), key


def test_shared_experts_and_biases_are_flattened_in_two_too(tmp_path):
    shapes = {"embedding.word_embeddings.weight": (8, 4)}
    for mlp in ("mlp.shared_experts", "mlp.experts.local_experts.0", "mlp.experts.local_experts.1"):
        for name, shape in {"1.weight": (12, 4), "1.bias": (12,), "2.weight": (4, 6)}.items():
            shapes[f"decoder.layers.0.{mlp}.linear_fc{name}"] = shape
    weights = {name: torch.randn(shape) for name, shape in shapes.items()}
    megatron.save_trained(weights, tmp_path / "in")
    (tmp_path / "in/config.json").write_text('{"num_attention_heads": 3}')
    convert(tmp_path / "in", tmp_path / "out", "0.12.3", names="keep", tp=3, ep=2, verify=True)
    keys = outline(tmp_path / "out")["keys"]
    dense, experts = (f"chained_{n}.optimizer.state.exp_avg.decoder.layers.mlp" for n in (0, 1))
    assert keys[f"{dense}.shared_experts.linear_fc1.weight"] == [1, 6, 1, 8]
    assert keys[f"{dense}.shared_experts.linear_fc1.bias"] == [1, 6, 2]
    assert keys[f"{dense}.shared_experts.linear_fc2.weight"] == [1, 1, 3, 8]
    assert keys[f"{experts}.experts.experts.linear_fc1.bias"] == [1, 2, 6, 2]
    assert [len(own) for own in outline(tmp_path / "out")["groups"]] == [2, 2]


@pytest.mark.parametrize(("case", "release"), [(OLD, "0.21.0"), (NEW, "0.12.3")])
def test_state_takes_the_other_layout(tmp_path, case, release):
    convert(checkpoint(case), tmp_path / "out", release)
    [layout] = recorded(release)["dense"]["layouts"]
    assert outline(tmp_path / "out")["layouts"] == [layout]
    assert common_of(tmp_path / "out")["content_metadata"]["distrib_optim_sharding_type"] == layout
    reshard.merge(tmp_path / "out", tmp_path / "merged", state="optimizer")
    assert_same(tmp_path / "merged", truth(case, "optimizer"))


def test_like_gives_the_layout_and_for_cannot_overrule_it(tmp_path, from_torch):
    convert(from_torch / NEW, tmp_path / "out", like=checkpoint(OLD))
    assert outline(tmp_path / "out")["layouts"] == ["fully_sharded_model_space"]
    with pytest.raises(reshard.Error, match="not with --like"):
        convert(from_torch / NEW, tmp_path / "other", "0.21.0", like=checkpoint(OLD))


@pytest.mark.parametrize(
    ("case", "releases", "warns"),
    [(OLD, ">=0.11.0,<0.16.0", True), (NEW, ">=0.15.0", False), (BUCKETS, ">=0.18.0", False)],
)
def test_a_recut_says_which_releases_load_it(tmp_path, case, releases, warns):
    report = convert(checkpoint(case), tmp_path)
    assert report.loading[0] == f"It loads in megatron-core{releases}"
    assert any("newest known release" in warning for warning in report.warnings) == warns


def test_state_that_no_one_form_gives_to_both_releases_is_refused(tmp_path):
    wishes = [f"megatron-core=={release}" for release in ("0.14.0", "0.16.1")]
    with pytest.raises(reshard.Error, match="No one result"):
        reshard.convert(checkpoint(NEW), tmp_path / "out", for_=wishes)
    assert not (tmp_path / "out").exists()


def test_no_release_loads_optimizer_state_alone(tmp_path):
    report = convert(checkpoint(NEW), tmp_path / "out", state="optimizer")
    assert report.loading == ("No known release of megatron-core loads it",)
    with pytest.raises(reshard.Error, match="needs the weights"):
        convert(checkpoint(NEW), tmp_path / "other", "0.21.0", state="optimizer")


def test_the_version_that_keys_the_buffers_stays(tmp_path):
    source = edited(checkpoint(BUCKETS), tmp_path, lambda c: c.update(checkpoint_version=3.1))
    assert convert(source, tmp_path / "out").loading[0] == "It loads in megatron-core>=0.20.0"
    assert common_of(tmp_path / "out")["checkpoint_version"] == 3.1


@pytest.mark.parametrize("release", RELEASES[1:])
def test_args_hold_only_classes_that_a_release_unpickles(tmp_path, release):
    convert(FOLDER / "0.21.0/ckpt", tmp_path, release)
    with zipfile.ZipFile(step_folder(tmp_path) / "common.pt") as archive:
        [content] = [archive.read(name) for name in archive.namelist() if name.endswith("data.pkl")]
    named = [text.split() for op, text, _ in pickletools.genops(content) if op.name == "GLOBAL"]
    classes = {name for module, name in named if module.split(".")[0] != "torch"}
    assert "Namespace" in classes
    assert classes <= set(recorded(release)["classes"])
    assert common_of(tmp_path)["args"].exit_signal == signal.SIGTERM


def test_the_newest_releases_files_merge(tmp_path):
    reshard.merge(FOLDER / "0.21.0/ckpt", tmp_path, state="all")
    merged, weights = stored(tmp_path), stored(FOLDER / "0.21.0/weights.safetensors")
    assert_same({name: merged[name] for name in weights}, weights)
    assert_same({name: merged[f"{name}.master"] for name in weights}, weights)


def test_the_newest_release_is_not_taken_for_megatron_bridge(tmp_path):
    report = convert(FOLDER / "0.21.0/ckpt", tmp_path / "all", tp=1)
    assert "--use-distributed-optimizer" in flags_in(report)
    convert(FOLDER / "0.21.0/ckpt", tmp_path / "weights", state="model")
    assert step_folder(tmp_path / "weights").name == "release"


def test_the_settings_beside_rank_files_follow_a_recut(tmp_path):
    convert(FOLDER / "0.21.0/ckpt", tmp_path / "in", to="megatron-legacy", tp=2, state="model")
    shutil.copy(step_folder(FOLDER / "0.21.0/ckpt") / "run_config.yaml", tmp_path / "in/release")
    reshard.convert(tmp_path / "in", tmp_path / "out", tp=1, pp=2)
    settings = yaml.safe_load((tmp_path / "out/release/run_config.yaml").read_text())
    sizes = settings["model"]["transformer"]
    assert (sizes["tensor_model_parallel_size"], sizes["pipeline_model_parallel_size"]) == (1, 2)


@pytest.mark.parametrize("case", [DENSE, SPARSE, TIED])
def test_new_args_agree_with_those_of_the_real_job(tmp_path, case):
    layout = {DENSE: {"tp": 2, "pp": 2}, SPARSE: {"ep": 2}, TIED: {"pp": 2, "vpp": 2}}[case]
    from_hf(case, tmp_path, vocab_multiple=8, **layout)
    ours = vars(common_of(tmp_path)["args"])
    [file, *_] = sorted(step_folder(checkpoint(case)).rglob("*.pt"))
    theirs = vars(load_leniently(file)["args"])
    of_the_files = ("ckpt_format", "use_dist_ckpt", "no_save_rng", "data_parallel_random_init")
    compared = ours.keys() - {*of_the_files, "norm_epsilon", "made_by_reshard"}
    assert {name: ours[name] for name in compared} == {name: theirs[name] for name in compared}
    assert {"num_layers", "hidden_size", "num_attention_heads", "kv_channels"} <= compared
    assert ("moe_ffn_hidden_size" in compared) == (case == SPARSE)


def test_new_args_outlast_the_config_but_are_not_taken_for_megatrons(tmp_path):
    from_hf(DENSE, tmp_path / "first")
    (tmp_path / "first/config.json").unlink()
    convert(tmp_path / "first", tmp_path / "second", "0.12.3", pp=2)
    args = common_of(tmp_path / "second")["args"]
    assert (args.num_attention_heads, args.pipeline_model_parallel_size) == (8, 2)
    assert not (tmp_path / "second/config.json").exists()


def test_without_the_heads_there_are_no_args(tmp_path):
    reshard.merge(checkpoint(DENSE), tmp_path / "in.safetensors", names="keep")
    report = convert(tmp_path / "in.safetensors", tmp_path / "out", names="keep")
    assert "args" not in common_of(tmp_path / "out")
    assert report.loading[0] == "It loads in megatron-core>=0.16.0"
    with pytest.raises(reshard.Error, match="pass --config"):
        convert(tmp_path / "in.safetensors", tmp_path / "old", "0.15.3", names="keep")


def test_the_flags_for_state_from_another_framework(tmp_path, from_torch):
    report = convert(from_torch / SPARSE, tmp_path / "my run", ep=2)
    assert flags_in(report) == [
        *("--load", str(tmp_path / "my run"), "--transformer-impl", "transformer_engine"),
        *("--expert-model-parallel-size", "2", "--no-load-rng", "--use-distributed-optimizer"),
        *("--override-opt_param-scheduler", "--lr", "0.01", "--min-lr", "0.0"),
        *("--weight-decay", "0.1"),
    ]
    assert "groups fix both rates" in report.loading[2]
    assert flags_in(convert(tmp_path / "my run", tmp_path / "again"))[2:] == flags_in(report)[2:]


def test_the_flags_for_rank_files(tmp_path):
    report = from_hf(DENSE, tmp_path, to="megatron-legacy", tp=2, pp=3, names="megatron-local")
    assert " ".join(flags_in(report)[2:]) == (
        "--ckpt-format torch --transformer-impl local --tensor-model-parallel-size 2 "
        "--pipeline-model-parallel-size 3 --decoder-first-pipeline-num-layers 1 "
        "--decoder-last-pipeline-num-layers 1 --make-vocab-size-divisible-by 128"
    )


@pytest.mark.parametrize(("release", "loads_it"), [("0.19.2", True), ("0.21.0", False)])
def test_rng_state_serves_the_releases_that_key_it_alike(tmp_path, release, loads_it):
    report = convert(checkpoint(BUCKETS), tmp_path, release)
    assert ("--no-load-rng" not in flags_in(report)) == loads_it


def test_rank_files_for_a_strict_loader_have_extra_states(tmp_path):
    report = from_hf(DENSE, tmp_path / "usual", to="megatron-legacy")
    assert report.loading[0] == "It loads in megatron-core>=0.13.0"
    assert "args" not in torch.load(tmp_path / "usual/release/mp_rank_00/model_optim_rng.pt")
    from_hf(DENSE, tmp_path / "old", "0.12.3", to="megatron-legacy", verify=True)
    file = load_leniently(tmp_path / "old/release/mp_rank_00/model_optim_rng.pt")
    assert (file["args"].ckpt_format, file["args"].num_layers) == ("torch", 4)
    state = file["model"]
    for module in ("linear_qkv", "linear_proj", "core_attention"):
        assert state[f"decoder.layers.3.self_attention.{module}._extra_state"] is None


def test_groups_without_rates_get_the_schedules(tmp_path):
    def forget(common):
        for group in common["optimizer"]["optimizer"]["param_groups"]:
            del group["max_lr"], group["min_lr"]

    convert(edited(checkpoint(NEW), tmp_path, forget), tmp_path / "out")
    assert [(g["max_lr"], g["min_lr"]) for g in groups_in(tmp_path / "out")] == [(0.01, 0.0)] * 2


def test_the_group_of_a_decoupled_rate_is_marked_as_the_release_marks_it(tmp_path):
    def decouple(common):
        groups = common["optimizer"]["optimizer"]["param_groups"]
        groups.insert(0, groups[0] | {"is_decoupled_lr": True, "max_lr": 0.5})
        common["args"].decoupled_lr = 0.5

    def marks(folder):
        return [(group["is_decoupled_lr"], group["max_lr"]) for group in groups_in(folder)]

    convert(edited(checkpoint(OLD), tmp_path, decouple), tmp_path / "new", "0.21.0")
    assert marks(tmp_path / "new") == [(False, 0.5), (False, 0.01), (False, 0.01)]
    convert(tmp_path / "new", tmp_path / "old", "0.12.3")
    assert marks(tmp_path / "old") == [(True, 0.5), (False, 0.01), (False, 0.01)]


def test_the_experts_optimizer_shares_no_dict_with_the_other(tmp_path, from_torch):
    def undistribute(common):  # As the float32 optimizer saves it.
        groups = common["optimizer"]["optimizer"]["param_groups"]
        common["optimizer"] = {"state": {"common_step": 3}, "param_groups": groups}

    convert(from_torch / SPARSE, tmp_path / "first")
    report = convert(edited(tmp_path / "first", tmp_path, undistribute), tmp_path / "out", ep=2)
    dense, experts = common_of(tmp_path / "out")["optimizer"].values()
    assert dense["state"] == experts["state"] == {"common_step": 3}
    assert dense["state"] is not experts["state"]
    assert [group["is_expert_parallel"] for group in experts["param_groups"]] == [True]
    assert "--use-distributed-optimizer" not in flags_in(report)


def test_the_keys_of_singleton_shards_are_stacked_for_older_releases(tmp_path):
    convert(FOLDER / "0.16.1-singleton/ckpt", tmp_path / "old", "0.12.3", verify=True)
    keys = outline(tmp_path / "old")["keys"]
    assert keys.keys() >= recorded("0.12.3")["sparse"]["keys"].keys()
    assert common_of(tmp_path / "old")["content_metadata"]["singleton_local_shards"] is False
    convert(FOLDER / "0.16.1-singleton/ckpt", tmp_path / "weights", state="model")
    assert common_of(tmp_path / "weights")["content_metadata"]["singleton_local_shards"] is True


def test_state_with_mixed_gate_rows_keeps_its_tp(tmp_path):
    source = with_args(NEW, tmp_path, moe_mlp_glu_interleave_size=4)
    with pytest.raises(reshard.Error, match="moe_mlp_glu_interleave_size"):
        convert(source, tmp_path / "out", tp=1)
    convert(source, tmp_path / "out", tp=2, pp=2)


def merged_ids(source, out):
    report = reshard.merge(source, out)
    config = json.loads((out / "config.json").read_text())
    ids = tuple(config[f"{role}_token_id"] for role in ("bos", "eos", "pad"))
    assert any("special ids are not known" in w for w in report.warnings) == (ids[1] is None)
    return ids


NULL = {"tokenizer_type": "NullTokenizer"}


@pytest.mark.parametrize(
    ("args", "ids"),
    [
        ({}, (None, None, None)),
        (NULL, (None, None, None)),  # Its last token is not among the config's.
        (NULL | {"vocab_size": 96}, (None, 96, None)),
        (NULL | {"null_tokenizer_eod_id": None, "null_tokenizer_pad_id": -1}, (None, 100, None)),
        (NULL | {"null_tokenizer_eod_id": 7, "null_tokenizer_pad_id": 0}, (None, 7, 0)),
        ({"tokenizer_type": "TikTokenizer"}, (1, 2, None)),
    ],
)
def test_special_ids_that_args_give(tmp_path, args, ids):
    source = with_args(DENSE, tmp_path, **{"vocab_size": 101} | args)
    assert merged_ids(source, tmp_path / "out") == ids


@pytest.mark.parametrize("place", ["run/ckpt/iter_0000001/tokenizer", "run/ckpt", "elsewhere"])
def test_special_ids_and_the_size_from_the_tokenizers_files(tmp_path, place):
    source = with_args(DENSE, tmp_path, tokenizer_model=str(tmp_path / "elsewhere"))
    (folder := tmp_path / place).mkdir(exist_ok=True)
    vocabulary = {"model": {"vocab": {f"t{n}": n for n in range(100)}}}
    vocabulary["added_tokens"] = [{"id": 100, "content": "<end>"}]
    settings = {"bos_token": None, "eos_token": {"content": "<end>"}, "pad_token": "t5"}
    (folder / "tokenizer.json").write_text(json.dumps(vocabulary))
    (folder / "tokenizer_config.json").write_text(json.dumps(settings), "utf-8-sig")
    assert merged_ids(source, tmp_path / "out") == (None, 100, 5)
    assert_same(tmp_path / "out", truth(DENSE))
