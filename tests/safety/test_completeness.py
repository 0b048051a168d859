"""What a job leaves out, or does not compare, it names."""

import json
import shutil

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import save_file

import reshard
from tests.support import corpus, dcp
from tests.support.tensors import assert_same, stored

MODEL = {"a.weight": torch.ones(2, 2), "a.bias": torch.ones(2)}
BESIDE = {
    "projector": {"weight": torch.rand(3, 2), "bias": torch.rand(3)},
    "value_head": {"a.weight": torch.rand(2, 2)},
    "random_projection": torch.rand(2, 2),
    "queries": torch.rand(4, 2),
    "logit_scale": torch.tensor(2.5),
}
each_key = pytest.mark.parametrize("key", BESIDE)


def saved(path, **beside):
    progress = {"step": torch.tensor(3), "rng_state": torch.zeros(8).byte(), "epoch": 1}
    torch.save({"model": MODEL, **progress, **beside}, path)
    return path


def flat(key):
    value = BESIDE[key]
    return {f"{key}.{k}": v for k, v in value.items()} if isinstance(value, dict) else {key: value}


@each_key
def test_merge_names_the_tensors_beside_the_model(cli, tmp_path, key):
    result = cli("merge", saved(tmp_path / "in.pt", **{key: BESIDE[key]}), tmp_path / "out")
    assert all(name in result.stdout and name in result.stderr for name in flat(key))
    assert "rng_state" in result.stdout
    assert "rng_state" not in result.stderr
    assert_same(tmp_path / "out", MODEL)


@each_key
@pytest.mark.parametrize("to", ["hf", "paddle", "dcp"])
def test_state_all_keeps_them(cli, tmp_path, key, to):
    source = saved(tmp_path / "in.pt", **{key: BESIDE[key]})
    assert not cli("convert", source, tmp_path / "out", "--to", to, "--state", "all").stderr
    cli("merge", tmp_path / "out", tmp_path / "merged", "--state", "all")
    assert_same(tmp_path / "merged", MODEL | flat(key))
    for state in ([], ["--state", "all"]):
        cli("verify", source, tmp_path / "out", *state)
        cli("verify", tmp_path / "out", source, *state)


@each_key
def test_verify_compares_them(cli, tmp_path, key):
    value = BESIDE[key]
    changed = {k: v + 1 for k, v in value.items()} if isinstance(value, dict) else value + 1
    one, other = (
        saved(tmp_path / "1.pt", **{key: value}),
        saved(tmp_path / "2.pt", **{key: changed}),
    )
    cli("verify", other, "--save", tmp_path / "digests.json")
    for against in (other, tmp_path / "digests.json"):
        found = cli("verify", one, against, "--json", status=1).json
        assert found["differences"].keys() == flat(key).keys()


@each_key
def test_verify_names_them_where_only_one_side_has_them(cli, tmp_path, key):
    source = saved(tmp_path / "in.pt", **{key: BESIDE[key]})
    cli("merge", source, tmp_path / "out")
    said = cli("verify", source, tmp_path / "out").stdout
    assert all(name in said for name in flat(key))
    found = cli("verify", source, tmp_path / "out", "--state", "all", "--json", status=1).json
    assert found["differences"] == dict.fromkeys(flat(key), "only in SRC")


@pytest.mark.parametrize("to", ["hf", "paddle", "one.pdparams"])
@pytest.mark.parametrize("key", ["projector", "teacher", "ema"])
def test_in_a_flat_file_they_do_not_become_weights(cli, tmp_path, key, to):
    model = corpus.checkpoint("hf-safetensors")
    weights, config = stored(model), ("--config", model)
    beside = BESIDE.get(key) or {name: tensor + 1 for name, tensor in weights.items()}
    source = dcp.save({"model": weights, key: beside}, tmp_path / "in")
    target = ("--to", to) if "." not in to else ()
    cli("convert", source, tmp_path / to, *target, "--state", "all", *config)
    cli("verify", tmp_path / to, source, "--state", "all", *config)
    cli("merge", tmp_path / to, tmp_path / "model", *config)
    assert_same(tmp_path / "model", weights)
    cli("merge", tmp_path / to, tmp_path / "all", "--state", "all", *config)
    assert_same(tmp_path / "all", weights | {f"{key}.{n}": t for n, t in beside.items()})


