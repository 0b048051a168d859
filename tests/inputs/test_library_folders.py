"""A folder that a library loads comes out as one. tests/libraries has the libraries judge that."""

import json
import shutil

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import save_file

import reshard
from tests.support import dcp
from tests.support.corpus import REPORTS, copy_of
from tests.support.tensors import assert_same, stored, tree_of

MODEL = {"conv.weight": torch.arange(6.0).view(2, 3), "conv.bias": torch.ones(2)}
HEAD = {"linear.weight": torch.ones(3, 2)}
DIFFUSERS = {"_class_name": "UNet2DModel"}
VAE = REPORTS / "diffusers-vae"
COMMANDS = pytest.mark.parametrize("command", ["merge", "convert"])


def folder_with(folder, files):
    for name, content in files.items():
        (path := folder / name).parent.mkdir(parents=True, exist_ok=True)
        if name.endswith(".safetensors"):
            save_file(content, path)
        elif name.endswith((".bin", ".pt", ".pth")):
            torch.save(content, path)
        else:
            path.write_text(json.dumps(content))
    return folder


def header_of(path):
    with safe_open(path, "pt") as file:
        return file.metadata()


@COMMANDS
def test_diffusers(cli, tmp_path, command):
    assert not cli(command, VAE / "ckpt", tmp_path).stderr
    assert tree_of(tmp_path).keys() == tree_of(VAE / "ckpt").keys()
    assert_same(tmp_path / "diffusion_pytorch_model.safetensors", VAE / "weights.safetensors")


def test_a_loras_alpha(cli, tmp_path):
    source = REPORTS / "lora-alpha-in-header/ckpt/pytorch_lora_weights.safetensors"
    cli("convert", source, tmp_path / "out.safetensors", "--dtype", "bf16")
    cli("merge", source.parent, tmp_path / "out")
    for result in (tmp_path / "out.safetensors", tmp_path / "out" / source.name):
        assert header_of(result) == header_of(source)
    assert "lora_adapter_metadata" in cli("convert", source, tmp_path / "out.pt").stdout


def test_the_layout_of_another_framework_stays_named(tmp_path):
    save_file(MODEL, tmp_path / "in.safetensors", {"format": "mlx"})
    reshard.merge(tmp_path / "in.safetensors", tmp_path / "same.safetensors")
    assert header_of(tmp_path / "same.safetensors") == {"format": "mlx"}
    rules = ["conv.weight^T -> conv.weight"]
    report = reshard.merge(
        tmp_path / "in.safetensors", tmp_path / "turned.safetensors", rules=rules
    )
    assert header_of(tmp_path / "turned.safetensors") == {"format": "pt"}
    assert "__metadata__.format" in report.dropped


def test_only_false_header_keys_are_dropped(tmp_path):
    true = dict.fromkeys(("base_model_sha256", "commit_hash", "base_dtype", "num_parameters"), "8")
    false = dict.fromkeys(("sshs_model_hash", "dtype", "total_size"), "8")
    save_file(MODEL, source := tmp_path / "in.safetensors", true | false)
    report = reshard.merge(source, tmp_path / "out.safetensors", dtype="bf16")
    assert header_of(tmp_path / "out.safetensors") == true | {"format": "pt"}
    assert report.dropped.keys() == {f"__metadata__.{key}" for key in false}


def test_a_header_that_describes_each_tensor_follows_them(tmp_path):
    for number, part in enumerate((MODEL, HEAD), 1):
        header = dict.fromkeys(part, "plain") | {"tensor_names": json.dumps(list(part))}
        save_file(part, tmp_path / f"model-{number}-of-2.safetensors", header)
    out, rules = tmp_path / "out/one.safetensors", ["linear.weight -> head.weight"]
    reshard.merge(tmp_path, out, exclude=["conv.bias"], rules=rules)
    assert header_of(out) == {
        "format": "pt",
        "tensor_names": '["conv.weight", "head.weight"]',
        **dict.fromkeys(("conv.weight", "head.weight"), "plain"),
    }


def test_mlx_has_its_own_names_and_an_index_for_one_file(cli, tmp_path):
    index = {"weight_map": dict.fromkeys(MODEL, "model.safetensors")}
    files = {"config.json": {"model_type": "whisper"}, "model.safetensors.index.json": index}
    source = folder_with(tmp_path / "in", files)
    save_file(MODEL, source / "model.safetensors", {"format": "mlx"})
    assert not cli("merge", source, tmp_path / "out").stderr
    assert_same(tmp_path / "out", MODEL)


