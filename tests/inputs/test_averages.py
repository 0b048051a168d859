"""`reshard average`, against torch's arithmetic in float64."""

import json
import shutil
from fractions import Fraction

import pytest
import torch
from safetensors.torch import save_file

import reshard
from tests.support import corpus, dcp
from tests.support.bases import tuned
from tests.support.models import build, loaded, logits_of
from tests.support.tensors import assert_same, stored, tree_of


def random_tensors(seed, dtype=torch.bfloat16, shapes=((37, 29), (5,), (), (0, 3), (2, 3, 4))):
    random = torch.Generator().manual_seed(seed)
    return {f"w{n}": torch.randn(s, generator=random).to(dtype) for n, s in enumerate(shapes)}


def written(folder, *models):
    paths = [folder / f"{n}.safetensors" for n in range(len(models))]
    for path, tensors in zip(paths, models, strict=True):
        save_file(tensors, path)
    return paths


def rounded(values, dtype):
    """Round float64 once. torch goes through float32, so that step here rounds to odd."""
    if dtype.itemsize > 2:
        return values.to(dtype)
    narrow = values.float()
    bits = narrow.view(torch.int32) - (narrow.abs() > values.abs()).int()
    return (bits | (narrow != values).int()).view(torch.float32).to(dtype)


def mean_of(models, dtype, weights=None):
    weights = weights or [1] * len(models)
    return {
        name: rounded(
            sum(w * m[name].double() for w, m in zip(weights, models, strict=True)) / sum(weights),
            dtype,
        )
        for name in models[0]
    }


def step(folder, seed, family="llama", dtype=torch.float32, **changes):
    model, random = build(family, **changes), torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for weight in model.parameters():
            weight += torch.randn(weight.shape, generator=random) / 50
    model.to(dtype).save_pretrained(folder / f"step-{seed}")
    return folder / f"step-{seed}"


@pytest.mark.parametrize("weights", [None, [1, 1, 2], [7, 0, 3], [1, 12345, 100_000]])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_the_mean_is_rounded_once(tmp_path, dtype, weights):
    models = [random_tensors(seed, dtype) for seed in range(3)]
    reshard.average(written(tmp_path, *models), tmp_path / "out", weights=weights)
    assert_same(tmp_path / "out", mean_of(models, dtype, weights))


@pytest.mark.parametrize(
    ("dtypes", "asked", "expected"),
    [
        ((torch.bfloat16, torch.bfloat16, torch.bfloat16), "fp32", torch.float32),
        ((torch.float32, torch.float32, torch.float32), "bf16", torch.bfloat16),
        ((torch.float32, torch.bfloat16, torch.bfloat16), "fp16", torch.float16),
        ((torch.float32, torch.float16, torch.bfloat16), None, torch.float32),
        ((torch.float16, torch.float16, torch.bfloat16), None, torch.float32),
        ((torch.float64, torch.float32, torch.float32), None, torch.float64),
    ],
)
def test_the_mean_goes_straight_to_its_dtype(tmp_path, dtypes, asked, expected):
    models = [random_tensors(seed, dtype) for seed, dtype in enumerate(dtypes)]
    report = reshard.average(written(tmp_path, *models), tmp_path / "out", dtype=asked)
    assert_same(tmp_path / "out", mean_of(models, expected))
    assert any("widest" in note for note in report.notes) == (asked is None)


def test_keep_dtype(tmp_path):
    models = [random_tensors(seed, torch.float32) for seed in range(2)]
    reshard.average(written(tmp_path, *models), tmp_path / "out", dtype="bf16", keep_dtype="w1")
    expected = mean_of(models, torch.bfloat16) | {"w1": mean_of(models, torch.float32)["w1"]}
    assert_same(tmp_path / "out", expected)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_the_mean_of_equal_values_is_that_value_even_at_the_ends_of_the_range(tmp_path, dtype):
    limits = torch.finfo(dtype)
    values = [limits.min, limits.max, limits.tiny, limits.tiny * limits.eps, -0.0, -torch.inf, 0.1]
    model = {"mask": torch.tensor(values, dtype=dtype)}
    reshard.average(written(tmp_path, *[model] * 3), tmp_path / "out", weights="1,5,11")
    assert_same(tmp_path / "out", model)


