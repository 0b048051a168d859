"""`verify`."""

import json
import pickle

import pytest
import torch
import xxhash
from safetensors.torch import save_file

import reshard
from tests.support.corpus import cases, checkpoint, copy_of, truth
from tests.support.tensors import bits, stored

ALL = cases("dcp", "paddle", "hf", "megatron", "deepspeed", "verl")


@pytest.mark.slow
@pytest.mark.parametrize("case", ALL)
def test_a_merge_and_a_conversion_are_the_same_model(cli, tmp_path, case):
    names = ("--names", "keep") if case == "dcp-lora" else ()
    cli("merge", checkpoint(case), tmp_path / "merged", *names)
    cli("verify", checkpoint(case), tmp_path / "merged")
    cli("convert", checkpoint(case), tmp_path / "converted")
    cli("verify", checkpoint(case), tmp_path / "converted")


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [
        ("--to", "dcp", "--fsdp", 3),
        ("--to", "verl", "--fsdp", 2),
        ("--to", "deepspeed-universal"),
        ("--to", "paddle", "--tp", 2),
        ("--to", "megatron", "--tp", 4),
        ("--to", "megatron-legacy", "--tp", 4, "--state", "model"),
        ("--to", "vllm", "--tp", 2),
    ],
    ids=lambda options: options[1],
)
@pytest.mark.parametrize("case", ["megatron-dist-optim-reshardable", "deepspeed-universal"])
def test_across_formats_and_layouts(cli, tmp_path, case, options):
    source = checkpoint(case)
    if case == "deepspeed-universal":
        cli(
            "convert",
            checkpoint("megatron-dist-optim-v012"),
            source := tmp_path / "in",
            "--to",
            case,
        )
    cli("convert", source, tmp_path / "out", *options)
    digests = cli("verify", source, tmp_path / "out", "--json").json["digests"]
    has_state = options[1] not in ("vllm", "megatron-legacy")
    assert any("exp_avg" in name or "moment1" in name for name in digests) == has_state
    cli(
        "verify",
        tmp_path / "out",
        source,
        "--state",
        "model",
        "--dtype",
        "fp32",
        status=int(case != "deepspeed-universal"),
    )


def test_digests_are_xxh3_of_the_bytes_and_survive_resharding(cli, tmp_path):
    case, saved = "dcp-fsdp2-adam-uneven", tmp_path / "digests.json"
    digests = cli("verify", checkpoint(case), "--save", saved, "--json").json["digests"]
    tensors = stored(truth(case)) | stored(truth(case, "optimizer"))
    assert digests == {name: xxhash.xxh3_128_hexdigest(bits(t)) for name, t in tensors.items()}
    cli("convert", checkpoint(case), tmp_path / "five", "--fsdp", 5)
    cli("verify", tmp_path / "five", saved)
    assert "--overwrite" in cli("verify", checkpoint(case), "--save", saved, status=1).stderr


def test_a_digest_file_of_version_1(cli, tmp_path):
    save_file({"w": torch.tensor([97, 98, 99], dtype=torch.uint8)}, tmp_path / "in.safetensors")
    about = {
        "kind": "weight",
        "dtype": "uint8",
        "shape": [3],
        "digest": "06b05ab6733a618578af5f94892f3950",
    }
    saved = {
        "format": "reshard-digests",
        "version": 1,
        "algorithm": "xxh3-128",
        "source_format": "hf",
        "tensors": {"w": about},
    }
    (tmp_path / "digests").write_text(json.dumps(saved))
    cli("verify", tmp_path / "in.safetensors", tmp_path / "digests")
    (tmp_path / "digests").write_text(json.dumps(saved | {"version": 3}))
    assert (
        "Upgrade"
        in cli("verify", tmp_path / "in.safetensors", tmp_path / "digests", status=1).stdout
    )


def test_every_difference_is_given(cli, tmp_path):
    one = {
        "same": torch.ones(3),
        "off": torch.zeros(70_000),
        "wide": torch.ones(2),
        "long": torch.ones(2),
        "here": torch.ones(1),
    }
    other = {
        **one,
        "off": one["off"].clone(),
        "wide": torch.ones(2).double(),
        "long": torch.ones(3),
    }
    other["off"][[5, 69_000]] = torch.tensor([0.25, -1.5])
    other["there"] = other.pop("here")
    for name, tensors in (("a", one), ("b", other)):
        save_file(tensors, tmp_path / f"{name}.safetensors")
    sides = tmp_path / "a.safetensors", tmp_path / "b.safetensors"
    assert cli("verify", *sides, "--json", "--max-memory", "64KiB", status=1).json[
        "differences"
    ] == {
        "here": "only in SRC",
        "there": "only in OTHER",
        "off": "2 of 70,000 elements differ, by at most 1.5",
        "wide": "float32 against float64",
        "long": "shape [2] against [3]",
    }
    cli("verify", *sides, "--include", "same")


def test_every_problem_is_given(cli, tmp_path):
    source = copy_of("dcp-fsdp2-tp2", tmp_path)
    index = pickle.loads((source / ".metadata").read_bytes())
    hit = {"model.embed_tokens.weight": "__0_0.distcp", "lm_head.weight": "__1_0.distcp"}
    for key, place in index.storage_data.items():
        if hit.get(key.fqn) == place.relative_path:
            content = bytearray((source / place.relative_path).read_bytes())
            content[place.offset + place.length // 2] ^= 4
            (source / place.relative_path).write_bytes(content)
    problems = cli("verify", source, "--json", "--save", tmp_path / "digests", status=1).json[
        "problems"
    ]
    assert sorted(problem.partition(":")[0] for problem in problems) == sorted(hit)
    assert not (tmp_path / "digests").exists()


def test_inspect_shows_what_a_lost_file_costs(cli, tmp_path):
    source = copy_of("paddle-tp2-pp2", tmp_path)
    (source / "3_0.distcp").unlink()
    shown = cli("inspect", source, status=1).stdout
    assert (
        "3_0.distcp is missing" in shown
        and "Affected: " in shown
        and "qwen2.embed_tokens.weight" in shown
    )
    report = cli("verify", source, "--json", status=1).json
    assert len(report["problems"]) == 1
    assert (
        "qwen2.embed_tokens.weight" in report["digests"]
        and "lm_head.weight" not in report["digests"]
    )


def test_replicas_that_disagree(cli, tmp_path):
    source = copy_of("paddle-dp2-tp2-replicas", tmp_path)
    arrays = pickle.loads((source / "3_0.distcp").read_bytes())
    arrays["qwen2.norm.weight"] = arrays["qwen2.norm.weight"] + 1
    (source / "3_0.distcp").write_bytes(pickle.dumps(arrays, 4))
    assert "qwen2.norm.weight: the replicas" in cli("verify", source, status=1).stdout


def test_infinity_is_only_a_warning(tmp_path):
    save_file(
        {"mask": torch.tensor([0, -torch.inf]).bfloat16(), "w": torch.ones(2)},
        tmp_path / "in.safetensors",
    )
    report = reshard.verify(tmp_path / "in.safetensors")
    assert report.ok and report.warnings == ("NaN or infinity in mask.",)


@pytest.mark.parametrize("case", ["deepspeed-3d-pipeline-tied", "megatron-default-fsdp-dtensor"])
def test_a_merge_is_its_source_also_with_the_sides_changed(cli, tmp_path, case):
    cli("merge", checkpoint(case), tmp_path)
    assert cli("verify", tmp_path, checkpoint(case), "--json").json["digests"]
