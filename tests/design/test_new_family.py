"""A new family takes one TOML file: this one adds a hybrid of Mamba-like and attention layers."""

import json
import shutil
from argparse import Namespace
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

from tests.support.processes import python
from tests.support.tensors import assert_same

FILE = Path(__file__).with_name("families") / "toy_hybrid.toml"
PATTERN = "M**M"
HIDDEN, WIDTH, VOCAB, HEAD, HEADS, KV_HEADS = 16, 24, 200, 4, 8, 4
MAMBA_HEADS, INNER, STATE = 4, 20, 6
IN_PROJ, CONV = (INNER, INNER, STATE, STATE, MAMBA_HEADS), (INNER, STATE, STATE)
SETTINGS = {
    "hidden_size": HIDDEN,
    "intermediate_size": WIDTH,
    "num_hidden_layers": len(PATTERN),
    "num_attention_heads": HEADS,
    "num_key_value_heads": KV_HEADS,
    "head_dim": HEAD,
    "vocab_size": VOCAB,
    "tie_word_embeddings": True,
    "layer_pattern": PATTERN,
    "mamba_heads": MAMBA_HEADS,
    "mamba_head_dim": 5,
    "n_groups": 2,
    "state_size": 3,
    "conv_kernel": 4,
}
SHAPES = {
    "M": {
        "input_layernorm.weight": [HIDDEN],
        "mixer.in_proj.weight": [sum(IN_PROJ), HIDDEN],
        "mixer.conv1d.weight": [sum(CONV), 1, 4],
        "mixer.conv1d.bias": [sum(CONV)],
        "mixer.A_log": [MAMBA_HEADS],
        "mixer.norm.weight": [INNER],
        "mixer.out_proj.weight": [HIDDEN, INNER],
        "mixer.out_proj.bias": [HIDDEN],
    },
    "*": {
        "input_layernorm.weight": [HIDDEN],
        "self_attn.q_proj.weight": [HEADS * HEAD, HIDDEN],
        "self_attn.k_proj.weight": [KV_HEADS * HEAD, HIDDEN],
        "self_attn.v_proj.weight": [KV_HEADS * HEAD, HIDDEN],
        "self_attn.o_proj.weight": [HIDDEN, HEADS * HEAD],
        "post_self_attn_layernorm.weight": [HIDDEN],
        "post_attention_layernorm.weight": [HIDDEN],
        "mlp.gate_proj.weight": [WIDTH, HIDDEN],
        "mlp.up_proj.weight": [WIDTH, HIDDEN],
        "mlp.down_proj.weight": [HIDDEN, WIDTH],
    },
}
TO_RANKS = "--to", "megatron-legacy", "--tp", 2, "--pp", 2


@pytest.fixture
def file(tmp_path):
    return Path(shutil.copy(FILE, tmp_path))


@pytest.fixture
def cli(cli, file):
    """Gives every command the family's file."""
    return lambda *arguments, **options: cli(*arguments, "--family", file, **options)


@pytest.fixture
def weights():
    shapes = {"model.embed_tokens.weight": [VOCAB, HIDDEN], "model.norm.weight": [HIDDEN]}
    for layer, kind in enumerate(PATTERN):
        shapes |= {f"model.layers.{layer}.{name}": shape for name, shape in SHAPES[kind].items()}
    generator = torch.Generator().manual_seed(0)
    return {name: torch.randn(shape, generator=generator) for name, shape in shapes.items()}


def save(folder, weights, **settings):
    folder.mkdir()
    config = {
        "architectures": ["ToyHybridForConditionalGeneration"],
        "model_type": "toy_hybrid",
        "hidden_size": 999,  # The language model's own settings win.
        "text_config": SETTINGS | settings,
    }
    (folder / "config.json").write_text(json.dumps(config))
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    return folder


@pytest.fixture
def model(tmp_path, weights):
    return save(tmp_path / "model", weights)