@pytest.mark.parametrize(
    "weights",
    [
        *("0.25,0.25,0.5", " 1, 1, 2", "1/4,1/4,1/2", (0.1, 0.1, 0.2), [Fraction(3), 3, 6]),
        torch.tensor([0.1, 0.1, 0.2]),
    ],
)
def test_weights_are_normalized(tmp_path, weights):
    models = [random_tensors(seed) for seed in range(3)]
    reshard.average(written(tmp_path, *models), tmp_path / "out", weights=weights)
    assert_same(tmp_path / "out", mean_of(models, torch.bfloat16, [1, 1, 2]))


def test_a_source_that_counts_for_nothing_passes_on_no_nan(tmp_path):
    good, diverged = {"w": torch.ones(3)}, {"w": torch.full((3,), torch.nan)}
    reshard.average(written(tmp_path, good, diverged), tmp_path / "out", weights=[1, 0])
    assert_same(tmp_path / "out", good)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--weights 1,2,3", "has 3 for 2"),
        ("--weights 1,-1", "not '-1'"),
        ("--weights 1,nan", "not 'nan'"),
        ("--weights 1,", "not ''"),
        ("--weights 1,1/0", "not '1/0'"),
        ("--weights 0,0", "all 0"),
        ("--state all", "no optimizer state"),
    ],
)
def test_wrong_usage(cli, tmp_path, options, message):
    sources = written(tmp_path, random_tensors(0), random_tensors(1))
    assert message in cli("average", *sources, tmp_path / "out", *options.split(), status=2).stderr


@pytest.mark.parametrize("sources", [[], "a-path", None])
def test_the_sources_are_a_list(tmp_path, sources):
    with pytest.raises(reshard.UsageError, match="list of one or more"):
        reshard.average(sources, tmp_path / "out")


def test_integers_come_from_the_last_source(tmp_path):
    models = [
        {"w": torch.tensor([float(n)]), "seen": torch.tensor(n), "mask": torch.tensor([n == 4])}
        for n in (2, 4)
    ]
    report = reshard.average(written(tmp_path, *models), tmp_path / "out", weights=[1, 1])
    assert_same(tmp_path / "out", models[1] | {"w": torch.tensor([3.0])})
    assert any("taken from" in note and "seen" in note for note in report.notes)


@pytest.mark.parametrize(
    ("other", "message"),
    [
        ({"v": torch.ones(2), "head": torch.ones(1)}, "1.safetensors has head"),
        ({}, "0.safetensors has v"),
        ({"v": torch.ones(3)}, "v is [2] in"),
        ({"v": torch.ones(2, dtype=torch.int64)}, "v is float32 in"),
    ],
)
def test_sources_that_differ_are_refused_until_the_difference_is_left_out(
    cli, tmp_path, other, message
):
    first = {"w": torch.zeros(2), "v": torch.ones(2)}
    job = "average", *written(tmp_path, first, {"w": torch.ones(2), **other}), tmp_path / "out"
    assert message in cli(*job, status=1).stderr
    assert not (tmp_path / "out").exists()
    cli(*job, "--exclude", "[vh]*")
    assert_same(tmp_path / "out", {"w": torch.full((2,), 0.5)})
    assert "matches nothing" in cli(*job, "--overwrite", "--exclude", "x", status=1).stderr


def test_complex_tensors_pass_only_if_they_are_the_same(cli, tmp_path):
    models = [{"w": torch.ones(1), "turns": torch.tensor([1j * n])} for n in (1, 1, 2)]
    sources = written(tmp_path, *models)
    cli("average", *sources[:2], tmp_path / "same")
    assert_same(tmp_path / "same", models[0])
    assert "turns differs" in cli("average", *sources, tmp_path / "out", status=1).stderr


