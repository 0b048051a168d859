"""Models with a tower beside the language model, beyond what test_tiny_families.py checks."""

import json

import pytest
import torch
import transformers
from safetensors.torch import save_file

import reshard
from reshard._core.facts import ModelConfig
from reshard._models.model import model_of
from tests.support import tiny_states as states
from tests.support.tensors import assert_same, stored
from tests.support.tiny_families import saved

FAMILIES = ["qwen3_vl", "qwen3_vl_moe", "qwen2_5_vl", "gemma3", "mistral3"]
TIE = "tie_word_embeddings"


def config_of(folder):
    return json.loads((folder / "config.json").read_text())


def folder_of(path, tensors, config):
    path.mkdir()
    save_file(tensors, path / "model.safetensors", {"format": "pt"})
    (path / "config.json").write_text(json.dumps(config))
    return path


def ranks(source, out, **options):
    reshard.convert(source, out, to="megatron-legacy", **options)
    return states.rank_tensors(out)


def names_in(source):
    return set(reshard.open(source))


@pytest.mark.parametrize("family", ["qwen3_vl", "qwen2_5_vl", "gemma3", "mistral3"])
def test_another_layout_needs_no_config(family, tmp_path):
    layout = {"tp": 2, "pp": 2, "vocab_multiple": 64}
    reshard.convert(saved(family), tmp_path / "dist", to="megatron")
    (tmp_path / "dist/config.json").unlink()
    expected = ranks(saved(family), tmp_path / "direct", **layout)
    states.assert_equal(ranks(tmp_path / "dist", tmp_path / "ranks", **layout), expected)
    reshard.convert(tmp_path / "ranks", tmp_path / "back", to="megatron")
    assert reshard.verify(tmp_path / "dist", tmp_path / "back", names="keep").ok


@pytest.mark.parametrize(
    ("family", "lost"),
    [
        ("qwen3_vl", "deepstack_merger_list.1.linear_fc2.weight"),
        ("qwen3_vl", "merger.linear_fc1.bias"),
        ("qwen2_5_vl", "blocks.1.attn.qkv.weight"),
        ("gemma3", "post_layernorm.bias"),
    ],
)
def test_a_missing_tower_weight_is_refused_both_ways(family, lost, cli, tmp_path):
    source = saved(family)
    rest = {name: t for name, t in stored(source).items() if not name.endswith(lost)}
    lacking = folder_of(tmp_path / "lacking", rest, config_of(source))
    assert lost in cli("convert", lacking, tmp_path / "out", "--to", "megatron", status=1).stderr
    cli("convert", source, tmp_path / "ranks", "--to", "megatron-legacy", "--exclude", f"*{lost}")
    assert lost in cli("merge", tmp_path / "ranks", tmp_path / "out", status=1).stderr


def test_only_a_megatron_towers_heads_limit_tp(cli, tmp_path):
    config = config_of(saved("qwen3_vl"))
    config["vision_config"]["num_heads"] = 2
    source = folder_of(tmp_path / "source", stored(saved("qwen3_vl")), config)
    command = "convert", source, tmp_path / "out", "--to", "megatron-legacy", "--tp"
    assert "2 attention heads of the vision tower" in cli(*command, 4, status=1).stderr
    cli(*command, 2)
    cli(*command, 4, "--for", "megatron-core==0.16", "--overwrite")


def test_a_deeper_tower_than_the_configs_is_refused(cli, tmp_path):
    cli("convert", saved("qwen3_vl"), tmp_path / "dist", "--to", "megatron")
    config = config_of(saved("qwen3_vl"))
    config["vision_config"]["depth"] = 2
    (tmp_path / "dist/config.json").write_text(json.dumps(config))
    assert "tower has 2" in cli("merge", tmp_path / "dist", tmp_path / "out", status=1).stderr
    cli("merge", tmp_path / "dist", tmp_path / "out", "--config", saved("qwen3_vl"))
    assert_same(tmp_path / "out", saved("qwen3_vl"))


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize(
    ("top", "text"),
    [({}, {}), ({}, {TIE: True}), ({TIE: False}, {TIE: True}), ({TIE: True}, {TIE: False})],
)
def test_silent_configs_are_read_as_transformers_reads_them(family, top, text):
    values = {**top, "text_config": {"num_hidden_layers": 2, **text}, "vision_config": {}}
    theirs = transformers.AutoConfig.for_model(family, **json.loads(json.dumps(values)))
    model = model_of(ModelConfig({"model_type": family, **values}))
    own = theirs.text_config
    head = getattr(own, "head_dim", None) or own.hidden_size // own.num_attention_heads
    assert model.flag(TIE) == theirs.tie_word_embeddings
    assert model.shapes["embedding"] == (own.vocab_size, own.hidden_size)
    assert model.shapes["q"][0] == own.num_attention_heads * head
    assert model.shapes["k"][0] == own.num_key_value_heads * head
    assert model.shapes["up"][0] == own.intermediate_size