@COMMANDS
@pytest.mark.parametrize(
    ("weights", "settings"),
    [
        ("adapter_model.safetensors", "adapter_config.json"),
        ("diffusion_pytorch_model.fp16.safetensors", "config.json"),
        ("open_clip_model.safetensors", "open_clip_config.json"),
        ("consolidated.safetensors", "params.json"),
        ("adapters.safetensors", "adapter_config.json"),
        ("voice-v1.5.safetensors", "config.yaml"),
    ],
)
def test_the_name_stays(cli, tmp_path, command, weights, settings):
    files = {weights: MODEL, settings: {"size": 2}, "README.md": "", "assets/words.txt": ""}
    cli(command, folder_with(tmp_path / "in", files), tmp_path / "out", "--dtype", "fp64")
    assert tree_of(tmp_path / "out").keys() == files.keys()
    assert json.loads((tmp_path / "out" / settings).read_text()) == {"size": 2}
    assert_same(tmp_path / "out" / weights, {name: t.double() for name, t in MODEL.items()})


def test_an_unknown_librarys_torch_file(cli, tmp_path):
    source = folder_with(tmp_path / "in", {"voice.pth": MODEL, "config.json": {"size": 2}})
    assert "`reshard convert`" in cli("merge", source, tmp_path / "merged").stderr
    cli("convert", source, tmp_path / "out")
    assert tree_of(tmp_path / "out").keys() == tree_of(source).keys()
    assert_same(torch.load(tmp_path / "out/voice.pth"), MODEL)


def test_a_torch_file_beside_transformers_config_keeps_its_name_only_for_a_library(cli, tmp_path):
    source = folder_with(
        tmp_path / "in", {"lit_model.pth": MODEL, "config.json": {"model_type": "a"}}
    )
    assert "model.pt" in cli("convert", source, tmp_path / "plain", "--json").json["files"]
    folder_with(source, {"model_config.yaml": {}})
    cli("convert", source, tmp_path / "out")
    assert tree_of(tmp_path / "out").keys() == tree_of(source).keys()


def test_a_file_brings_its_librarys_settings(cli, tmp_path):
    files = {"adapter_model.bin": MODEL, "adapter_config.json": {"r": 2}, "notes.txt": ""}
    source = folder_with(copy_of("hf-safetensors", tmp_path) / "lora", files)
    cli("merge", source / "adapter_model.bin", tmp_path / "out", "--max-shard-size", "10")
    assert tree_of(tmp_path / "out").keys() == {"adapter_model.safetensors", "adapter_config.json"}


def test_a_sharded_checkpoint_gets_the_name_of_its_configs_library(cli, tmp_path):
    weights = stored(VAE / "weights.safetensors")
    dcp.save({"model": {f"vae.{name}": value for name, value in weights.items()}}, tmp_path / "in")
    assert not cli("merge", tmp_path / "in", tmp_path / "out", "--config", VAE / "ckpt").stderr
    assert_same(tmp_path / "out/diffusion_pytorch_model.safetensors", weights)
    assert tree_of(tmp_path / "out").keys() == tree_of(VAE / "ckpt").keys()


def test_the_pooling_of_the_configs_folder_comes_along(cli, tmp_path):
    base = copy_of("hf-safetensors", tmp_path)
    modules = {"modules.json": [{"path": "1_Pooling"}], "1_Pooling/config.json": {"cls": True}}
    weights = {f"0.auto_model.{name}": value for name, value in stored(base).items()}
    source = dcp.save({"model": weights}, tmp_path / "in")
    cli("merge", source, tmp_path / "out", "--config", folder_with(base, modules))
    assert tree_of(tmp_path / "out").keys() >= modules.keys()
    assert_same(tmp_path / "out", base)
    folder_with(base, {"1_Pooling/model.safetensors": HEAD})
    assert "1_Pooling" in cli("merge", source, tmp_path / "other", "--config", base).stdout
    assert not tree_of(tmp_path / "other").keys() & modules.keys()