def test_a_teacher_that_megatron_has_no_place_for(cli, tmp_path):
    model = corpus.checkpoint("hf-safetensors")
    source = dcp.save({"model": stored(model), "teacher": stored(model)}, tmp_path / "in")
    said = cli("convert", source, tmp_path / "out", "--to", "megatron", "--config", model).stderr
    assert "beside the model" in said


def test_a_trainers_statistics_are_not_learned(cli, tmp_path):
    def statistics():
        numbers = {key: torch.rand(()) for key in ("val_ppl", "grad_norm", "reward")}
        return {**numbers, "train_losses": torch.rand(9), "gen_state": torch.rand(8).mul(99).byte()}

    one, other = (saved(tmp_path / name, **statistics()) for name in ("1.pt", "2.pt"))
    assert not cli("merge", one, tmp_path / "out").stderr
    assert "grad_norm" in cli("verify", one, other).stdout


def test_a_digest_file_shows_that_its_source_had_no_projector(cli, tmp_path):
    cli("verify", saved(tmp_path / "bare.pt"), "--save", tmp_path / "digests.json")
    source = saved(tmp_path / "in.pt", projector=BESIDE["projector"])
    cli("verify", source, tmp_path / "digests.json", "--state", "all", status=1)


def test_a_file_of_other_weights_is_named(cli, tmp_path):
    source = corpus.copy_of("hf-safetensors", tmp_path)
    torch.save(BESIDE["projector"], source / "mm_projector.bin")
    assert "mm_projector.bin" in cli("merge", source, tmp_path / "out.safetensors").stdout
    assert "mm_projector.bin" in cli("verify", source, tmp_path / "out.safetensors").stdout
    assert not cli("convert", source, tmp_path / "same", "--json").json["dropped"]


def test_header_keys_that_reshard_sets_itself_are_named(cli, tmp_path):
    save_file(MODEL, tmp_path / "in.safetensors", {"format": "np", "reshard": "by hand"})
    report = cli("merge", tmp_path / "in.safetensors", tmp_path / "out", "--json").json
    assert report["dropped"].keys() == {"__metadata__.format", "__metadata__.reshard"}


def test_a_long_list_is_named_by_patterns(cli, tmp_path):
    said = cli("merge", corpus.checkpoint("dcp-fsdp2-adam-uneven"), tmp_path).stdout
    assert all(word in said for word in (".exp_avg,", ".exp_avg_sq", "tokens_seen"))
    assert len(said.splitlines()) < 20


@pytest.mark.parametrize(
    ("case", "lost"),
    [
        ("dcp-accelerate", "optimizer_0"),
        ("verl-fsdp2", "optim_*"),
        ("paddle-sharding3-flat", None),
    ],
)
def test_lost_optimizer_state_is_said_or_is_a_difference(cli, tmp_path, case, lost):
    source, digests = corpus.copy_of(case, tmp_path), tmp_path / "digests.json"
    cli("verify", source, "--save", digests)
    if lost is None:
        cli("convert", source, source := tmp_path / "weights", "--state", "model")
    for path in source.rglob(lost) if lost else ():
        shutil.rmtree(path) if path.is_dir() else path.unlink()
    assert "optimizer state was not compared" in cli("verify", source, digests).stdout
    assert reshard.verify(source, digests).not_compared
    assert "only in OTHER" in cli("verify", source, digests, "--state", "all", status=1).stdout


