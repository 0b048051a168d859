"""What an adapter's weights and settings mean. tests/libraries has peft judge many more kinds."""

import json
import os
import subprocess
import sys

import pytest
import torch
from safetensors.torch import save_file

import reshard
from reshard._edits.adapters.settings import known
from tests.support.corpus import checkpoint
from tests.support.peft_runs import Kind, edit_settings, fine_tune, fold
from tests.support.tensors import assert_same, stored

ROOT = "base_model.model."
JUDGED = {
    "reward": Kind(
        "qwen2",
        {"target_modules": ["q_proj"], "task_type": "SEQ_CLS", "bias": "all", "use_dora": True},
        task="AutoModelForSequenceClassification",
    ),
    "tokens": Kind(
        "gpt2",
        {"target_modules": ["c_proj"], "use_dora": True, "trainable_token_indices": [102, 3]},
        tokens=103,
    ),
    "experts": Kind(
        "gpt_oss", {"target_parameters": ["down_proj"], "modules_to_save": ["lm_head"]}
    ),
}


@pytest.mark.framework
@pytest.mark.xdist_group("transformers")
@pytest.mark.parametrize("kind", JUDGED)
def test_peft_judges(tmp_path, kind):
    run = fine_tune(tmp_path, JUDGED[kind], ["whole", "trainer"])
    for source in ("whole", "trainer"):
        fold(run, source, folded := tmp_path / f"folded-{source}")
        run.assert_folded(folded)
        reshard.merge(tmp_path / source, alone := tmp_path / f"alone-{source}", lora="adapter")
        run.assert_adapter(alone)


@pytest.mark.framework
@pytest.mark.xdist_group("transformers")
def test_each_setting_of_peft_is_sorted():
    import peft

    sorted_keys = {key for keys in known("settings").values() for key in keys}
    assert peft.LoraConfig().to_dict().keys() <= sorted_keys


def write(folder, tensors, file="model.safetensors", **jsons):
    folder.mkdir(exist_ok=True)
    save_file({name: own.contiguous() for name, own in tensors.items()}, folder / file)
    for name, values in jsons.items():
        (folder / f"{name}.json").write_text(json.dumps(values))
    return folder


def pair(module, rows, columns, rank=2):
    """Sums of their products are exact in float32."""
    shapes = {"A": (rank, columns), "B": (rows, rank)}
    return {f"{module}.lora_{s}.weight": torch.randint(-99, 99, shapes[s]) / 64 for s in shapes}


def delta(parts, module):
    return 3 * parts[f"{module}.lora_B.weight"] @ parts[f"{module}.lora_A.weight"]


@pytest.fixture
def job(tmp_path):
    """Writes an adapter with a factor of 3 and its base, and gives the command that folds them."""

    def make(parts, base, config=None, **settings):
        settings = {"peft_type": "LORA", "r": 2, "lora_alpha": 6} | settings
        parts = {ROOT + name: own for name, own in parts.items()}
        write(tmp_path / "lora", parts, "adapter_model.safetensors", adapter_config=settings)
        write(tmp_path / "base", base, **({"config": config} if config else {}))
        return "merge", tmp_path / "lora", tmp_path / "out", "--base", tmp_path / "base"

    return make


def test_all_of_an_adapter_alone_is_kept(cli, job, tmp_path):
    others = ("score.weight", "embed_tokens.weight", "unfrozen.weight")
    parts = {name: torch.randn(4, 4) for name in others} | {"w.base_layer.bias": torch.rand(4)}
    job(pair("w", 4, 4) | parts, {}, task_type="SEQ_CLS")
    assert not reshard.merge(tmp_path / "lora", tmp_path / "out", lora="adapter").dropped
    assert_same(*(tmp_path / side / "adapter_model.safetensors" for side in ("out", "lora")))


def test_added_tokens_show_by_the_bases_config(cli, tmp_path):
    model = pair("w", 4, 4) | {
        "w.base_layer.weight": torch.rand(4, 4),
        "wte.weight": torch.rand(9, 4),
    }
    settings = {"r": 2, "lora_alpha": 6, "base_model_name_or_path": "org/model"}
    config = {"model_type": "own", "vocab_size": 9}
    run = write(tmp_path / "run", model, adapter_config=settings, config=config)
    base = write(tmp_path / "base", {}, config=config | {"vocab_size": 7})
    command = ("merge", run, tmp_path / "out", "--lora", "adapter", "--overwrite")
    assert "If the run added tokens, pass that model's --config" in cli(*command).stdout
    assert "added tokens" not in cli(*command, "--config", base / "config.json").stdout
    assert ROOT + "wte.weight" in stored(tmp_path / "out/adapter_model.safetensors")