@COMMANDS
def test_sub_models_come_along_and_the_rest_is_named(cli, tmp_path, command):
    source = copy_of("hf-safetensors", tmp_path)
    model, before = stored(source), tree_of(source)
    belongs = {
        "modules.json": [{"path": ""}, {"path": "1_Pooling"}, {"path": "2_Dense"}],
        "1_Pooling/config.json": {},
        "2_Dense/model.safetensors": HEAD,
        "speech_tokenizer/config.json": {"model_type": "codec"},
        "speech_tokenizer/model.safetensors": MODEL,
        "value_head.safetensors": HEAD,
        "speakers.pt": {"a": torch.ones(2)},
        "LICENSE": "",
    }
    copies = {"pytorch_model.bin": model, "model.fp16.safetensors": model, "tf_model.h5": ""}
    folders = {
        "onnx/model.onnx": "",
        "checkpoint-5/model.safetensors": MODEL,
        "best/model.safetensors": model,
    }
    of_run = {"optimizer.pt": {}, "all_results.json": {}, "runs/events.out.1": "", ".env": ""}
    folder_with(source, belongs | copies | folders | of_run)
    report = cli(command, source, tmp_path / "out", "--json").json
    result, is_merge = tree_of(tmp_path / "out"), command == "merge"
    assert result.keys() - before.keys() == {
        "model.safetensors",
        *belongs,
        *(() if is_merge else of_run),
    }
    assert all(result[name] == (source / name).read_bytes() for name in belongs)
    left = {*copies, *folders, *(of_run if is_merge else ())}
    assert report["dropped"].keys() == {"".join(name.partition("/")[:2]) for name in left}
    assert any("2_Dense/model.safetensors" in note for note in report["notes"])
    for name, options in {"one.safetensors": (), "ranks": ("--to", "dcp")}.items():
        assert (
            "2_Dense/model.safetensors" in cli("convert", source, tmp_path / name, *options).stdout
        )


def test_a_published_model_keeps_what_would_be_a_runs_elsewhere(cli, tmp_path):
    source = copy_of("hf-safetensors", tmp_path)
    model, config = stored(source), json.loads((source / "config.json").read_text())
    always = {
        "text_encoder/config.json": config,
        "text_encoder/model.safetensors": model,
        "small/model.safetensors": {name: tensor[:1].clone() for name, tensor in model.items()},
        "speech-lora/adapter_model.safetensors": HEAD,
        "vad_model.onnx": "",
        "vocoder/model.onnx": "",
    }
    published = dict.fromkeys(("data/voices.json", "custom_generate/generate.py", "a.jsonl"), "")
    cli("merge", folder_with(source, always | published), tmp_path / "out")
    assert tree_of(tmp_path / "out").keys() >= {*always, *published}
    cli("merge", folder_with(source, {"trainer_state.json": {}}), tmp_path / "of-run")
    assert tree_of(tmp_path / "of-run").keys() & {*always, *published} == always.keys()


def test_an_adapter_that_transformers_adds_to_the_model(cli, tmp_path):
    adapter = {"adapter_model.safetensors": HEAD, "adapter_config.json": {"r": 2}}
    source = folder_with(copy_of("hf-safetensors", tmp_path), adapter)
    for _ in range(2):
        cli("merge", source, tmp_path / "out", "--overwrite")
        assert tree_of(tmp_path / "out").keys() >= adapter.keys()
    cli("merge", folder_with(source, {"adapter_model.pt": HEAD}), tmp_path / "of-torchtune")
    assert not tree_of(tmp_path / "of-torchtune").keys() & adapter.keys()


def test_an_earlier_result_within_the_source_stays_behind(cli, tmp_path):
    files = {"voice.safetensors": MODEL, "config.yaml": ""}
    cli("merge", folder_with(tmp_path, files), tmp_path / "first")
    assert "first/" in cli("merge", tmp_path, tmp_path / "second", "--json").json["dropped"]
    assert tree_of(tmp_path / "second").keys() == files.keys()


def test_merge_takes_nothing_from_a_folder_that_describes_no_model(cli, tmp_path):
    source = folder_with(tmp_path / "downloads", {"mine.safetensors": MODEL, "taxes.txt": ""})
    assert "taxes.txt" in cli("merge", source, tmp_path / "out").stdout
    assert tree_of(tmp_path / "out").keys() == {"model.safetensors"}