def test_optimizer_state_without_digests_is_missed_too(cli, tmp_path):
    source = corpus.copy_of("megatron-legacy-llama-tp2pp2", tmp_path)
    cli("convert", source, tmp_path / "bare", "--state", "model")
    shutil.copytree(tmp_path / "bare", tmp_path / "full")
    for folder in (tmp_path / "full").glob("*/mp_rank_*"):
        torch.save({"buckets": torch.ones(4)}, folder / "distrib_optim.pt")
    cli("verify", tmp_path / "full", "--save", tmp_path / "digests.json")
    for other in ("full", "digests.json"):
        command = "verify", tmp_path / "bare", tmp_path / other, "--state", "all"
        assert "distrib_optim.pt" in cli(*command, status=1).stdout
        cli("verify", tmp_path / "full", tmp_path / other, "--state", "all")


def test_weights_that_were_not_compared_are_named(cli, tmp_path):
    source = corpus.checkpoint("dcp-fsdp2-adam-uneven")
    cli("convert", source, tmp_path, "--state", "optimizer")
    assert "weights, which only SRC has" in cli("verify", source, tmp_path).stdout


def header_of(path):
    with safe_open(path, "pt") as file:
        return file.metadata()


def test_a_header_is_carried(cli, tmp_path):
    header = {"license": "Apache-2.0", "ss_network_alpha": "16", "modelspec.hash_sha256": "0x1"}
    save_file(MODEL, tmp_path / "in.safetensors", header)
    cli("convert", tmp_path / "in.safetensors", tmp_path / "out.safetensors")
    cli("merge", tmp_path / "out.safetensors", tmp_path / "parts", "--max-shard-size", 16)
    cli("merge", tmp_path / "parts", tmp_path / "whole")
    for path in ("out.safetensors", "whole/model.safetensors"):
        assert header_of(tmp_path / path) == {"format": "pt", **header}


def test_header_keys_that_became_false_are_named(cli, tmp_path):
    header = {"license": "MIT", "sshs_model_hash": "1", "b.bias": "a.bias", "dtype": "float32"}
    save_file(MODEL, tmp_path / "in.safetensors", header)
    options = "--exclude", "a.bias", "--dtype", "bf16"
    said = cli("merge", tmp_path / "in.safetensors", tmp_path / "out.safetensors", *options).stdout
    assert header_of(tmp_path / "out.safetensors") == {"format": "pt", "license": "MIT"}
    assert all(f"__metadata__.{key}" in said for key in header.keys() - {"license"})


@pytest.mark.parametrize("to", ["dcp", "torch", "paddle"])
def test_a_header_that_has_no_place_is_named(cli, tmp_path, to):
    save_file(MODEL, tmp_path / "in.safetensors", {"format": "pt", "license": "MIT"})
    report = cli(
        "convert", tmp_path / "in.safetensors", tmp_path / "out", "--to", to, "--json"
    ).json
    assert list(report["dropped"]) == ["__metadata__.license"]


def test_parts_that_disagree_on_a_header_key(cli, tmp_path):
    parts = {name: f"model-0000{n}-of-00002.safetensors" for n, name in enumerate(MODEL, 1)}
    for name, file in parts.items():
        save_file({name: MODEL[name]}, tmp_path / file, {"part": file, "license": "MIT"})
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": parts}))
    assert "__metadata__.part" in cli("merge", tmp_path, tmp_path / "out").stdout
    assert header_of(tmp_path / "out/model.safetensors") == {"format": "pt", "license": "MIT"}
    assert_same(stored(tmp_path / "out"), MODEL)


def test_a_dry_run_lists_every_file_that_would_go(cli, tmp_path):
    source = dcp.save({"model": MODEL}, tmp_path / "in")
    cli("convert", source, tmp_path / "out", "--fsdp", 30)
    said = cli("merge", source, tmp_path / "out", "--overwrite", "--dry-run").stdout
    assert all(path.name in said for path in (tmp_path / "out").iterdir())