def test_a_weight_with_optimizer_state_was_trained(tmp_path):
    model = pair("w", 4, 4) | {n: torch.randn(4, 4) for n in ("w.base_layer.weight", "a.weight")}
    model = {ROOT + name: own for name, own in (model | {"norm.weight": torch.rand(4)}).items()}
    trained = [name for name in model if "lora" in name or "norm" in name]
    state = {name: {"exp_avg": torch.zeros_like(model[name])} for name in trained}
    torch.save({"model": model, "optimizer": {"state": state}}, tmp_path / "run.pt")
    (tmp_path / "adapter_config.json").write_text('{"r": 2, "lora_alpha": 6}')
    reshard.merge(tmp_path / "run.pt", tmp_path / "out", lora="adapter")
    assert_same(tmp_path / "out/adapter_model.safetensors", {n: model[n] for n in trained})


@pytest.mark.parametrize(
    ("wrong", "words", "right"),
    [
        ({"use_future": True}, "sets use_future", {"use_future": False}),
        ({"mode": "new", "peft_version": "0.23.0"}, "sets mode", {"mode": None}),
        ({"target_modules": ["v"]}, "does not target", {"target_modules": "[vw]"}),
        ({"exclude_modules": "w|v"}, "does not target", {"exclude_modules": ["v"]}),
        ({"use_dora": True}, "lacks DoRA's", {"use_dora": False}),
        ({"rank_pattern": {"w": 3}}, "the rank 3", {"rank_pattern": {"x.w": 3, "ww": 3}}),
        ({"alpha_pattern": {"(": 1}}, "bad pattern", {"alpha_pattern": None}),
        ({"init_lora_weights": "pissa_niter_4"}, "PiSSA", {"init_lora_weights": True}),
        ({"init_lora_weights": "novel"}, "may change", {"init_lora_weights": "gaussian"}),
        ({"modules_to_save": ["norm"]}, "lacks those trained", {"modules_to_save": ["orm"]}),
        ({"modules_to_save": "norm"}, "list of names", {"modules_to_save": []}),
        ({"trainable_token_indices": [1]}, "trained rows", {"trainable_token_indices": None}),
    ],
)
def test_settings_that_do_not_fit(cli, job, tmp_path, wrong, words, right):
    parts, base = pair("w", 4, 6), {"w.weight": torch.randn(4, 6), "norm.weight": torch.rand(4)}
    command = job(parts, base, **wrong)
    assert words in cli(*command, status=1).stderr
    edit_settings(tmp_path / "lora", **right)
    cli(*command)
    base["w.weight"] += delta(parts, "w")
    torch.testing.assert_close(stored(tmp_path / "out"), base)


def test_a_remark_in_the_settings_is_passed_over(cli, job, tmp_path):
    parts, base = pair("w", 4, 6), {"w.weight": torch.randn(4, 6)}
    command = job(parts, base, dataset="alpaca", model_type="llama", peft_version="0.22.0")
    assert "Passing over dataset in" in cli(*command).stderr
    assert_same(tmp_path / "out", {"w.weight": base["w.weight"] + delta(parts, "w")})


def test_a_lora_on_a_tied_head_leaves_the_embedding(cli, job, tmp_path):
    parts, embedding = pair("lm_head", 6, 4), torch.randn(6, 4)
    config = {"model_type": "own", "tie_word_embeddings": True}
    base = {"embed_tokens.weight": embedding, "lm_head.weight": embedding.clone()}
    said = cli(*job(parts, base, config)).stdout
    assert "now untied" in said and "The LoRA of lm_head stays out" in said
    assert_same(tmp_path / "out", base | {"lm_head.weight": embedding + delta(parts, "lm_head")})


def test_matrices_that_peft_would_pass_over(cli, job, tmp_path):
    parts = pair("h.0.w", 4, 6) | pair("h.1.w", 4, 6)
    base = {f"h.{layer}.w.weight": torch.randn(4, 6) for layer in range(2)}
    command = job(parts, base, target_modules=["w"], layers_to_transform=0)
    assert "--exclude '*h.1.w.lora_*'" in cli(*command, status=1).stderr
    cli(*command, "--exclude", "*h.1.w.lora_*")
    base["h.0.w.weight"] += delta(parts, "h.0.w")
    assert_same(tmp_path / "out", base)