def layer_on_rank(kind, own, rank):
    """What one of two tensor-parallel ranks holds of a layer, under Megatron's names."""

    def half(tensor, axis=0):
        return tensor.chunk(2, axis)[rank]

    def halves(parts):
        return torch.cat([half(part) for part in parts])

    if kind == "M":
        return {
            "mixer.in_proj.layer_norm_weight": own["input_layernorm.weight"],
            "mixer.in_proj.weight": halves(own["mixer.in_proj.weight"].split(IN_PROJ)),
            "mixer.conv1d.weight": halves(own["mixer.conv1d.weight"].split(CONV)),
            "mixer.conv1d.bias": halves(own["mixer.conv1d.bias"].split(CONV)),
            "mixer.A_log": half(own["mixer.A_log"]),
            "mixer.norm.weight": half(own["mixer.norm.weight"]),
            "mixer.out_proj.weight": half(own["mixer.out_proj.weight"], 1),
            "mixer.out_proj.bias": own["mixer.out_proj.bias"],
        }
    groups = [own[f"self_attn.{x}_proj.weight"].reshape(KV_HEADS, -1, HIDDEN) for x in "qkv"]
    return {
        "self_attention.linear_qkv.layer_norm_weight": own["input_layernorm.weight"],
        "self_attention.linear_qkv.weight": half(torch.cat(groups, 1)).flatten(0, 1),
        "self_attention.linear_proj.weight": half(own["self_attn.o_proj.weight"], 1),
        "self_attention.linear_proj.post_layernorm.weight": own["post_self_attn_layernorm.weight"],
        "mlp.linear_fc1.layer_norm_weight": own["post_attention_layernorm.weight"],
        "mlp.linear_fc1.weight": halves([own["mlp.gate_proj.weight"], own["mlp.up_proj.weight"]]),
        "mlp.linear_fc2.weight": half(own["mlp.down_proj.weight"], 1),
    }