@pytest.fixture
def pipeline(tmp_path):
    files = {
        "model_index.json": dict.fromkeys(("unet", "text_encoder", "scheduler"), ("a", "B")),
        "unet/config.json": DIFFUSERS,
        "unet/diffusion_pytorch_model.safetensors": MODEL,
        "text_encoder/config.json": {"model_type": "own", "dtype": "float32"},
        "text_encoder/model.safetensors": HEAD,
        "scheduler/scheduler_config.json": {},
    }
    return folder_with(tmp_path / "pipeline", files)


@COMMANDS
def test_a_pipeline_is_cast_model_by_model(cli, tmp_path, pipeline, command):
    out, names = tmp_path / "out", tree_of(pipeline).keys()
    save_file(HEAD, pipeline / "text_encoder/model.safetensors", {"format": "pt", "by": "us"})
    step = "checkpoint-5/unet/diffusion_pytorch_model.safetensors"
    folder_with(pipeline, {"unet/diffusion_pytorch_model.fp16.safetensors": MODEL, step: MODEL})
    report = cli(command, pipeline, out, "--dtype", "bf16", "--json").json
    assert tree_of(out).keys() == names
    assert len(report["dropped"]) == 2
    assert_same(out / "text_encoder", {name: t.bfloat16() for name, t in HEAD.items()})
    assert json.loads((out / "text_encoder/config.json").read_text())["dtype"] == "bfloat16"
    assert json.loads((out / "unet/config.json").read_text()) == DIFFUSERS
    assert header_of(out / "text_encoder/model.safetensors")["by"] == "us"
    assert "by" not in header_of(out / "unet/diffusion_pytorch_model.safetensors")
    cli("verify", pipeline, out, "--dtype", "bf16")
    assert "unet.conv.weight" in reshard.open(out)


def test_what_adds_to_a_pipeline_is_not_the_model(cli, tmp_path, pipeline):
    folder_with(pipeline, {"learned_embeds.safetensors": {"<cat>": torch.ones(2)}})
    cli("merge", pipeline, tmp_path / "out", "--dtype", "bf16")
    assert tree_of(tmp_path / "out").keys() == tree_of(pipeline).keys()
    assert_same(tmp_path / "out/text_encoder", {name: t.bfloat16() for name, t in HEAD.items()})


def test_a_router_has_its_models_further_down(cli, tmp_path):
    files = {
        "modules.json": [{"path": "0_Router"}, {"path": "1_Pooling"}],
        "0_Router/router_config.json": {"types": {"query": "", "document": ""}},
        "0_Router/query/model.safetensors": MODEL,
        "0_Router/document/model.safetensors": HEAD,
        "1_Pooling/config.json": {},
    }
    cli("merge", folder_with(tmp_path / "in", files), tmp_path / "out")
    assert tree_of(tmp_path / "out").keys() == files.keys()
    assert_same(tmp_path / "out/0_Router/query", MODEL)


def test_a_pipeline_is_not_written_without_one_of_its_models(cli, tmp_path, pipeline):
    refusal = cli("merge", pipeline, tmp_path / "out", "--exclude", "text_encoder.*", status=1)
    assert "pass its own folder" in refusal.stderr
    cli("merge", pipeline / "unet", tmp_path / "out")
    assert_same(tmp_path / "out/diffusion_pytorch_model.safetensors", MODEL)


def test_overwriting_removes_what_the_library_would_load_instead(cli, tmp_path, pipeline):
    for source in (pipeline / "unet", pipeline):
        out = tmp_path / f"{source.name}-out"
        cli("merge", source, out, "--max-shard-size", "10")
        assert list(out.rglob("diffusion_pytorch_model.safetensors.index.json"))
        cli("merge", source, out, status=1)
        cli("merge", source, out, "--overwrite")
        assert tree_of(out).keys() == tree_of(source).keys()


def test_a_config_that_names_the_file(cli, tmp_path):
    source = copy_of("hf-safetensors", tmp_path)
    config = json.loads((source / "config.json").read_text())
    files = {"config.json": config | {"transformers_weights": "own.safetensors"}}
    folder_with(tmp_path / "in", files | {"own.safetensors": stored(source)})
    shutil.rmtree(source)
    cli("merge", tmp_path / "in", tmp_path / "out")
    named = json.loads((tmp_path / "out/config.json").read_text())["transformers_weights"]
    assert (tmp_path / "out" / named).exists()