def test_biases_that_an_old_peft_did_not_save(cli, job, tmp_path):
    parts, base = pair("w", 4, 6), {"w.weight": torch.randn(4, 6), "w.bias": torch.rand(4)}
    assert "lacks the trained w.bias" in cli(*job(parts, base, bias="lora_only")).stderr
    parts["w.base_layer.bias"] = torch.rand(4)
    assert not cli(*job(parts, base, bias="lora_only"), "--overwrite").stderr
    assert torch.equal(stored(tmp_path / "out")["w.bias"], parts["w.base_layer.bias"])


def test_an_alpha_of_zero_is_doubted(cli, job, tmp_path):
    parts, base = pair("w", 4, 6), {"w.weight": torch.randn(4, 6)}
    command = job(parts, base, lora_alpha=0)
    assert "change nothing" in cli(*command).stderr
    edit_settings(tmp_path / "lora", lora_alpha=6)
    assert not cli(*command, "--overwrite").stderr
    expected = base["w.weight"] + delta(parts, "w")
    torch.testing.assert_close(stored(tmp_path / "out")["w.weight"], expected)


@pytest.mark.parametrize(
    ("extra", "words"),
    [
        ({"w.lora_E": torch.ones(2, 1)}, "another peft method"),
        ({"w.lora_magnitude_vector": torch.ones(4)}, "does not set use_dora"),
        ({"w.lora_B.bias": torch.ones(4)}, "has a bias"),
        ({"norm.weight": torch.ones(5)}, "[5]"),
        ({"w.lora_B.weight": torch.ones(8)}, "lacks its matrix"),
        ({"w.token_adapter.trainable_tokens_delta": torch.ones(1, 6)}, "never guessed"),
        (pair("w", 5, 6), "makes [5, 6]"),
        (pair("v", 4, 6), "v."),
    ],
)
def test_weights_that_do_not_fit(cli, job, extra, words):
    base = {"w.weight": torch.randn(4, 6), "norm.weight": torch.rand(4)}
    assert words in cli(*job(pair("w", 4, 6) | extra, base), status=1).stderr


def test_new_tokens_need_rows_in_the_head_too(cli, job, tmp_path):
    base = {"w.weight": torch.randn(4, 4)}
    base |= {name: torch.randn(6, 4) for name in ("embed_tokens.weight", "lm_head.weight")}
    parts = pair("w", 4, 4) | {"embed_tokens.weight": torch.randn(8, 4)}
    config = {"model_type": "own", "text_config": {"vocab_size": 6}}
    assert "save_embedding_layers" in cli(*job(parts, base, config), status=1).stderr
    cli(*job(parts | {"lm_head.weight": torch.randn(8, 4)}, base, config))
    assert stored(tmp_path / "out")["lm_head.weight"].shape == (8, 4)
    assert json.loads((tmp_path / "out/config.json").read_text())["text_config"]["vocab_size"] == 8


def test_square_experts_go_by_the_release(cli, job, tmp_path):
    parts, base = pair("experts", 4, 4, rank=6), {"experts.down": torch.randn(3, 4, 4)}
    command = job(parts, base, target_parameters=["down"], peft_version="0.18.2.dev0@abc")
    assert "Set peft_version" in cli(*command, status=1).stderr
    edit_settings(tmp_path / "lora", peft_version="0.22.0")
    assert "only the model's code" in cli(*command, status=1).stderr
    edit_settings(tmp_path / "lora", peft_version="0.18.1")
    cli(*command)
    a, b = parts.values()
    added = 3 * torch.einsum("ore,eri->eio", b.view(4, 2, 3), a.view(3, 2, 4))
    torch.testing.assert_close(
        stored(tmp_path / "out")["experts.down"], base["experts.down"] + added
    )


def details(layout):
    return {"unsloth_fused_expert_lora": {"parameters": {"down_proj": {"lora_B_layout": layout}}}}


@pytest.mark.parametrize(
    ("record", "shape_of_b", "is_grouped"),
    [
        ({"lora_B_layout": "grouped_by_expert"}, (4, 6), True),
        ({"lora_B_layout": "rank_major"} | details("rank_major"), (4, 6), False),
        (details("grouped_by_expert"), (4, 3, 2), True),
        ({"auto_mapping": {"unsloth_fixed": True} | details("rank_major")}, (4, 6), False),
    ],
)
def test_unsloths_experts_go_by_its_record(cli, job, tmp_path, record, shape_of_b, is_grouped):
    parts, base = pair("experts", 4, 5, rank=6), {"experts.down_proj": torch.randn(3, 4, 5)}
    a, b = parts.values()
    parts["experts.lora_B.weight"] = b.view(shape_of_b)
    mark = {"unsloth_fixed": True}
    command = job(parts, base, target_parameters=["down_proj"], auto_mapping=mark)
    assert 'Set "lora_B_layout"' in cli(*command, status=1).stderr
    edit_settings(tmp_path / "lora", **record)
    assert not cli(*command).stderr
    columns = [b[:, 2 * at : 2 * at + 2] if is_grouped else b[:, at::3] for at in range(3)]
    added = 3 * torch.stack(columns) @ a.view(3, 2, 5)
    assert_same(tmp_path / "out", {"experts.down_proj": base["experts.down_proj"] + added})