def test_a_flat_config_of_transformers_4(tmp_path):
    source, config = saved("qwen2_5_vl"), config_of(saved("qwen2_5_vl"))
    text = {key: value for key, value in config.pop("text_config").items() if key != "model_type"}
    flat = folder_of(tmp_path / "flat", stored(source), text | config)
    states.assert_equal(ranks(flat, tmp_path / "a", pp=2), ranks(source, tmp_path / "b", pp=2))
    reshard.merge(tmp_path / "a", tmp_path / "merged")
    assert_same(tmp_path / "merged", source)


def test_a_head_that_only_a_default_ties_stays_apart(tmp_path):
    """As in Mistral Small 3.1, whose config says nothing."""
    source, config = saved("mistral3"), config_of(saved("mistral3"))
    del config[TIE], config["text_config"][TIE]
    silent = folder_of(tmp_path / "silent", stored(source), config)
    states.assert_equal(ranks(silent, tmp_path / "a", pp=2), ranks(source, tmp_path / "b", pp=2))
    for merged, checkpoint in {"of-ranks": tmp_path / "b", "of-folder": silent}.items():
        reshard.merge(checkpoint, tmp_path / merged, config=silent)
        assert_same(tmp_path / merged, source)
        assert config_of(tmp_path / merged)[TIE] is False


def test_a_default_tie_that_transformers_has_saved_is_no_tie(tmp_path):
    source, config = saved("mistral3"), config_of(saved("mistral3"))
    del config[TIE], config["text_config"][TIE]
    silent, tuned = folder_of(tmp_path / "silent", stored(source), config), tmp_path / "tuned"
    transformers.AutoModelForImageTextToText.from_pretrained(silent).save_pretrained(tuned)
    assert config_of(tuned)[TIE]
    states.assert_equal(ranks(tuned, tmp_path / "a"), ranks(source, tmp_path / "b"))
    config["text_config"][TIE] = config[TIE] = True
    with pytest.raises(reshard.Error, match="ties them"):
        ranks(folder_of(tmp_path / "tied", stored(source), config), tmp_path / "c")


def test_a_model_without_its_head_is_not_taken_for_a_servers(tmp_path):
    """Its tower has vLLM's names, and most of the tensors."""
    transformers.AutoModel.from_pretrained(saved("qwen3_vl")).save_pretrained(tmp_path / "base")
    assert not reshard.merge(tmp_path / "base", tmp_path / "merged").warnings
    assert_same(tmp_path / "merged", tmp_path / "base")


def test_a_classifier_with_a_tower(cli, tmp_path):
    source, config = tmp_path / "source", transformers.AutoConfig.from_pretrained(saved("qwen3_5"))
    transformers.Qwen3_5ForTokenClassification(config).save_pretrained(source)
    cli("convert", source, tmp_path / "run", "--to", "megatron-legacy", "--tp", 2, "--pp", 2)
    run, own = reshard.open(tmp_path / "run"), stored(source)
    for end in ("weight", "bias"):
        assert torch.equal(run[f"language_model.output_layer.{end}"][...], own[f"score.{end}"])
    served = tmp_path / "run", tmp_path / "served", "--to", "vllm", "--for", "vllm"
    assert "`reshard merge`" in cli("convert", *served, status=1).stderr
    cli("merge", tmp_path / "run", tmp_path / "merged")
    assert_same(tmp_path / "merged", source)


def test_a_tower_with_most_of_the_names_does_not_decide_the_naming(tmp_path):
    source = saved("gemma3", num_hidden_layers=1)
    assert not any("naming megatron" in n for n in reshard.merge(source, tmp_path / "hf").notes)
    reshard.convert(source, tmp_path / "dist", to="megatron")
    reshard.merge(tmp_path / "dist", tmp_path / "back")
    assert_same(tmp_path / "back", source)


@pytest.mark.parametrize(
    ("family", "older"),
    [
        ("qwen3_vl", "vision_model.blocks.0.attn.qkv.weight"),
        ("gemma3", "vision_tower.vision_model.post_layernorm.weight"),
    ],
)
def test_an_older_bridges_tower(family, older, cli, tmp_path):
    new, old, release = tmp_path / "new", tmp_path / "old", ("--for", "megatron-core==0.16")
    both = "--to", "megatron", *release, "--for", "megatron-core==0.21"
    assert "once for each" in cli("convert", saved(family), new, *both, status=1).stderr
    cli("convert", saved(family), new, "--to", "megatron", "--for", "megatron-core==0.21")
    assert "--names megatron" in cli("convert", new, old, *release).stderr
    named = "--names", "megatron", "--config", saved(family), "--overwrite"
    assert not cli("convert", new, old, *release, *named).stderr
    assert older in names_in(old) - names_in(new)
    cli("convert", saved(family), tmp_path / "like", "--like", old)
    assert names_in(tmp_path / "like") == names_in(old)
    cli("merge", old, tmp_path / "merged")
    assert_same(tmp_path / "merged", saved(family))


