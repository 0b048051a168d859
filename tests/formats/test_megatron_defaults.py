"""The optimizer state that Megatron saves by default has no names, and gets them."""

import dataclasses
import io
import json
import pickle
import shutil
from argparse import Namespace

import pytest
import torch

import reshard
from reshard._formats.megatron.cuts import Cuts
from reshard._formats.megatron.keys import EMBEDDING, parse
from tests.support.corpus import CORPUS, TESTS, cases, checkpoint, copy_of, truth
from tests.support.megatron import (
    common_of,
    config_of,
    flags_in,
    index_of,
    step_folder,
    without_args,
)
from tests.support.releases import judge
from tests.support.tensors import assert_same, stored
from tests.support.torch_files import load_leniently

CASES = cases("megatron-default")
TP2, PP2, EP2 = (f"megatron-default-optim-{name}" for name in ("tp2", "te-pp2", "mixtral"))
LEGACY, PLAIN = "megatron-default-legacy-optim", "megatron-default-legacy-plain-optim"
FSDP = "megatron-default-fsdp-dtensor"
BUCKET = "optimizer.distributed.dp_group_idx_0.gbuf_idx_0.dtype_(torch.bfloat16, torch.float32)"


def config(case):
    return CORPUS / case / "config.json"


def everything(case):
    return stored(truth(case)) | stored(truth(case, "optimizer"))


def masters(case):
    state = stored(truth(case, "optimizer"))
    return {name: state[f"{name}.master"] for name in stored(truth(case))}


def merged(source, case, folder, **options):
    reshard.merge(source, folder / "merged", config=config(case), **{"state": "all"} | options)
    return stored(folder / "merged")


def bucket_keys(folder):
    return {key for key in index_of(folder).state_dict_metadata if ".distributed." in key}


class Index:
    """The `.metadata` of a copy of a case, to be changed and saved."""

    def __init__(self, case, folder):
        self.source = copy_of(case, folder)
        self.folder = step_folder(self.source)
        self.root = pickle.loads((self.folder / ".metadata").read_bytes())

    def chunks(self, key):
        """Where each chunk of a tensor lies, in the order of their offsets."""
        places = (place for place in self.root.storage_data if place.fqn == key)
        return sorted(places, key=lambda place: tuple(place.offset))

    def load(self, place):
        at = self.root.storage_data[place]
        content = (self.folder / at.relative_path).read_bytes()[at.offset :][: at.length]
        return torch.load(io.BytesIO(content))

    def store(self, place, tensor):
        name = f"__0_{len(list(self.folder.iterdir()))}.distcp"
        with open(self.folder / name, "wb") as file:
            torch.save(tensor, file)
        sizes = {"offset": 0, "length": (self.folder / name).stat().st_size}
        old = self.root.storage_data[place]
        self.root.storage_data[place] = dataclasses.replace(old, relative_path=name, **sizes)

    def rename(self, new_name):
        """`new_name` gives each key's, or None to leave it out."""
        root = self.root
        keys = {key: new_name(key) for key in root.state_dict_metadata}
        root.state_dict_metadata = {
            keys[k]: v for k, v in root.state_dict_metadata.items() if keys[k]
        }
        root.storage_data = {
            dataclasses.replace(place, fqn=keys[place.fqn]): at
            for place, at in root.storage_data.items()
            if keys[place.fqn]
        }
        return self

    def saved(self):
        (self.folder / ".metadata").write_bytes(pickle.dumps(self.root))
        return self.source


@pytest.mark.parametrize("memory", ["256MiB", "4KiB"])
@pytest.mark.parametrize("case", CASES)
def test_each_case_gives_its_state(tmp_path, case, memory):
    assert_same(merged(checkpoint(case), case, tmp_path, max_memory=memory), everything(case))