def test_the_order_of_parameters_is_never_guessed(cli, job):
    parts = pair("experts", 4, 5, rank=6) | pair("experts.base_layer", 5, 4, rank=6)
    base = {"experts.up": torch.randn(3, 4, 5), "experts.down": torch.randn(3, 5, 4)}
    command = job(parts, base, target_parameters=["up", "down"])
    assert "more than one order" in cli(*command, status=1).stderr


@pytest.mark.parametrize(
    ("shape", "is_transposed"), [((2500, 1100), True), ((40, 17000), True), ((40, 17000), False)]
)
def test_dora_has_whole_rows_and_columns_across_tiles(cli, job, tmp_path, shape, is_transposed):
    outputs, inputs = shape[::-1] if is_transposed else shape
    weight, parts, lengths = (
        torch.randn(outputs, inputs),
        pair("w", outputs, inputs),
        torch.rand(outputs),
    )
    parts["w.lora_magnitude_vector"] = lengths
    cli(*job(parts, {"w.weight": weight.T if is_transposed else weight}, use_dora=True))
    expected = torch.nn.functional.normalize(weight + delta(parts, "w")) * lengths[:, None]
    folded = stored(tmp_path / "out")["w.weight"]
    torch.testing.assert_close(
        folded.T if is_transposed else folded, expected, atol=1e-7, rtol=1e-5
    )


def test_the_bytes_do_not_depend_on_the_threads_of_openblas(job, tmp_path):
    parts = {name: own / 7 for name, own in pair("w", 300, 1100, rank=64).items()}
    command = job(parts, {"w.weight": torch.randn(300, 1100)}, r=64)
    results = []
    for threads in ("1", "2"):
        arguments = [sys.executable, "-m", "reshard", *command, "--overwrite", "--workers", threads]
        subprocess.run(arguments, check=True, env=os.environ | {"OPENBLAS_NUM_THREADS": threads})
        results.append({name: own.clone() for name, own in stored(tmp_path / "out").items()})
    assert_same(*results)


def test_a_trained_copy_takes_the_bases_dtype_and_is_rounded_once(cli, job, tmp_path):
    base = {name: torch.randn(4, 4).bfloat16() for name in ("w.weight", "head.weight")}
    parts = pair("w", 4, 4) | {"head.weight": torch.randn(4, 4)}
    command = job(parts, base, modules_to_save=["head"])
    exact = {"w.weight": base["w.weight"] + delta(parts, "w"), "head.weight": parts["head.weight"]}
    for dtype, options in ((torch.bfloat16, ()), (torch.float16, ("--dtype", "fp16"))):
        cli(*command, "--overwrite", *options)
        assert_same(tmp_path / "out", {name: own.to(dtype) for name, own in exact.items()})


@pytest.mark.parametrize("dtype", ["fp16", "fp32"])
def test_a_folded_weight_is_fused_with_a_stored_one(tmp_path, dtype):
    source = checkpoint("dcp-lora")
    reshard.merge(source, tmp_path / "apart", lora="fold", dtype=dtype)
    reshard.merge(tmp_path / "apart", tmp_path / "two.safetensors", names="megatron")
    reshard.merge(source, tmp_path / "one.safetensors", lora="fold", dtype=dtype, names="megatron")
    assert_same(tmp_path / "one.safetensors", tmp_path / "two.safetensors")


@pytest.mark.framework
@pytest.mark.xdist_group("transformers")
def test_what_the_model_keeps_in_float32_is_not_cast(tmp_path):
    run = fine_tune(tmp_path, Kind("t5", {"target_modules": ["wo", "wi"]}), ["whole"])
    name = "encoder.block.0.layer.1.DenseReluDense.wo.weight"
    for source in ("whole", "saved"):
        fold(run, source, tmp_path / f"from-{source}", dtype="fp16")
        folded = stored(tmp_path / f"from-{source}")
        torch.testing.assert_close(folded[name], run.merged[name], atol=1e-6, rtol=0)
        assert folded[name.replace("wo", "wi")].dtype == torch.float16