@pytest.mark.parametrize(
    ("family", "tower"), [("qwen3_vl", "vision_model."), ("qwen2_5_vl", "visual.")]
)
def test_ms_swifts_tower_is_read(family, tower, tmp_path):
    run, layout = tmp_path / "run", {"tp": 2, "for_": "megatron-core==0.16"}
    reshard.convert(saved(family), run, to="megatron-legacy", **layout)
    for path in run.glob("*/*/model_optim_rng.pt"):
        state = torch.load(path, weights_only=False)
        state["model"] = {k.replace(tower, "visual.visual."): t for k, t in state["model"].items()}
        torch.save(state, path.with_name("new"))
        path.with_name("new").replace(path)
    reshard.merge(run, tmp_path / "merged")
    assert_same(tmp_path / "merged", saved(family))


def published(source, path):
    """Qwen3-VL-MoE as the Hub has it."""
    turned = {n: t.mT.contiguous() if ".experts." in n else t for n, t in stored(source).items()}
    return folder_of(path, turned, config_of(source) | {"transformers_version": "4.57.0.dev0"})


def test_a_published_tower_comes_back_under_its_names(tmp_path):
    source = saved("gemma3")
    tensors = {
        name.replace("vision_tower.", "vision_tower.vision_model."): tensor
        for name, tensor in stored(source).items()
    }
    hub = folder_of(tmp_path / "hub", tensors, config_of(source) | {"transformers_version": "4.50"})
    reshard.convert(hub, tmp_path / "ranks", to="megatron")
    reshard.merge(tmp_path / "ranks", tmp_path / "back")
    assert_same(tmp_path / "back", hub)
    assert reshard.verify(tmp_path / "ranks", tmp_path / "back").ok
    assert any("--for vllm" in note for note in reshard.merge(source, tmp_path / "5").notes)
    assert_same(tmp_path / "5", source)
    reshard.convert(tmp_path / "5", tmp_path / "served", to="hf", for_="vllm")
    assert_same(tmp_path / "served", hub)
    reshard.merge(source, tmp_path / "as-served", config=tmp_path / "served")
    assert_same(tmp_path / "as-served", hub)
    model = transformers.AutoModelForImageTextToText
    assert not any(model.from_pretrained(tmp_path / "served", output_loading_info=True)[1].values())


def test_published_experts_come_back_as_they_were(tmp_path):
    source = saved("qwen3_vl_moe")
    hub = published(source, tmp_path / "hub")
    states.assert_equal(ranks(hub, tmp_path / "a", tp=2), ranks(source, tmp_path / "b", tp=2))
    for merged, checkpoint in {"of-ranks": tmp_path / "a", "of-folder": hub}.items():
        reshard.merge(checkpoint, tmp_path / merged)
        assert_same(tmp_path / merged, hub)
        assert reshard.verify(checkpoint, tmp_path / merged).ok
    assert reshard.verify(hub, tmp_path / "a").ok
    assert any("--for vllm" in note for note in reshard.merge(tmp_path / "b", tmp_path / "5").notes)
    assert_same(tmp_path / "5", source)
    reshard.convert(tmp_path / "5", tmp_path / "served", to="hf", for_="vllm")
    assert_same(tmp_path / "served", hub)


def test_a_trainers_turned_experts_are_cut_once_they_are_live(cli, tmp_path):
    source = saved("qwen3_vl_moe")
    run, cut = tmp_path / "run", tmp_path / "cut"
    cli("convert", published(source, tmp_path / "hub"), run, "--to", "dcp", "--names", "keep")
    assert "--names hf" in cli("convert", run, cut, "--tp", 2, status=1).stderr
    cli("convert", run, cut, "--tp", 2, "--names", "hf")
    assert reshard.verify(source, cut).ok