def assert_ranks(folder, weights):
    padded = torch.cat([weights["model.embed_tokens.weight"], torch.zeros(256 - VOCAB, HIDDEN)])
    for rank in range(2):
        vocabulary, norm = padded.chunk(2)[rank], weights["model.norm.weight"]
        stages = [
            {"embedding.word_embeddings.weight": vocabulary},
            {"output_layer.weight": vocabulary, "decoder.final_layernorm.weight": norm},
        ]
        for layer, kind in enumerate(PATTERN):
            own = {name: weights[f"model.layers.{layer}.{name}"] for name in SHAPES[kind]}
            for name, tensor in layer_on_rank(kind, own, rank).items():
                stages[layer // 2][f"decoder.layers.{layer % 2}.{name}"] = tensor
        for stage, expected in enumerate(stages):
            path = folder / f"release/mp_rank_{rank:02d}_{stage:03d}/model_optim_rng.pt"
            assert_same(dict(torch.load(path)["model"]), expected)


def test_each_rank_gets_its_slices_and_they_come_back(cli, model, weights, tmp_path):
    cli("convert", model, tmp_path / "ranks", *TO_RANKS)
    assert_ranks(tmp_path / "ranks", weights)
    cli("merge", tmp_path / "ranks", tmp_path / "back")
    assert_same(tmp_path / "back", weights)


def test_it_is_cut_alike_by_way_of_torch_dist(cli, model, weights, tmp_path):
    cli("convert", model, tmp_path / "dist", "--to", "megatron", "--tp", 2)
    cli("convert", tmp_path / "dist", tmp_path / "ranks", *TO_RANKS)
    assert_ranks(tmp_path / "ranks", weights)


def test_megatrons_args_give_its_config_and_so_its_cuts(cli, model, weights, tmp_path):
    ranks = tmp_path / "ranks"
    cli("convert", model, ranks, *TO_RANKS)
    for config in ranks.rglob("config.json"):
        config.unlink()
    args = Namespace(
        tensor_model_parallel_size=2,
        pipeline_model_parallel_size=2,
        num_layers=len(PATTERN),
        hidden_size=HIDDEN,
        ffn_hidden_size=WIDTH,
        num_attention_heads=HEADS,
        group_query_attention=True,
        num_query_groups=KV_HEADS,
        kv_channels=HEAD,
        vocab_size=VOCAB,
        max_position_embeddings=64,
        position_embedding_type="rope",
        rotary_base=10000,
        norm_epsilon=1e-5,
        untie_embeddings_and_output_weights=False,
        hybrid_override_pattern=PATTERN,
        mamba_num_heads=MAMBA_HEADS,
        mamba_head_dim=5,
        mamba_num_groups=2,
        mamba_state_dim=3,
    )
    for path in ranks.rglob("*.pt"):
        torch.save(torch.load(path) | {"args": args}, path)
    cli("merge", ranks, tmp_path / "back")
    assert_same(tmp_path / "back", weights)
    config = json.loads((tmp_path / "back/config.json").read_text())
    assert config["model_type"] == "toy_hybrid"
    assert SETTINGS.items() <= config["text_config"].items()


@pytest.mark.parametrize(
    "name",
    [
        "model.layers.3.mixer.A_log",
        "model.layers.0.input_layernorm.weight",
        "model.layers.2.post_self_attn_layernorm.weight",
    ],
)
def test_a_missing_tensor_is_named(cli, weights, tmp_path, name):
    del weights[name]
    model = save(tmp_path / "model", weights)
    said = cli("convert", model, tmp_path / "ranks", *TO_RANKS, status=1).stderr
    assert f"lacks {name}, which the Toy hybrid" in said


@pytest.mark.parametrize("kind", ["megatron-legacy", "dcp"])
def test_a_unit_is_never_cut(cli, model, tmp_path, kind):
    said = cli("convert", model, tmp_path / "ranks", "--to", kind, "--tp", 4, status=1).stderr
    assert "cannot share 2 groups of Mamba's state evenly. These sizes would work: 1, 2." in said


def test_the_kinds_of_layer_may_be_a_list(cli, weights, tmp_path):
    model = save(tmp_path / "model", weights, layer_pattern=list(PATTERN))
    cli("convert", model, tmp_path / "ranks", *TO_RANKS)
    assert_ranks(tmp_path / "ranks", weights)


@pytest.mark.parametrize("pattern", ["M*", "M*-M", None])
def test_a_layer_of_no_known_kind_is_refused(cli, weights, tmp_path, pattern):
    model = save(tmp_path / "model", weights, layer_pattern=pattern)
    said = cli("convert", model, tmp_path / "ranks", *TO_RANKS, status=1).stderr
    assert "by item('layer_pattern'), the kind of layer" in said
    assert "but each of the 4 layers must be one of M, *" in said


@pytest.mark.parametrize(
    ("old", "new", "complaint"),
    [
        (
            "settings_in",
            "setting_in",
            "setting_in: there is no key setting_in. Did you mean settings_in?",
        ),
        ("tp = 1", "cut = 1", "blocks.mamba.mixer_out.cut: there is no key cut."),
        ('title = "Toy hybrid"', "", "title is missing."),
        ('["mamba"]', '["mambo"]', "kinds.M: there is no block mambo. Did you mean mamba?"),
        ('A_log = "A_log"', 'A = "A_log"', "groups.mixer: there is no role A."),
        ('use = ["mixer"]', 'use = ["mix"]', "names.hf hf-in-memory: there is no group mix."),
        ("megatron-local", "nemo", "names.megatron nemo: there is no naming nemo."),
        ("{layer}", "{block}", "names.hf hf-in-memory: 'model.layers.{block}."),
        (
            'under = "mixer."',
            'order = "by_line"',
            "groups.mixer[0].order: there is no choice by_line.",
        ),
        (
            'under = "mixer."',
            'order = "by_rank"',
            "names.hf hf-in-memory: this naming has no order",
        ),
        ("* state_size", "*", "sizes.state is no expression"),
        ("* state_size", "* state_size.real", "sizes.state uses syntax"),
        ("* state_size", "* abs(3)", "sizes.state: there is no function abs here."),
        ("* state_size", "// 0", "sizes.state cannot be worked out"),
        ("* state_size", "* state", "sizes depend on themselves: state <- state."),
        ("tp = 1", 'tp = "1"', "blocks.mamba.mixer_out.tp must be an integer, not '1'."),
        ("tp = 1", "tp = 2", "blocks.mamba.mixer_out lacks the axis to cut."),
        ('["mamba"]', '"mamba"', "kinds.M must be a list, not 'mamba'."),
        ('"mamba_heads * mamba_head_dim"', "\"'wide'\"", "sizes.inner is 'wide', not a size."),
        ('["inner", 1,', '["inner", "[1]",', "blocks.mamba.conv_x.shape[1] is [1], not a size."),
        (
            '{ shape = ["inner"], tp = 0 }',
            "{ shape = [] }",
            "blocks.mamba.gated_norm lacks a shape",
        ),
        ("kind = ", "# ", "kind and kinds go together."),
        (
            "[kinds]",
            "[registered_before]\nq = 'q'\n[kinds]",
            "registered_before: there is no other",
        ),
        ('under = "mixer."', 'beside = "z_"', "names.hf hf-in-memory: there is no role z_."),
        ('under = "mixer."', "stacked = true", "names.hf hf-in-memory: 'model.layers.{layer}.in_"),
        ('"mixer."', '"{expert}."', "names.hf hf-in-memory: 'model.layers.{layer}.{expert}."),
        ("version = 1", "version = 2", "version must be 1"),
        ("version = 1", "", "version must be 1"),
        ("[kinds]", "[kinds", "this is not valid TOML"),
    ],
)
def test_a_bad_file_is_named_with_its_key(cli, model, file, tmp_path, old, new, complaint):
    file.write_text(FILE.read_text().replace(old, new))
    said = cli("convert", model, tmp_path / "ranks", *TO_RANKS, status=2).stderr
    assert f"{file}: {complaint}" in said


@pytest.mark.parametrize("size", ["kv_heads", "vocab"])
def test_a_size_that_decides_the_order_must_have_a_value(cli, model, file, tmp_path, size):
    file.write_text(FILE.read_text().replace("[sizes]", f'[sizes]\n{size} = "misspelled"'))
    said = cli("convert", model, tmp_path / "ranks", "--to", "megatron", status=1).stderr
    assert f"{file} needs {size}, which the Toy hybrid ({file}) of {model}/config.json" in said


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_from_windows_reads_the_same(cli, model, weights, file, tmp_path, encoding):
    file.write_text(FILE.read_text(), encoding, newline="\r\n")
    cli("convert", model, tmp_path / "ranks", *TO_RANKS)
    assert_ranks(tmp_path / "ranks", weights)


def test_a_changed_file_is_read_again(cli, model, file):
    assert "Toy hybrid, 4 layers" in cli("inspect", model).stdout
    file.write_text(FILE.read_text().replace("Toy hybrid", "Renamed"))
    assert "Renamed, 4 layers" in cli("inspect", model).stdout


def test_a_job_parses_only_its_own_family():
    program = """
from reshard._core import toml
parse, titles = toml.loads, []
toml.loads = lambda text: titles.append((table := parse(text)).get("title")) or table
from reshard._core.facts import ModelConfig
from reshard._models.model import model_of
assert model_of(None) is model_of(ModelConfig({"model_type": "bert"})) is None
assert len(titles) == 1, "only the namings"
model_of(ModelConfig({"model_type": "qwen3"}))
assert list(filter(None, titles)) == ["Qwen3"], titles
"""
    python("-c", program)