@pytest.mark.parametrize("case", CASES)
def test_it_survives_another_layout(tmp_path, case):
    layout = {"ep": 4} if case == EP2 else {"pp": 2} if case != LEGACY else {"tp": 2}
    reshard.convert(checkpoint(case), tmp_path / "out", to="megatron", **layout)
    assert not bucket_keys(tmp_path / "out")
    own = {f"{name}.master": w for name, w in stored(truth(case)).items() if case == FSDP}
    assert_same(merged(tmp_path / "out", case, tmp_path), everything(case) | own)
    assert reshard.verify(checkpoint(case), tmp_path / "out", state="all").ok
    assert reshard.verify(tmp_path / "out", checkpoint(case), state="all").ok
    optimizer = common_of(tmp_path / "out")["optimizer"]
    groups = optimizer.get(0, optimizer)["optimizer"]["param_groups"]
    assert [(group["wd_mult"], group["lr"]) for group in groups] == [(1, 0.0098), (0, 0.0098)]
    assert list(optimizer)[:1] == [0] if case == EP2 else "optimizer" in optimizer


@pytest.mark.framework
def test_megatron_loads_the_exact_state_at_another_layout(tmp_path):
    jobs = []
    for case, layout in ((PP2, {"tp": 1}), (EP2, {"ep": 1})):
        report = reshard.convert(checkpoint(case), tmp_path / "ours" / case, **layout)
        job = {"name": case, "out": str(tmp_path / case), "config": config_of(case)}
        jobs.append(job | {"flags": flags_in(report), "keeps_state": True})
    (tmp_path / "jobs.json").write_text(json.dumps(jobs))
    judge("megatron_resume.py", tmp_path / "jobs.json")
    for case in (PP2, EP2):
        assert_same(tmp_path / case / "loaded_optimizer.safetensors", truth(case, "optimizer"))


@pytest.mark.parametrize("case", [TP2, LEGACY, PLAIN, FSDP])
def test_it_goes_to_another_framework_with_its_step(tmp_path, case):
    reshard.convert(checkpoint(case), tmp_path / "out", to="dcp", fsdp=2)
    found = merged(tmp_path / "out", case, tmp_path)
    moments = {k: v for k, v in stored(truth(case, "optimizer")).items() if ".exp_avg" in k}
    weights = stored(truth(case)) if case == FSDP else masters(case)
    steps = {f"{name}.step": torch.tensor(2.0) for name in weights}
    assert_same(found, weights | moments | steps)


@pytest.mark.parametrize(
    ("case", "layout"), [(TP2, "tp=2"), (PP2, "tp=2 pp=2"), (EP2, "ep=2")], ids=str
)
def test_the_layout_and_the_order_are_found_without_args(cli, tmp_path, case, layout):
    source = without_args(checkpoint(case), tmp_path / "bare")
    assert_same(merged(source, case, tmp_path), everything(case))
    assert layout in cli("inspect", source).stdout.replace(",", "")
    reshard.convert(source, tmp_path / "one", tp=1, config=config(case))
    assert not bucket_keys(tmp_path / "one")
    assert reshard.verify(source, tmp_path / "one", state="all", config=config(case)).ok


def test_args_that_name_the_wrong_layer_spec_do_not_mislead(tmp_path):
    source = without_args(checkpoint(PP2), tmp_path / "bare")
    args = Namespace(tensor_model_parallel_size=4, transformer_impl="local")
    torch.save(common_of(source) | {"args": args}, step_folder(source) / "common.pt")
    assert_same(merged(source, PP2, tmp_path), everything(PP2))


def test_megatron_bridges_folder_is_recut_and_says_so(tmp_path):
    source = without_args(checkpoint(PP2), tmp_path / "bridge")
    (step_folder(source) / "run_config.yaml").write_text(
        "checkpoint:\n  dist_ckpt_optim_fully_reshardable: false\n"
        "model:\n  tensor_model_parallel_size: 2\n  pipeline_model_parallel_size: 2\n"
    )
    reshard.convert(source, tmp_path / "out", tp=1, config=config(PP2))
    assert (step_folder(tmp_path / "out") / "run_config.yaml").read_text() == (
        "checkpoint:\n  dist_ckpt_optim_fully_reshardable: true\n"
        "model:\n  tensor_model_parallel_size: 1\n  pipeline_model_parallel_size: 1\n"
    )
    assert_same(merged(tmp_path / "out", PP2, tmp_path), everything(PP2))


