"""--for as users type it, and the rules that every consumer's file keeps."""

from itertools import pairwise
from string import Formatter

import pytest
import torch
import torch.distributed.checkpoint as dcp
from packaging.version import Version
from torch.distributed.checkpoint.state_dict import get_state_dict

import reshard
from reshard._consumers.profiles import consumer_named, consumer_names
from reshard._formats.registry import all_formats
from tests.support.corpus import checkpoint
from tests.support.models import loaded
from tests.support.tensors import tree_of

SOURCE = checkpoint("dcp-fsdp2-adam-uneven")
UNIVERSAL = {"to": "deepspeed-universal", "zero": 3}


def files_for(release, folder):
    report = reshard.convert(SOURCE, folder, for_=release, **UNIVERSAL)
    return tree_of(folder), report.warnings


@pytest.mark.parametrize(
    "typed",
    [
        "DeepSpeed==0.17.6",
        " deepspeed == 0.17.6 ",
        "deepspeed==v0.17",
        "deepspeed==0.17.6+a1b2c3d",
        "deepspeed==0.17.7.dev1",
        ["deepspeed==0.16.9", "deepspeed==0.17.6"],
    ],
)
def test_spellings_of_one_profile(tmp_path, typed):
    assert files_for(typed, tmp_path / "typed") == files_for(
        "deepspeed==0.17.6", tmp_path / "plain"
    )


def test_a_candidate_counts_as_its_release(tmp_path):
    candidate = files_for("deepspeed==0.18.0rc1", tmp_path / "candidate")
    assert candidate == files_for("deepspeed==0.18.0", tmp_path / "release")
    assert candidate != files_for("deepspeed==0.17.6", tmp_path / "before")


def test_a_bare_name_is_the_newest_and_a_later_version_warns(tmp_path):
    newest = consumer_named("deepspeed").newest
    files, warnings = files_for("deepspeed", tmp_path / "bare")
    assert (files, warnings) == files_for(f"deepspeed=={newest}", tmp_path / "newest")
    later, [warning] = files_for("deepspeed==99.0", tmp_path / "later")
    assert (later, warnings) == (files, ())
    assert f"up to {newest}" in warning


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--for", "vlm"], "Did you mean vllm?"),
        (["--for", "torch>=2.6"], "NAME==VERSION"),
        (["--for", "torch=2.6"], "NAME==VERSION"),
        (["--for", "torch==2.x"], "is no version"),
        (["--for", "torch=="], "is no version"),
        (["--for", "torch==1.4"], "--like"),
        (["--for", "verl==0.9.1"], "--for torch==VERSION"),
        (["--for", "transformers"], "`reshard merge`"),
        (["--for", "Megatron-LM"], "--for megatron-core==VERSION"),
        (["--for", "torch==2.6,vllm"], "Repeat it for each"),
        (["--for", "vllm", "--to", "hf", "--tp", "2"], "such as vllm"),
        (["--for", "vllm"], "Pass --to vllm"),
        (["--for", "megatron.core", "--to", "paddle"], "--to megatron or --to megatron-legacy"),
        (["--for", "deepspeed", "--to", "hf"], "does not load the format hf"),
        (["--zero", "2"], "but this writes dcp"),
    ],
)
def test_wrong_usage_names_its_cause(cli, tmp_path, options, cause):
    assert cause in cli("convert", SOURCE, tmp_path / "out", *options, status=2).stderr
    assert not (tmp_path / "out").exists()


def test_a_mapping_is_not_taken_for_its_bare_names(tmp_path):
    with pytest.raises(reshard.UsageError, match="NAME==VERSION"):
        reshard.convert(SOURCE, tmp_path, for_={"torch": "2.6.0"})


@pytest.mark.parametrize("name", ["vllm", "torchtitan"])
@pytest.mark.parametrize(
    ("case", "options", "cause"),
    [
        ("dcp-accelerate", {"state": "all"}, "--state model"),
        ("dcp-accelerate", {"names": "megatron"}, "--names hf"),
        ("megatron-dist-llama-tp2pp2", {"names": "keep"}, "--names hf"),
        ("dcp-lora", {"names": "keep"}, "--lora fold"),
        ("deepspeed-zero3-tied-uneven", {}, "--config"),
    ],
)
def test_a_folder_that_is_no_model_is_refused(tmp_path, name, case, options, cause):
    with pytest.raises(reshard.ConversionError, match=f"{name} .* would not load .*{cause}"):
        reshard.convert(checkpoint(case), tmp_path, to="hf", for_=name, **options)


def test_lines_that_differ_name_their_release(tmp_path):
    both = ["deepspeed==0.20.3", "deepspeed==0.20.4"]
    lines = reshard.convert(SOURCE, tmp_path, for_=both, **UNIVERSAL).loading
    stages = {
        line.partition(":")[0]: line.rpartition("ZeRO ")[2] for line in lines if "Put" in line
    }
    assert stages == {"For deepspeed 0.20.3": "3", "For deepspeed 0.20.4": "1, 2 or 3"}
    assert lines[0] == "It loads in deepspeed>=0.18.0"


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_the_line_for_a_new_dcp_loads_it(tmp_path):
    source = checkpoint("megatron-dist-optim-reshardable")
    *_, other_trainer, line = reshard.convert(source, tmp_path / "out", to="dcp").loading
    assert "--for torchtitan==VERSION" in other_trainer
    reshard.merge(source, tmp_path / "hf")
    model = loaded(tmp_path / "hf")
    model_state, optimizer_state = get_state_dict(model, torch.optim.AdamW(model.parameters()))
    eval(line.removeprefix("Load it with ").partition(", between")[0], {"dcp": dcp}, locals())
    moments = reshard.open(tmp_path / "out", state="optimizer")
    held = optimizer_state["state"]["model.norm.weight"]["exp_avg"]
    assert held.any() and torch.equal(held, moments["model.norm.weight.exp_avg"][...].to(held))


def test_the_summary_ends_with_how_to_load(cli, tmp_path):
    command = ["convert", SOURCE, tmp_path / "my run", "--to", "deepspeed-universal"]
    loading = cli(*command, "--dry-run", "--json").json["loading"]
    assert f'load_checkpoint("{tmp_path}/my run"' in loading[-1]
    for extra in (["--dry-run"], []):
        assert cli(*command, *extra).stdout.splitlines()[-len(loading) :] == loading


@pytest.mark.parametrize("name", consumer_names())
def test_each_file_is_in_order(name):
    consumer = consumer_named(name)
    assert consumer.name == name
    assert any(name in kind.consumers for kind in all_formats())
    edges = [Version(profile.since) for profile in consumer.profiles]
    assert all(earlier < later for earlier, later in pairwise(edges))
    assert edges[-1] <= Version(consumer.newest)
    assert not any(advice.joins for advice in consumer.advice[:1])
    for text in (*(advice.text for advice in consumer.advice), *consumer.mismatches.values()):
        assert all(field.isidentifier() for _, field, _, _ in Formatter().parse(text) if field)