def test_quantized_sources_need_dequantizing(cli, tmp_path):
    plain = {"a.weight": torch.full((2, 2), 2.0, dtype=torch.bfloat16)}
    codes = torch.full((2, 2), 3.0).to(torch.float8_e4m3fn)
    quantized = {"a.weight": codes, "a.weight_scale": torch.tensor(2.0)}
    job = "average", *written(tmp_path, plain, quantized), tmp_path / "out"
    assert "--dequantize" in cli(*job, status=1).stderr
    assert not cli(*job, "--dequantize").stderr
    assert_same(tmp_path / "out", {"a.weight": 2 * plain["a.weight"]})


@pytest.mark.parametrize(
    ("family", "changes"), [("llama", {"tie_word_embeddings": True}), ("qwen3_moe", {})]
)
def test_formats_and_layouts_may_differ(cli, tmp_path, family, changes):
    steps = [step(tmp_path, seed, family, **changes) for seed in range(4)]
    (steps[1] / "tokenizer_config.json").write_text("{}")
    reshard.convert(steps[0], tmp_path / "megatron", to="megatron-legacy", tp=2, pp=2)
    reshard.convert(steps[2], tmp_path / "zero", to="deepspeed-universal", state="model")
    (tmp_path / "zero/config.json").unlink()
    live = dcp.save({"model": loaded(steps[3]).state_dict()}, tmp_path / "live")
    sources = tmp_path / "megatron", steps[1], tmp_path / "zero", live
    cli("average", *sources, tmp_path / "out", "--weights", "1,2,3,4", "--verify")
    assert_same(tmp_path / "out", mean_of(list(map(stored, steps)), torch.float32, [1, 2, 3, 4]))
    assert (tmp_path / "out/tokenizer_config.json").exists()
    assert logits_of(loaded(tmp_path / "out")).isfinite().all()


@pytest.mark.parametrize(
    "case", corpus.sweep(corpus.cases("dcp", "deepspeed", "megatron", "paddle", "verl", "hf"))
)
def test_a_real_checkpoint_counts_as_what_merge_makes_of_it(cli, tmp_path, case):
    source, options = corpus.checkpoint(case), ["--names", "keep"]
    if case.startswith("megatron"):
        options = ["--config", corpus.CORPUS / case / "config.json"]
    cli("merge", source, tmp_path / "merged", *options)
    cli("average", tmp_path / "merged", source, tmp_path / "out", *options)
    assert_same(tmp_path / "out", tmp_path / "merged")


def test_the_config_comes_from_the_last_source_and_differences_are_told(tmp_path):
    steps = [step(tmp_path, n, rms_norm_eps=eps) for n, eps in enumerate((1e-5, 1e-6))]
    report = reshard.average(steps, tmp_path / "out")
    assert json.loads((tmp_path / "out/config.json").read_text())["rms_norm_eps"] == 1e-6
    [warning] = report.warnings
    assert "step-0 has rms_norm_eps=1e-05" in warning


def test_a_source_that_is_named_twice_is_told(tmp_path):
    [path] = written(tmp_path, random_tensors(0))
    (tmp_path / "latest.safetensors").symlink_to(path)
    report = reshard.average([path, tmp_path / "latest.safetensors"], tmp_path / "out")
    assert "more than once" in report.warnings[0]


@pytest.mark.parametrize("victim", range(3))
def test_no_source_is_overwritten(cli, tmp_path, victim):
    first = step(tmp_path, 0)
    steps = [first, *(shutil.copytree(first, tmp_path / name) for name in "bc")]
    before = tree_of(tmp_path)
    result = cli("average", *steps, steps[victim], "--overwrite", status=1)
    assert "part of the source" in result.stderr
    assert tree_of(tmp_path) == before


def test_the_bytes_do_not_depend_on_memory_or_workers(tmp_path):
    models = [random_tensors(seed, shapes=[(700, 401)]) for seed in range(3)]
    sources = written(tmp_path, *models)
    for number, options in enumerate([{}, {"max_memory": "64KiB", "workers": 3}]):
        reshard.average(sources, tmp_path / f"out{number}", **options)
        assert_same(tmp_path / f"out{number}", mean_of(models, torch.bfloat16))