@pytest.mark.parametrize("case", [TP2, EP2])
def test_verls_buckets_are_proved_by_its_exported_weights(tmp_path, case):
    index = Index(case, tmp_path).rename(lambda key: key if ".distributed." in key else None)
    actor = tmp_path / "global_step_2/actor"
    bare = without_args(index.saved(), tmp_path / "bare")
    shutil.copytree(step_folder(bare), actor / "dist_ckpt")
    rows = reshard.open(checkpoint(case))["output_layer.weight"].shape[0]
    padded = tmp_path / "config.json"
    padded.write_text(json.dumps(json.loads(config(case).read_text()) | {"vocab_size": rows}))
    reshard.merge(checkpoint(case), actor / "huggingface", config=padded)
    reshard.convert(actor, tmp_path / "out", tp=1)
    reshard.merge(tmp_path / "out", tmp_path / "found", state="all")
    reshard.merge(checkpoint(case), tmp_path / "wanted", state="all", config=padded)
    assert_same(tmp_path / "found", tmp_path / "wanted")


@pytest.mark.parametrize("options", [{}, {"tp": 2}, {"dtype": "bf16"}], ids=str)
def test_an_unchanged_layout_keeps_its_buckets(tmp_path, options):
    report = reshard.convert(checkpoint(TP2), tmp_path, **options)
    assert bucket_keys(tmp_path) == bucket_keys(checkpoint(TP2))
    assert not report.dropped
    assert reshard.verify(checkpoint(TP2), tmp_path, state="all").ok


def test_kept_buckets_without_args_come_with_their_true_sizes(tmp_path):
    report = reshard.convert(without_args(checkpoint(PP2), tmp_path / "bare"), tmp_path / "out")
    assert bucket_keys(tmp_path / "out") == bucket_keys(checkpoint(PP2))
    assert "--tensor-model-parallel-size 2 --pipeline-model-parallel-size 2" in report.loading[1]


@pytest.mark.parametrize("case", [LEGACY, PLAIN])
def test_rank_files_keep_their_state_or_point_to_torch_dist(tmp_path, case):
    reshard.convert(checkpoint(case), tmp_path / "same")
    assert_same(merged(tmp_path / "same", case, tmp_path), everything(case))
    with pytest.raises(reshard.Error, match="Pass --to megatron, "):
        reshard.convert(checkpoint(case), tmp_path / "out", tp=1, pp=1)


def test_a_release_before_dp_reshardable_gets_named_state(tmp_path):
    reshard.convert(checkpoint(TP2), tmp_path / "out", for_="megatron-core==0.14.0")
    layout = common_of(tmp_path / "out")["optimizer"]["param_state_sharding_type"]
    assert layout == "fully_sharded_model_space"
    assert_same(merged(tmp_path / "out", TP2, tmp_path), everything(TP2))


def test_a_default_checkpoint_serves_as_a_template(tmp_path):
    reshard.convert(checkpoint(EP2), tmp_path / "dcp", to="dcp")
    reshard.convert(tmp_path / "dcp", tmp_path / "out", like=checkpoint(EP2))
    assert list(common_of(tmp_path / "out")["optimizer"]) == [0, 1]
    assert_same(merged(tmp_path / "out", EP2, tmp_path), everything(EP2))


def with_other_moments(index):
    for place in index.chunks(f"{BUCKET}.bucket_idx_0.exp_avg"):
        index.store(place, index.load(place).fill_(7))
    return index


@pytest.mark.parametrize("has_args", [True, False])
def test_a_template_of_the_same_layout_gives_none_of_its_values(tmp_path, has_args):
    source, template = checkpoint(PP2), with_other_moments(Index(PP2, tmp_path)).saved()
    if not has_args:
        source, template = (
            without_args(c, tmp_path / n) for c, n in ((source, "a"), (template, "b"))
        )
    reshard.convert(source, tmp_path / "out", like=template, config=config(PP2))
    assert not bucket_keys(tmp_path / "out")
    assert_same(merged(tmp_path / "out", PP2, tmp_path), everything(PP2))


