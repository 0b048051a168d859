"""--family: which file applies to which job. docs/families.md has the two models."""

import json
import pickle
import re
import shutil
from argparse import Namespace
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from safetensors.torch import save_file
from torch.distributed.checkpoint import FileSystemReader

import reshard
from reshard._models.catalog import catalog_of
from reshard._models.family_checks import check_family
from tests.support import dcp, own_models, tiny_families
from tests.support.crashes import at_move_to, killed
from tests.support.own_models import ACME_CONFIG, QWEN3_CONFIG, acme_weights, page_file, save
from tests.support.processes import python, started
from tests.support.tensors import assert_same, stored, tree_of

ACME = page_file("acme.toml")
QKV = "decoder.layers.0.self_attention.linear_qkv.weight"
W_PACK = "model.layers.0.self_attn.W_pack.weight"


@pytest.fixture(autouse=True)
def work(tmp_path, monkeypatch):
    monkeypatch.chdir(own_models.in_folder(tmp_path))
    return tmp_path


def file(path, text):
    with open(path, "w") as opened:
        opened.write(text)
    return path


def megatrons(source, **options):
    return dict(reshard.open(source, names="megatron", **options).full())


@pytest.fixture
def expected(work):
    """Acme's weights in Megatron, by way of the shipped family that computes the same."""
    return megatrons(save(work / "qwen3", own_models.qwen3_weights(), QWEN3_CONFIG))


def test_every_command_takes_it(cli, work, expected):
    own = "--family", "acme.toml"
    cli("convert", "acme", "ranks", "--to", "megatron-legacy", "--tp", 2, *own)
    assert "Acme, 2 layers" in cli("inspect", "ranks", *own).stdout
    cli("verify", "ranks", "acme", *own)
    cli("average", "ranks", "acme", "mean", *own)
    assert_same(work / "mean", acme_weights())
    assert cli("delta", "create", "acme", "ranks", "stream", "--json", *own).json["tensors"] == 0
    state = {name: torch.zeros_like(tensor) for name, tensor in expected.items()}
    reshard.load(state, "acme", names="megatron", family=work / "acme.toml")
    assert_same(state, expected)


def test_a_reference_is_read_with_it(cli, work):
    own = "--family", "hydra.toml"
    cli("convert", "hydra", "ranks", "--to", "megatron-legacy", "--tp", 2, *own)
    cli("convert", "hydra", "again", "--like", "ranks", *own)
    cli("merge", "again", "back", *own)
    assert_same(work / "back", own_models.hydra_weights())
    cli("delta", "create", "ranks", "hydra", "stream", *own)


def test_a_base_is_read_with_it(cli, work):
    cli("convert", "acme", "base", "--to", "megatron", "--family", "acme.toml")
    (work / "adapter").mkdir()
    settings = {"peft_type": "LORA", "r": 1, "lora_alpha": 1, "target_modules": ["W_pack"]}
    (work / "adapter/adapter_config.json").write_text(json.dumps(settings))
    at = f"base_model.model.{W_PACK.removesuffix('weight')}"
    matrices = {f"{at}lora_A.weight": torch.ones(1, 32), f"{at}lora_B.weight": torch.ones(96, 1)}
    save_file(matrices, work / "adapter/adapter_model.safetensors")
    said = cli("merge", "adapter", "out", "--base", "base", "--family", "acme.toml")
    assert_same(work / "out", acme_weights() | {W_PACK: acme_weights()[W_PACK] + 1})
    assert "no effect" not in said.stderr


def test_jobs_in_threads_see_only_their_own_files(expected):
    plain = file("plain.toml", ACME.replace("rotates_neighbours = true", ""))

    def is_reordered(family):
        return torch.equal(megatrons("acme", family=family)[QKV], expected[QKV])

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(is_reordered, ["acme.toml", [plain]] * 4)) == [True, False] * 4
    with pytest.raises(reshard.Error, match="a file for --family"):
        megatrons("acme")


def test_opened_weights_keep_the_file_as_it_was(work, expected):
    pickled = pickle.dumps(reshard.open("acme", names="megatron", family="acme.toml"))
    (work / "acme.toml").unlink()
    assert_same(dict(pickle.loads(pickled).full()), expected)