def test_uneven_shares_are_told_as_decimals(tmp_path):
    sources = written(tmp_path, random_tensors(0), random_tensors(1))
    report = reshard.average(sources, tmp_path / "out", weights=[0.9**7, 1])
    assert f"Averaging 0.324 of {sources[0]}, 0.676 of {sources[1]}" in report.notes


@pytest.mark.parametrize("inner", ["", "actor"])
@pytest.mark.parametrize("suffix", ["", ".safetensors"])
def test_a_forgotten_destination_does_not_cost_the_last_source(cli, tmp_path, inner, suffix):
    models, steps = [random_tensors(seed) for seed in range(3)], []
    for number, model in enumerate(models):
        folder = tmp_path / f"global_step_{number}"
        (folder / inner).mkdir(parents=True)
        save_file(model, folder / inner / "model.safetensors")
        steps.append(folder / inner / "model.safetensors" if suffix else folder)
    before = tree_of(tmp_path)
    assert "if it is a source, add one" in cli("average", *steps, status=1).stderr
    assert tree_of(tmp_path) == before
    cli("average", *steps, tmp_path / "out")
    assert_same(tmp_path / "out", mean_of(models, torch.bfloat16))
    assert "pass --overwrite" in cli("average", *steps[1:], tmp_path / "out", status=1).stderr
    cli("average", *steps[1:], tmp_path / "out", "--overwrite")
    assert_same(tmp_path / "out", mean_of(models[1:], torch.bfloat16))


def test_a_tensor_beside_the_model_is_averaged_on_request(cli, tmp_path):
    sources = [tmp_path / f"{n}.pt" for n in range(2)]
    for number, path in enumerate(sources):
        torch.save({"model": random_tensors(0), "log_scale": torch.full((2,), 3.0 * number)}, path)
    assert "names only them in --include" in cli("average", *sources, tmp_path / "out").stderr
    cli("average", *sources, tmp_path / "beside.safetensors", "--include", "log_scale")
    assert_same(tmp_path / "beside.safetensors", {"log_scale": torch.full((2,), 1.5)})


def test_a_sub_model_that_is_only_copied_is_warned_of(cli, tmp_path):
    steps, heads = [step(tmp_path, n) for n in range(2)], [random_tensors(n) for n in range(2)]
    name = "2_Dense/model.safetensors"
    for folder, head in zip(steps, heads, strict=True):
        (folder / "2_Dense").mkdir()
        (folder / "modules.json").write_text(json.dumps([{"path": ""}, {"path": "2_Dense"}]))
        save_file(head, folder / name)
    assert f"not averaged: {name}" in cli("average", *steps, tmp_path / "out").stderr
    paths = (folder / name for folder in (*steps, tmp_path / "out"))
    cli("average", *paths, "--names", "keep", "--overwrite")
    assert_same(tmp_path / "out" / name, mean_of(heads, torch.bfloat16))


def test_only_one_source_may_have_been_wrapped(tmp_path):
    models = [random_tensors(seed) for seed in range(2)]
    wrapped = {f"module.{name}": tensor for name, tensor in models[1].items()}
    report = reshard.average(written(tmp_path, models[0], wrapped), tmp_path / "out")
    assert_same(tmp_path / "out", mean_of(models, torch.bfloat16))
    assert any("wrapper's prefix" in note for note in report.notes)


def test_nested_settings_are_compared_too(tmp_path):
    thetas = [{"rope_type": "default", "rope_theta": theta} for theta in (1e4, 5e5)]
    steps = [step(tmp_path, n, rope_parameters=own) for n, own in enumerate(thetas)]
    [warning] = reshard.average(steps, tmp_path / "out").warnings
    assert "step-0 has rope_parameters.rope_theta=10000.0," in warning