def test_nor_does_a_template_whose_state_cannot_be_named(tmp_path):
    source = REFUSED["fp8_param_gather"](tmp_path)
    template = with_other_moments(Index(TP2, tmp_path / "other"))
    template.rename(lambda key: key.replace("(torch.bfloat16,", "(torch.uint8,"))
    reshard.convert(source, tmp_path / "out", like=template.saved())
    assert reshard.verify(source, tmp_path / "out", state="all").ok


def test_a_release_before_named_buckets_is_minded(tmp_path):
    case = "megatron-default-optim-gather-v012"
    [warning] = reshard.convert(checkpoint(case), tmp_path / "new", tp=1).warnings
    assert "--for megatron-core==" in warning
    report = reshard.convert(checkpoint(case), tmp_path / "old", like=checkpoint(case))
    assert report.loading[0] == "It loads in megatron-core>=0.11.0,<0.16.0"
    assert_same(merged(tmp_path / "old", case, tmp_path), everything(case))


def test_fsdp_dtensor_is_no_template(tmp_path):
    with pytest.raises(reshard.Error, match="fsdp_dtensor, which reshard reads but does not write"):
        reshard.convert(checkpoint(TP2), tmp_path, like=checkpoint(FSDP))


@pytest.mark.parametrize("options", [{"dtype": "fp16"}, {"state": "optimizer"}], ids=str)
def test_buckets_do_not_stay_beside_other_weights(tmp_path, options):
    reshard.convert(checkpoint(TP2), tmp_path / "out", **options)
    assert not bucket_keys(tmp_path / "out")
    found = merged(tmp_path / "out", TP2, tmp_path, state="optimizer")
    assert_same(found, truth(TP2, "optimizer"))


def test_a_slot_that_is_left_out_is_warned_of(tmp_path):
    [warning] = reshard.convert(checkpoint(TP2), tmp_path, tp=1, exclude="*.master").warnings
    assert "--no-load-optim" in warning


def with_groups(folder, change):
    index = Index(TP2, folder)
    for place in [p for p in index.root.storage_data if p.fqn.endswith(".optimizer/shard_0_1")]:
        [saved] = index.load(place)
        index.store(place, [{"param_groups": change(saved["param_groups"])}])
    return index.saved()


def groups_in_dcp(source, folder):
    reshard.convert(source, folder / "dcp", to="dcp")
    reshard.convert(folder / "dcp", folder / "all.pt", to="torch")
    groups = torch.load(folder / "all.pt")["optimizer"]["param_groups"]
    return {(group["lr"], group["weight_decay"]): len(group["params"]) for group in groups}


def test_nemos_spelling_of_the_groups(tmp_path):
    def as_nemo(groups):
        return [{("pre_" * k.endswith("_mult")) + k: v for k, v in g.items()} for g in groups]

    source = with_groups(tmp_path, as_nemo)
    assert groups_in_dcp(source, tmp_path) == {(0.0098, 0.01): 16, (0.0098, 0): 5}
    reshard.convert(source, tmp_path / "out", tp=1)
    groups = common_of(tmp_path / "out")["optimizer"]["optimizer"]["param_groups"]
    assert [group["pre_wd_mult"] for group in groups] == [1, 0]


def test_a_decoupled_learning_rate_goes_to_another_framework(tmp_path):
    own = {"default_config": False, "lr": 0.5, "max_lr": 0.5}
    source = with_groups(tmp_path, lambda groups: [*groups, groups[0] | own])
    assert groups_in_dcp(source, tmp_path) == {(0.0098, 0.01): 14, (0.5, 0.01): 2, (0.0098, 0): 5}


def test_every_rank_has_all_of_a_critics_head():
    shapes = {EMBEDDING: (64, 40), "output_layer.weight": (1, 40), "output_layer.bias": (1,)}
    cuts = Cuts(shapes, splits_latent=False, is_gated=True, config=None)
    assert [cuts.of(parse(name)).axis for name in shapes] == [0, None, None]