@pytest.mark.parametrize("is_changed", [False, True])
def test_a_changed_file_is_another_job(monkeypatch, expected, is_changed):
    def job():
        options = {"to": "megatron-legacy", "pp": 2, "workers": 1, "max_memory": "4KiB"}
        return reshard.convert("acme", "out", family="acme.toml", **options)

    file("acme.toml", ACME.replace("= true", f"= {str(not is_changed).lower()}"))
    assert killed(monkeypatch, job, at_move_to("model_optim_rng.pt"))
    file("acme.toml", ACME)
    assert bool(job().bytes_written) == is_changed
    assert_same(dict(reshard.open("out").full()), expected)


@pytest.mark.long
def test_on_ranks_and_on_ray(work):
    options = "--to", "megatron-legacy", "--tp", 2, "--family", "hydra.toml"
    python("-m", "reshard", "convert", "hydra", "local", *options)
    python("-m", "reshard", "convert", "hydra", "ray", *options, "--engine", "ray", RAY_ADDRESS="")
    job = "convert", "hydra", "ranks", *options, "--engine", "ranks"
    ranks = [started(*job, RANK=rank, WORLD_SIZE=2) for rank in range(2)]
    assert [rank.communicate(timeout=120) and rank.returncode for rank in ranks] == [0, 0]
    assert tree_of(work / "ranks") == tree_of(work / "ray") == tree_of(work / "local")


def test_it_may_be_like_another_of_the_users(cli, expected):
    base = file("base.toml", ACME.replace('["acme"]', '["acme_base"]'))
    heir = file("heir.toml", 'version = 1\nlike = "acme_base"\nmodel_types = ["acme"]')
    said = cli("convert", "acme", "out", "--to", "megatron", "--family", heir, "--family", base)
    assert "Using the family heir.toml" in said.stdout
    assert not said.stderr
    assert_same(dict(reshard.open("out").full()), expected)


@pytest.mark.parametrize(
    ("model_type", "like", "has_code"),
    [("llama", "llama", False), ("olmo", "llama", True), ("gemma", "gemma", False)],
)
def test_it_overrules_a_shipped_family_and_transformers_table(
    cli, work, expected, model_type, like, has_code
):
    config = ACME_CONFIG | {"model_type": model_type, "architectures": None}
    source = save(work / "own", acme_weights(), config | ({} if has_code else {"auto_map": None}))
    text = ACME.replace('"acme"', f'"{model_type}"').replace('like = "llama"', f'like = "{like}"')
    own = "--family", file("own.toml", text)
    cli("convert", source, "refused", "--to", "megatron", status=1)
    assert not cli("convert", source, "out", "--to", "megatron", *own).stderr
    assert_same(dict(reshard.open("out").full()), expected)
    cli("convert", source, "live", "--to", "dcp", "--tp", 2, *own)
    for name in ("out", "live"):
        said = cli("merge", name, f"{name}-back", *own).stderr
        assert ("load them with your own class" in said) != has_code
        assert_same(work / f"{name}-back", acme_weights())


def test_the_table_still_corrects_a_model_that_is_its_class(cli, work):
    source = save(work / "own", own_models.qwen3_weights(), QWEN3_CONFIG | {"vocab_size": 90})
    own = file("own.toml", 'version = 1\nlike = "qwen3"\nmodel_types = ["qwen3"]')
    assert not cli("merge", source, "out", "--family", own).stderr
    assert json.loads((work / "out/config.json").read_text())["vocab_size"] == 101


def test_a_file_that_is_not_used_gets_a_warning(cli, work):
    said = cli("merge", "acme", "out", "--family", "acme.toml", "--family", "hydra.toml").stderr
    why = "it is for hydra, and acme/config.json has the model_type 'acme'."
    assert said == f"warning: --family hydra.toml has no effect: {why}\n"
    said = cli("convert", "acme", "x", "--to", "megatron", "--family", "hydra.toml", status=1)
    assert "'acme' in acme/config.json (--family gives hydra)" in said.stderr
    shutil.move("acme/config.json", "elsewhere.json")
    assert (
        "has no config.json. Pass --config"
        in cli("inspect", "acme", "--family", "acme.toml").stderr
    )
    assert not cli("inspect", "acme", "--family", "acme.toml", "--config", "elsewhere.json").stderr