def test_a_setting_that_explains_other_names_is_told(cli, tmp_path):
    steps = [step(tmp_path, n, tie_word_embeddings=not n) for n in range(2)]
    error = cli("average", *steps, tmp_path / "out", status=1).stderr
    assert "has lm_head.weight" in error
    assert "step-0 has tie_word_embeddings=True" in error


def test_adapters_of_two_formats_are_averaged_with_lora(cli, tmp_path):
    kinds = "full-lora", "plain-lora"
    sources = [corpus.CORPUS / "trainer" / kind / "checkpoint-2" for kind in kinds]
    assert "from --base or --lora" in cli("average", *sources, tmp_path / "out", status=1).stderr
    cli("average", *sources, tmp_path / "out", "--lora", "adapter")
    models = []
    for kind, source in zip(kinds, sources, strict=True):
        reshard.merge(source, tmp_path / kind, lora="adapter")
        models.append(stored(tmp_path / kind / "adapter_model.safetensors"))
    assert_same(tmp_path / "out/adapter_model.safetensors", mean_of(models, torch.float32))


@pytest.mark.parametrize("is_whole", [False, True])
def test_a_plain_model_is_averaged_with_a_folded_one(tmp_path, is_whole):
    base, source = step(tmp_path, 0), tmp_path / "adapter"
    model = tuned(loaded(base), source)
    (source / "chat_template.jinja").write_text("the adapter's")
    options = {"base": base}
    if is_whole:
        torch.save(model.state_dict(), source := source / "whole.pt")
        options = {"lora": "fold"}
    reshard.average([base, source], tmp_path / "out", weights=[1, 3], **options)
    expected = mean_of([stored(base), model.merge_and_unload().state_dict()], torch.float32, [1, 3])
    torch.testing.assert_close(loaded(tmp_path / "out").state_dict(), expected, atol=1e-6, rtol=0)
    assert is_whole or (tmp_path / "out/chat_template.jinja").read_text() == "the adapter's"


@pytest.mark.parametrize("plain", [0, 1])
def test_many_transposed_sources_are_each_read_once(tmp_path, plain):
    models = [random_tensors(seed, shapes=[(1600, 1400), (2, 600, 500)]) for seed in range(2)]
    torch.save(models[0], tmp_path / "rows.pt")
    torch.save({n: own.mT.contiguous().mT for n, own in models[1].items()}, tmp_path / "columns.pt")
    sources = [tmp_path / "rows.pt"] * plain + [tmp_path / "columns.pt"] * (12 - plain)
    report = reshard.average(sources, tmp_path / "out", max_memory="32MiB", workers=1)
    assert_same(tmp_path / "out", mean_of(models, torch.bfloat16, [plain, 12 - plain]))
    assert report.bytes_read < (12.1 + 4 * plain) * report.bytes_written


def test_a_difference_is_told_by_the_name_that_a_glob_must_match(cli, tmp_path):
    source = step(tmp_path, 0, tie_word_embeddings=False)
    reshard.convert(source, tmp_path / "megatron", to="megatron-legacy")
    job = "average", source, tmp_path / "megatron", tmp_path / "out", "--exclude", "lm_head.*"
    assert "lm_head.weight (from output_layer.weight)" in cli(*job, status=1).stderr
    cli(*job, "--exclude", "output_layer.weight")
    assert stored(tmp_path / "out").keys() == stored(source).keys() - {"lm_head.weight"}


def test_sources_that_stay_in_two_frameworks_packings_are_warned_of(cli, tmp_path):
    source, name = step(tmp_path, 0, "qwen3_moe"), "model.layers.0.self_attn.o_proj.weight"
    reshard.convert(source, tmp_path / "paddle", to="paddle")
    job = "average", source, tmp_path / "paddle", tmp_path / "out.safetensors", "--overwrite"
    assert "--names hf gives the same" in cli(*job, "--names", "keep", status=1).stderr
    assert "transposed" in cli(*job, "--names", "keep", "--include", "model.norm.*").stderr
    assert "transposed" not in cli(*job, "--names", "hf").stderr
    assert torch.equal(stored(tmp_path / "out.safetensors")[name], stored(source)[name])