def test_gaps_are_no_data(tmp_path):
    index = Index(TP2, tmp_path)
    gaps = map(index.load, index.chunks(f"{BUCKET}.bucket_idx_0.param"))
    assert any(chunk.isnan().any() for chunk in gaps)
    report = reshard.verify(checkpoint(TP2))
    assert report.ok and not report.warnings


def test_digests_of_buckets_from_the_first_release_still_compare():
    source = checkpoint("megatron-dist-qwen3-v019")
    report = reshard.verify(source, TESTS / "stored/digests-v1-buckets.json")
    assert report.ok and any("bucket_idx" in name for name in report.digests)


def swapped(folder):
    """A copy in whose bucket the two norms of a layer have changed places."""
    index = Index(PP2, folder)
    for slot in ("param", "exp_avg", "exp_avg_sq"):
        chunks = index.chunks(f"{BUCKET}.bucket_idx_0.{slot}")
        one, other = (place for place in chunks if index.load(place).numel() == 40)
        places = index.root.storage_data
        places[one], places[other] = places[other], places[one]
    return index.saved()


@pytest.mark.parametrize("has_args", [True, False])
@pytest.mark.parametrize(
    "job",
    [("convert", "--tp", 1), ("convert", "--to", "dcp"), ("merge", "--state", "optimizer")],
    ids=str,
)
def test_two_swapped_parameters_are_refused(cli, tmp_path, job, has_args):
    source = swapped(tmp_path) if has_args else without_args(swapped(tmp_path), tmp_path / "bare")
    error = cli(job[0], source, tmp_path / "out", *job[1:], status=1).stderr
    assert "decoder.layers.0.mlp.linear_fc1.layer_norm_weight does not round" in error
    assert not (tmp_path / "out").exists()


def test_verify_finds_the_swap_and_the_weights_can_still_be_had(cli, tmp_path):
    source = swapped(tmp_path)
    assert "does not round" in cli("verify", source, status=1).stdout
    assert_same(merged(source, PP2, tmp_path, state="model"), truth(PP2))


def test_one_wrong_value_at_the_end_of_a_master_is_refused(cli, tmp_path):
    index = Index(PP2, tmp_path)
    place = index.chunks(f"{BUCKET}.bucket_idx_0.param")[-1]
    embedding = index.load(place)
    embedding[-1] *= 1.01
    index.store(place, embedding)
    error = cli("convert", index.saved(), tmp_path / "out", "--tp", 1, status=1).stderr
    assert "embedding.word_embeddings.weight" in error and "does not round" in error
    assert not list((tmp_path / "out").glob("iter_*"))
    assert "does not round" in cli("verify", index.source, status=1).stdout


def with_other_layout_name(folder):
    source = without_args(checkpoint(TP2), folder / "bare")
    optimizer = {"param_state_sharding_type": "fully_sharded_bucket_space"}
    torch.save(common_of(source) | {"optimizer": optimizer}, step_folder(source) / "common.pt")
    return source


def with_remainders(folder):
    index = Index(TP2, folder)
    for key, tensor in index.root.state_dict_metadata.items():
        if key.endswith(".param"):
            tensor.properties = dataclasses.replace(tensor.properties, dtype=torch.int16)
    return index.saved()


def renamed(old, new, case=TP2):
    return lambda folder: Index(case, folder).rename(lambda key: key.replace(old, new)).saved()


def without(part):
    return lambda folder: Index(TP2, folder).rename(lambda k: None if part in k else k).saved()


def with_rank_folder(change):
    def changed(folder):
        source = copy_of(LEGACY, folder)
        change(step_folder(source) / "mp_rank_00_001/distrib_optim.pt")
        return source

    return changed


def uncoalesce(path):
    torch.save({k: v for k, v in load_leniently(path).items() if k != "buckets_coalesced"}, path)