def test_cuts_of_an_unknown_model_point_to_it(cli):
    job = "convert", "hydra", "out", "--to", "dcp", "--tp", 2
    assert "Describe the model in a file for --family" in cli(*job, status=1).stderr
    cli(*job, "--family", "hydra.toml")
    shards = cli("inspect", "out", "--json").json["tensors"]["net.blocks.0.conv.filter"]["shards"]
    assert [shard["shape"] for shard in shards] == [[16, 1, 3]] * 2


@pytest.mark.parametrize("name", ["conv_norm", "conv_kernel"])
def test_a_role_needs_a_name_in_both_namings_of_a_job(cli, work, name):
    cli("convert", "hydra", "dist", "--to", "megatron", "--family", "hydra.toml")
    text = page_file("hydra.toml").replace('conv_norm = "conv.norm."', "")
    if name == "conv_kernel":
        text = page_file("hydra.toml").replace('conv_kernel = "conv.filter"', "")
        text = text.replace('o = "attn.out."', 'o = "attn.out."\nconv_kernel = "conv.filter"')
    own = "--family", file("own.toml", text)
    for job in (("convert", "hydra", "out", "--to", "megatron"), ("merge", "dist", "out")):
        said = cli(*job, *own, status=2).stderr
        assert f"own.toml: names.megatron has no name for the role {name}" in said
    cli("merge", "hydra", "out", *own)
    assert cli("families", "--json", *own).json["families"][0]["namings"] == ["hf"]


def test_a_tensor_without_a_role_is_refused(cli, work):
    extra = {"net.blocks.1.gain": torch.ones(4)}
    source = save(work / "own", own_models.hydra_weights() | extra, own_models.HYDRA_CONFIG)
    job = "convert", source, "out", "--to", "megatron", "--family", "hydra.toml"
    assert "Hydra (hydra.toml) of" in (said := cli(*job, status=1).stderr)
    assert "Give it a role and a name in that file" in said
    text = page_file("hydra.toml").replace('"mlp"]', '"mlp"]\noptional = ["gain"]')
    text += '[[names."hf hf-in-memory"]]\ngain = "net.blocks.{layer}.gain"\n'
    text += '[[names.megatron]]\ngain = "decoder.layers.{layer}.gain"\n'
    file("hydra.toml", text + "[blocks.gain]\ngain = { shape = [4] }")
    cli(*job)
    assert "decoder.layers.1.gain" in reshard.open("out")


def test_other_roots_are_put_in_the_file(work, expected):
    weights = {name.replace("model.", "backbone."): own for name, own in acme_weights().items()}
    source = save(work / "own", {f"lm.{name}": own for name, own in weights.items()}, ACME_CONFIG)
    with pytest.raises(reshard.Error, match="Put these names in that file"):
        megatrons(source, family="acme.toml")
    roots = '[roots]\nhf = { "model." = "lm.backbone.", "" = "lm." }'
    assert_same(megatrons(source, family=file("own.toml", ACME + roots)), expected)


@pytest.mark.framework
@pytest.mark.xdist_group("transformers")
def test_the_page_gives_a_new_type_the_names_that_transformers_saves(cli, work):
    mistral3, text = tiny_families.saved("mistral3"), page_file("iris.toml")
    config = json.loads((mistral3 / "config.json").read_text()) | {"model_type": "iris"}
    source = save(work / "iris", stored(mistral3), config)
    job = "convert", source, "out", "--to", "megatron", "--family", "own.toml"
    file("own.toml", text.partition("roots")[0])
    assert "roots moves a prefix" in cli(*job, status=1).stderr
    file("own.toml", text)
    cli(*job)
    assert_same(dict(reshard.open("out").full()), megatrons(mistral3))
    assert not cli("convert", "out", "live", "--to", "dcp", "--family", "own.toml").stderr
    cli("merge", "live", "back", "--family", "own.toml")
    assert_same(work / "back", stored(mistral3))