@pytest.mark.parametrize("width", [16, 32], ids=["square gate and up", "square down"])
def test_a_square_expert_goes_by_the_others(width, cli, tmp_path):
    source = saved("qwen3_vl_moe", moe_intermediate_size=width)
    hub = published(source, tmp_path / "hub")
    assert "square" in cli("convert", hub, tmp_path / "a", "--to", "megatron-legacy").stderr
    states.assert_equal(states.rank_tensors(tmp_path / "a"), ranks(source, tmp_path / "b"))
    cli("merge", tmp_path / "a", tmp_path / "merged")
    assert_same(tmp_path / "merged", source)
    served = cli("convert", tmp_path / "a", tmp_path / "served", "--to", "hf", "--for", "vllm")
    assert "transformers 5 would misread" in served.stderr
    assert_same(tmp_path / "served", hub)


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ('towers = []\noutside = ["ends", "vision"]', "list it in towers"),
        ('[[names.megatron]]\nvision_o = "eyes.proj."', "must have {number}"),
        ('[[names.megatron]]\nvisual = "eyes"', "must end in a dot"),
        ('[[names.megatron]]\nwritten_for = "0.16"\nvisual = "eyes."', "has a written_for"),
        ('roots = { megatrn = { "" = "llm." } }', "no naming megatrn"),
    ],
)
def test_a_bad_tower_in_a_users_file(text, said, cli, tmp_path):
    file = tmp_path / "mine.toml"
    file.write_text(f'version = 1\nlike = "qwen2_5_vl"\nmodel_types = ["mine"]\n{text}\n')
    error = cli("families", "--family", file, status=2).stderr
    assert "mine.toml" in error and said in error


def test_a_users_own_root_and_tower(tmp_path):
    file, source = tmp_path / "mine.toml", saved("qwen2_5_vl")
    file.write_text(
        'version = 1\nlike = "qwen2_5_vl"\nmodel_types = ["qwen2_5_vl"]\n'
        'roots."megatron megatron-local" = { "" = "llm." }\n'
        '[[names."megatron megatron-local"]]\nvisual = "eyes."\n'
    )
    expected = {
        name.replace(" language_model.", " llm.").replace(" visual.", " eyes."): tensor
        for name, tensor in ranks(source, tmp_path / "usual", tp=2, pp=2).items()
    }
    states.assert_equal(ranks(source, tmp_path / "own", tp=2, pp=2, family=file), expected)
    reshard.merge(tmp_path / "own", tmp_path / "merged", family=file)
    assert_same(tmp_path / "merged", source)


PALIGEMMA = """
version = 1
like = "gemma"
model_types = ["paligemma"]
towers = ["vision"]
settings_in = "text_config"
roots.hf = { "model." = "language_model.model.", "lm_head." = "language_model.lm_head." }
roots.hf-in-memory = { "model." = "model.language_model." }
roots."megatron megatron-local" = { "" = "language_model." }
blocks.vision."tower projector" = { as_is = true }
names.hf = [{ tower = "vision_tower.", projector = "multi_modal_projector." }]
names.hf-in-memory = [{ tower = "model.vision_tower.", projector = "model.multi_modal_projector." }]
names."megatron megatron-local" = [{ tower = "eyes.", projector = "projector." }]
"""


@pytest.mark.parametrize("only_for", ["", 'only_for = ["megatron"]'])
def test_a_nested_tower_gets_the_names_of_a_flat_one(only_for, tmp_path):
    sizes = {"hidden_size": 16, "intermediate_size": 8, "num_hidden_layers": 1}
    sizes["num_attention_heads"] = 2
    config = transformers.PaliGemmaConfig(
        vision_config={**sizes, "image_size": 28, "patch_size": 14, "vision_use_head": False},
        text_config={**sizes, "num_key_value_heads": 1, "head_dim": 8, "vocab_size": 64},
        projection_dim=16,
    )
    model, flat = transformers.AutoModelForImageTextToText.from_config(config), tmp_path / "flat"
    model.save_pretrained(flat)
    tensors = {n.replace("tower.", "tower.vision_model."): t for n, t in stored(flat).items()}
    nested = folder_of(tmp_path / "nested", tensors, config_of(flat))
    file = tmp_path / "paligemma.toml"
    file.write_text(only_for + PALIGEMMA)
    result = ranks(nested, tmp_path / "of-nested", family=file)
    states.assert_equal(result, ranks(flat, tmp_path / "of-flat", family=file))
    tower = {name.partition("eyes.")[2] for name in result if "eyes." in name}
    assert tower == set(model.model.vision_tower.state_dict())


@pytest.mark.parametrize(
    ("family", "glob", "lacking"),
    [
        ("gemma3", "*vision_tower*", "vision_tower.*"),
        ("qwen3_vl", "*visual.merger*", "vision_model.merger."),
        ("llama", "model.norm.*", "decoder.final_layernorm."),
    ],
)
def test_megatron_output_warns_of_a_module_that_was_left_out(family, glob, lacking, tmp_path):
    def warnings(source, **options):
        report = reshard.convert(source, tmp_path / "out", dry_run=True, **options)
        return [text for text in report.warnings if "The result lacks" in text]

    for to in ("megatron", "megatron-legacy"):
        assert lacking in warnings(saved(family), to=to, exclude=glob)[0]
    assert not warnings(saved(family), to="megatron", include="*")
    reshard.convert(saved(family), tmp_path / "whole", to="megatron")
    assert lacking in warnings(tmp_path / "whole", exclude=f"{lacking.rstrip('*')}*")[0]