REFUSED = {
    "fp8_param_gather": renamed("(torch.bfloat16,", "(torch.uint8,"),
    "use_precision_aware_optimizer stored the masters as int16": with_remainders,
    "fully_sharded_bucket_space": with_other_layout_name,
    "Megatron has decoder.layers.0.mixer.weight": renamed("mlp.linear_fc2", "mixer"),
    "frozen": without("output_layer"),
    "lacks a bucket": without("bucket_idx_1"),
    "lacks its masters or a moment": without("bucket_idx_1.exp_avg_sq"),
    "before buckets_coalesced": with_rank_folder(uncoalesce),
    "mp_rank_00_001/distrib_optim.pt is missing": with_rank_folder(lambda path: path.unlink()),
    "layer-wise optimizer": with_rank_folder(
        lambda path: path.rename(path.with_name("layer_wise_optimizer_0.pt"))
    ),
}


@pytest.mark.parametrize("cause", REFUSED)
def test_state_that_cannot_be_named_is_refused_with_the_cause(cli, tmp_path, cause):
    source, out = REFUSED[cause](tmp_path), tmp_path / "out"
    error = cli("convert", source, out, "--to", "megatron", "--tp", 1, status=1).stderr
    assert cause in error and "--state model" in error
    assert cause in cli("merge", source, out, "--masters", status=1).stderr
    assert not out.exists()
    assert cause in cli("inspect", source).stderr


def test_state_that_cannot_be_named_still_serves_its_layout_and_has_no_nan(tmp_path):
    source = REFUSED["fp8_param_gather"](tmp_path)
    reshard.convert(source, tmp_path / "out")
    assert bucket_keys(tmp_path / "out") == bucket_keys(source)
    report = reshard.verify(source, tmp_path / "out")
    assert report.ok and not any("NaN" in warning for warning in report.warnings)


def test_no_sizes_are_made_up_for_buckets_that_cannot_be_named(tmp_path):
    source = without_args(REFUSED["fp8_param_gather"](tmp_path), tmp_path / "bare")
    assert "--tensor-model-parallel-size" not in flags_in(reshard.convert(source, tmp_path / "out"))
    for options in ({"tp": 1}, {"for_": "megatron-core==0.12.3"}):
        with pytest.raises(reshard.Error, match="fp8_param_gather"):
            reshard.convert(source, tmp_path / "other", **options)


def test_the_keys_of_later_releases_name_only_the_weights_dtype(tmp_path):
    source = renamed("(torch.bfloat16, torch.float32)", "param_torch:bfloat16")(tmp_path)
    assert_same(merged(source, TP2, tmp_path), everything(TP2))


@pytest.mark.parametrize("case", [TP2, LEGACY, PLAIN, "megatron-dist-optim-reshardable"])
def test_masters_become_the_weights(tmp_path, case):
    assert_same(merged(checkpoint(case), case, tmp_path, state=None, masters=True), masters(case))
    assert json.loads((tmp_path / "merged/config.json").read_text())["torch_dtype"] == "float32"
    assert reshard.verify(checkpoint(case), tmp_path / "merged", masters=True).ok
    assert not reshard.verify(checkpoint(case), tmp_path / "merged").ok


def test_masters_keep_their_slot_beside_the_other_state(tmp_path):
    reshard.convert(checkpoint(TP2), tmp_path / "out", masters=True)
    assert_same(merged(tmp_path / "out", TP2, tmp_path), everything(TP2) | masters(TP2))


@pytest.mark.parametrize("case", [FSDP, "deepspeed-zero1-bf16"])
def test_weights_that_are_the_masters_already(tmp_path, case):
    for name, flag in (("plain", False), ("masters", True)):
        reshard.merge(checkpoint(case), tmp_path / name, masters=flag, names="keep")
    assert_same(tmp_path / "masters", tmp_path / "plain")


@pytest.mark.parametrize(
    ("case", "cause"),
    [
        ("megatron-dist-llama-tp2pp2", "no optimizer state"),
        ("hf-safetensors", "no optimizer state"),
        ("dcp-fsdp2-adam-uneven", "float32 as they are"),
    ],
)
def test_masters_that_are_not_there(cli, tmp_path, case, cause):
    assert cause in cli("merge", checkpoint(case), tmp_path, "--masters", status=1).stderr
    assert not list(tmp_path.iterdir())