def test_a_tower_beside_a_model_without_a_root(cli, work):
    weights = acme_weights() | {"vit.cls": torch.arange(4.0)}
    slots = {"exp_avg": torch.neg, "exp_avg_sq": torch.square, "step": lambda _: torch.tensor(3.0)}
    state = {name: {slot: of(own) for slot, of in slots.items()} for name, own in weights.items()}
    group = {"lr": 0.1, "betas": (0.9, 0.99), "eps": 1e-8, "weight_decay": 0.1, "params": [*state]}
    dcp.save({"model": weights, "optim": {"state": state, "param_groups": [group]}}, work / "in")
    shutil.copy("acme/config.json", "in")
    text = f'towers = ["vit"]\nblocks.vit.vit.as_is = true\n{ACME}'
    own = "--family", file("own.toml", text + '[[names."hf hf-in-memory megatron"]]\nvit = "vit."')
    cli("convert", "in", "dist", "--to", "megatron", *own)
    cli("convert", "dist", "back", "--to", "dcp", *own)
    cli("verify", "back", "in", *own)
    cli("convert", "dist", "ranks", "--to", "megatron-legacy", "--pp", 2, "--state", "model", *own)
    first = torch.load(next(work.glob("ranks/*/mp_rank_00_000/*.pt")), weights_only=False)["model"]
    assert torch.equal(first["vit.cls"], weights["vit.cls"])


def test_a_config_key_is_given_in_sizes(cli):
    own = file("own.toml", page_file("hydra.toml").replace("layers = \"required('n_layer')\"", ""))
    said = cli("convert", "hydra", "out", "--to", "megatron", "--family", own, status=1).stderr
    assert "lacks num_hidden_layers" in said
    assert "give its own key in the [sizes] of own.toml" in said


@pytest.mark.parametrize(
    ("changes", "advice", "line"),
    [
        ({"num_key_value_heads": None}, "correct the sizes in own.toml", "sizes.kv_heads = 2"),
        ({"use_bias": True}, "correct sizes.query_bias in own.toml", "sizes.query_bias = false"),
        ({"hidden_size": None, "lm": {"hidden_size": 32}}, "in settings_in", 'settings_in = "lm"'),
    ],
)
def test_a_config_that_does_not_fit_points_to_the_file(work, expected, changes, advice, line):
    source = save(work / "own", acme_weights(), ACME_CONFIG | changes)
    with pytest.raises(reshard.Error, match=advice):
        reshard.convert(source, "out", to="megatron", family=file("own.toml", ACME))
    reshard.convert(source, "out", to="megatron", family=file("own.toml", f"{line}\n{ACME}"))
    assert_same(dict(reshard.open("out").full()), expected)


def test_a_setting_that_is_no_size_needs_a_function(work, expected):
    source = save(work / "own", acme_weights(), ACME_CONFIG | {"paired": True})
    with pytest.raises(reshard.Error, match=r"write flag\('paired'\) in own\.toml"):
        megatrons(source, family=file("own.toml", ACME.replace("true", '"paired"')))
    own = file("own.toml", ACME.replace("true", "\"flag('paired')\""))
    assert_same(megatrons(source, family=own), expected)


def test_a_kind_may_be_true_or_false(work):
    text = page_file("hydra.toml").replace("item('block_types')", "layer % -2 == -1")
    own = file("own.toml", text.replace("attn = [", "true = [").replace("conv = [", "false = ["))
    assert_same(megatrons("hydra", family=own), megatrons("hydra", family="hydra.toml"))


def acme_with(work, shape, axis, name, needed="true"):
    """Acme with a further weight in its second layer, which is `name` in Megatron."""
    extra = torch.arange(float(torch.Size(shape).numel())).reshape(shape)
    weights = acme_weights() | {"model.layers.1.self_attn.extra.weight": extra}
    text = ACME.replace('"mlp"]', '"mlp", "extra"]') + 'extra = "extra."\n'
    text += f'[[names.megatron]]\nextra = "decoder.layers.{{layer}}.{name}."\n'
    text += f'[blocks.extra]\nextra = {{ shape = {shape}, tp = {axis}, needed = "{needed}" }}'
    return save(work / "own", weights, ACME_CONFIG), file("own.toml", text), extra


def test_a_role_is_needed_by_the_layers_number_and_cut_on_any_axis(cli, work):
    source, own, extra = acme_with(work, [3, 3, 4], 2, "extra", "layer < 1")
    job = "convert", source, "out", "--to", "megatron-legacy", "--tp", 2, "--family", own
    assert "lacks model.layers.0.self_attn.extra.weight" in cli(*job, status=1).stderr
    file(own, (work / own).read_text().replace("layer < 1", "layer == 1"))
    cli(*job)
    held = torch.load("out/release/mp_rank_01/model_optim_rng.pt")["model"]
    assert torch.equal(held["decoder.layers.1.extra.weight"], extra[..., 2:])


@pytest.mark.parametrize("kind", ["megatron", "megatron-legacy"])
def test_a_result_that_would_be_cut_otherwise_asks_for_its_file(cli, work, kind):
    source, own, _ = acme_with(work, [48], 0, "mlp.inner_norm", "false")
    cli("convert", source, "first", "--to", kind, "--tp", 2, "--family", own)
    job = "convert", "first", "second", "--to", "megatron-legacy", "--tp", 4
    assert "was written with --family own.toml" in cli(*job, status=1).stderr
    assert "was written with --family own.toml" in cli("inspect", "first").stderr
    cli(*job, "--family", own)
    cli("verify", "second", source, "--family", own)
    cli("merge", "second", "tensors.safetensors", "--names", "keep")


def test_a_result_asks_for_the_file_that_overruled_a_shipped_one(cli, work):
    source = save(work / "own", own_models.qwen3_weights(), QWEN3_CONFIG)
    text = 'version = 1\nlike = "qwen3"\nmodel_types = ["qwen3"]\nrotates_neighbours = true'
    cli("convert", source, "dist", "--to", "megatron", "--family", file("own.toml", text))
    assert "was written with --family own.toml" in cli("merge", "dist", "out", status=1).stderr
    cli("merge", "dist", "out", "--family", "own.toml")
    assert_same(work / "out", own_models.qwen3_weights())


def test_a_shipped_role_in_a_module_of_the_users(cli, work):
    at = "decoder.layers.0.self_attention.wo."
    names = '[[names.megatron]]\no = "decoder.layers.{layer}.self_attention.wo."'
    own = "--family", file("own.toml", ACME + names)
    cli("convert", "acme", "ranks", "--to", "megatron-legacy", "--tp", 2, *own)
    held = torch.load("ranks/release/mp_rank_01/model_optim_rng.pt")["model"][f"{at}weight"]
    assert torch.equal(held, acme_weights()["model.layers.0.self_attn.o_proj.weight"][:, 32:])
    assert "with --family" in cli("convert", "ranks", "dist", "--to", "megatron", status=1).stderr
    cli("convert", "ranks", "dist", "--to", "megatron", *own)
    keys = FileSystemReader("dist/release").read_metadata().state_dict_metadata
    assert "decoder.layers.self_attention.wo._extra_state/shard_1_2" in keys
    cli("verify", "dist", "acme", *own)


def test_names_for_only_one_naming_of_a_framework_get_a_warning(cli):
    job = "convert", "acme", "out", "--to", "dcp", "--names", "hf", "--overwrite"
    own = file("own.toml", ACME.replace('"hf hf-in-memory"', "hf"))
    assert 'write [[names."hf hf-in-memory"]]' in cli(*job, "--family", own).stderr
    assert not cli(*job, "--family", "acme.toml").stderr
    assert W_PACK in reshard.open("out")


def with_args(folder, **fields):
    sizes = {"num_layers": 2, "hidden_size": 32, "ffn_hidden_size": 48, "num_attention_heads": 8}
    for path in folder.rglob("*.pt"):
        torch.save(torch.load(path) | {"args": Namespace(**sizes | fields)}, path)


def test_its_recipe_comes_before_the_shipped_ones(cli, work):
    cli("convert", "acme", "ranks", "--to", "megatron-legacy", "--family", "acme.toml")
    (work / "ranks/config.json").unlink()
    fields = {"group_query_attention": True, "num_query_groups": 2, "kv_channels": 8}
    fields |= {"vocab_size": 101, "max_position_embeddings": 64, "norm_epsilon": 1e-5}
    fields |= {"position_embedding_type": "rope", "rotary_base": 10000, "qk_layernorm": True}
    with_args(work / "ranks", **fields, untie_embeddings_and_output_weights=True)
    text = f'architecture = "AcmeForCausalLM"\n{ACME}\n[args.megatron]'
    cli("merge", "ranks", "out", "--family", file("own.toml", text))
    assert_same(stored(work / "out"), acme_weights())
    assert json.loads((work / "out/config.json").read_text())["model_type"] == "acme"


def test_megatrons_args_are_compared_with_its_sizes(cli, work):
    cli("convert", "hydra", "ranks", "--to", "megatron-legacy", "--family", "hydra.toml")
    with_args(work / "ranks", num_layers=4, num_attention_heads=4)  # The shapes would be the same.
    said = cli("merge", "ranks", "out", "--family", "hydra.toml", status=1).stderr
    assert "num_attention_heads is 8 there, but 4 in Megatron's args" in said


def test_megatrons_settings_are_compared_with_its_own(cli, work):
    cli("convert", "hydra", "ranks", "--to", "megatron-legacy", "--family", "hydra.toml")
    with_args(work / "ranks", num_layers=4, normalization="LayerNorm")
    job = "merge", "ranks", "out", "--family", "hydra.toml"
    assert "say so in the [megatron_settings] of hydra.toml" in cli(*job, status=1).stderr
    file("hydra.toml", page_file("hydra.toml") + '[megatron_settings]\nnormalization = "LayerNorm"')
    cli(*job)
    assert_same(work / "out", own_models.hydra_weights())


def test_a_part_of_each_head_must_be_stated(work):
    source = save(work / "own", acme_weights(), ACME_CONFIG | {"partial_rotary_factor": 0.5})
    with pytest.raises(reshard.UsageError, match=r"acme\.toml: rotates_neighbours") as refusal:
        megatrons(source, family="acme.toml")
    advice = re.search(r"Add (.*) to \[sizes\]", str(refusal.value))[1]
    first_head = megatrons(source, family=file("own.toml", f"{ACME}[sizes]\n{advice}"))[QKV][:8]
    assert torch.equal(first_head, acme_weights()[W_PACK][[0, 2, 1, 3, 4, 5, 6, 7]])


def test_the_list_has_what_each_file_allows(cli):
    own = file("own.toml", 'version = 1\nlike = "llama"\nmodel_types = ["kimi_k2"]\ntitle = "K"')
    listed = cli("families", "--json", "--family", own).json["families"]
    by_type = {name: family for family in listed for name in family["model_types"]}
    assert sum(len(family["model_types"]) for family in listed) == len(by_type)
    assert listed[0] is by_type["kimi_k2"]
    assert (listed[0]["title"], listed[0]["file"]) == ("K", "own.toml")
    assert by_type["deepseek_v3"]["layouts"] == ["tp", "pp", "ep"]
    assert by_type["llama"]["layouts"] == ["tp", "pp"]
    assert {"meta", "torchtitan"} & {*by_type["qwen3"]["namings"]} == {"torchtitan"}
    assert {"megatron", "paddle"} & {*by_type["gemma2"]["namings"]} == {"megatron"}


@pytest.mark.parametrize("listed", catalog_of(()).listed, ids=lambda own: own.model_types[0])
def test_a_shipped_file_passes_a_users_checks(listed):
    catalog = catalog_of(())
    check_family(listed, [listed])  # A user may start from a copy of it alone.
    assert listed.model_types == listed.description.model_types
    assert all(catalog.find(model_type) is listed for model_type in listed.model_types)
    for trainer, recipe in listed.description.args.items():
        found = dict(catalog.recipes(trainer))[listed]
        assert (found.when.text, found.priority) == (recipe.when.text, recipe.priority)
