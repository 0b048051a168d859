"""Any group of tensors can be the model: an EMA, a teacher, a generator."""

import shlex
import shutil

import pytest
import torch
from safetensors.torch import save_file
from torch import nn
from torch.optim.swa_utils import AveragedModel

import reshard
from tests.support import corpus, dcp
from tests.support.tensors import assert_same, comparable, stored


def network(seed, width=3):
    torch.manual_seed(seed)
    made = nn.Sequential(nn.Linear(2, width), nn.BatchNorm1d(width), nn.Linear(width, 2))
    made(torch.rand(4, 2))
    return made


def under(prefix, state):
    return {f"{prefix}.{name}": tensor for name, tensor in state.items()}


def as_tree(state):
    tree = {}
    for name, tensor in state.items():
        layer, own = name.split(".")
        tree.setdefault(layer, {})[own] = tensor
    return tree


def saved(path, tree):
    if path.suffix == ".safetensors":
        save_file(tree, path)
    elif path.suffix:
        torch.save(tree, path)
    else:
        dcp.save(tree, path)
    return path


MODEL, OTHER, WIDER = (dict(network(*own).state_dict()) for own in ((0,), (1,), (2, 5)))
AVERAGED = AveragedModel(network(1)).state_dict()
COUNTERS = {"initted": torch.tensor(True), "step": torch.tensor(7)}
EMA_PYTORCH = COUNTERS | under("online_model", MODEL) | under("ema_model", OTHER)
TRAINED = {name: OTHER[name] for name, _ in network(1).named_parameters()}
LIT_EMA = {"decay": torch.tensor(0.99), "num_updates": torch.tensor(3)} | {
    name.replace(".", ""): tensor for name, tensor in TRAINED.items()
}
SGD = {"state": {0: {"momentum_buffer": torch.ones(3, 2)}}, "param_groups": [{"params": [0]}]}
CALLBACK = "EMA{'decay': 0.9, 'on': ['x']}"
CASES = {
    "ema": ({"model": MODEL, "ema": OTHER, "step": 3}, "ema.*", OTHER),
    "timm": ({"state_dict": MODEL, "state_dict_ema": OTHER}, "state_dict_ema.*", OTHER),
    "basicsr": ({"params": MODEL, "params_ema": OTHER}, "*ema*", OTHER),
    "the model": ({"params": MODEL, "params_ema": OTHER}, "params.*", MODEL),
    "averaged": ({"model": MODEL, "swa": AVERAGED}, "swa.*", OTHER),
    "ddp": ({"model": MODEL, "model_ema": under("module", OTHER)}, "model_ema.*", OTHER),
    "ema-pytorch": ({"model": MODEL, "ema": EMA_PYTORCH}, "ema.*", OTHER),
    "online": ({"model": OTHER, "ema": EMA_PYTORCH}, "ema.online_model.*", MODEL),
    "gan": ({"G": MODEL, "D": WIDER, "G_ema": OTHER}, "D.*", WIDER),
    "gan's ema": ({"G": MODEL, "D": WIDER, "G_ema": OTHER}, "G_ema.*", OTHER),
    "dino": ({"student": under("module", MODEL), "teacher": OTHER}, "student.*", MODEL),
    "critic": ({"model": MODEL, "critic": WIDER}, "critic.*", WIDER),
    "nested": ({"app": {"model": MODEL, "ema": {"fast": OTHER}}}, "app.ema.*", OTHER),
    "in a list": ({"model": MODEL, "emas": [WIDER, OTHER]}, "emas.1.*", OTHER),
    "in the model": ({"state_dict": {"model": MODEL, "ema": OTHER}}, "ema.*", OTHER),
    "modules": (
        {"model": {"a": MODEL, "b": MODEL}, "ema": {"a": OTHER, "b": WIDER}},
        "ema.*",
        under("a", OTHER) | under("b", WIDER),
    ),
    "in a state dict": (
        {"state_dict": under("model", MODEL) | under("ema", AVERAGED)},
        "state_dict.ema.*",
        OTHER,
    ),
    "in a callback": (
        {"state_dict": MODEL, "callbacks": {CALLBACK: {"ema_state_dict": OTHER}}},
        "callbacks.*",
        OTHER,
    ),
    "lit-ema": (
        {"state_dict": under("model", MODEL) | under("model_ema", LIT_EMA)},
        "model_ema.*",
        TRAINED,
    ),
    "torchtitan": (
        MODEL | {"ema": {f"state.{n}.ema_params.decay_0p9": t for n, t in TRAINED.items()}},
        "ema.*",
        TRAINED,
    ),
    "flat": (MODEL | under("ema", OTHER), "ema.*", OTHER),
    "mmagic": (
        {"state_dict": under("generator", MODEL) | under("generator_ema", OTHER) | COUNTERS},
        "generator_ema.*",
        OTHER,
    ),
    "in a tuple": ({"model": MODEL, "ema": (OTHER, 3)}, "ema.*", OTHER),
    "a layer of a tree": (
        {"params": {"a": {"kernel": MODEL["0.weight"]}, "b": {"kernel": MODEL["2.weight"]}}},
        "a.*",
        {"a.kernel": MODEL["0.weight"]},
    ),
    "in the optimizer": ({"model": MODEL, "optimizer": SGD | {"ema": OTHER}}, "*.ema.*", OTHER),
    "a decay": (under("ema_0.99", MODEL) | under("ema_0.9999", OTHER), "ema_0.9999.*", OTHER),
    "dinov3": (
        {"model": under("student", MODEL) | under("gram_teacher", OTHER)},
        "gram_teacher.*",
        OTHER,
    ),
    "flat wrapper": (under("ema", EMA_PYTORCH), "ema.*", OTHER),
    "flat gan": (under("generator", MODEL) | under("discriminator", WIDER), "generator.*", MODEL),
    "a part": (
        {"model": MODEL, "ema": OTHER},
        "ema.2.*",
        {name: OTHER[name] for name in ("2.weight", "2.bias")},
    ),
    "a submodule": (
        under("encoder", MODEL) | under("decoder", OTHER),
        "encoder.*",
        under("encoder", MODEL),
    ),
}


def test_the_report(cli, tmp_path):
    case = corpus.REPORTS / "ema-beside-model"
    cli("merge", case / "ckpt/0050000.pt", tmp_path / "out.safetensors", "--include", "ema.*")
    assert_same(tmp_path / "out.safetensors", case / "weights.safetensors")


@pytest.mark.parametrize("case", CASES)
def test_the_chosen_group_is_the_model(cli, tmp_path, case):
    tree, glob, expected = CASES[case]
    source, out = saved(tmp_path / "in.pt", tree), tmp_path / "out.safetensors"
    cli("merge", source, out, "--include", glob)
    assert_same(out, expected)
    assert cli("verify", source, out, "--include", glob, "--json").json["digests"].keys() == (
        expected.keys()
    )
    shown = cli("inspect", source, "--include", glob, "--json").json["tensors"]
    assert {name for name, own in shown.items() if own["kind"] == "weight"} == expected.keys()
    assert_same(dict(reshard.open(source, include=glob).full()), expected)
    cli("convert", source, tmp_path / "tree.pt", "--include", glob)
    cli("verify", source, tmp_path / "tree.pt", "--include", glob)


@pytest.mark.parametrize("case", ["ema", "ema-pytorch", "gan", "nested", "torchtitan"])
def test_a_group_of_a_sharded_checkpoint(cli, tmp_path, case):
    tree, glob, expected = CASES[case]
    cli("merge", saved(tmp_path / "in", tree), tmp_path / "out", "--include", glob)
    assert_same(tmp_path / "out", expected)


def test_a_group_becomes_the_model_of_another_format(cli, tmp_path):
    source = saved(tmp_path / "in.pt", {"model": MODEL, "ema": AVERAGED})
    cli("convert", source, tmp_path / "out", "--to", "dcp", "--fsdp", 2, "--include", "ema.*")
    assert_same(dcp.tree_in(tmp_path / "out")["model"], OTHER)


def test_a_group_in_deepspeeds_client_state(cli, tmp_path):
    source = corpus.copy_of("deepspeed-stage0", tmp_path)
    [file] = source.rglob("mp_rank_00_model_states.pt")
    torch.save(torch.load(file, weights_only=False) | {"ema": OTHER}, file)
    assert "--include 'ema.*'" in cli("merge", source, tmp_path / "model").stdout
    cli("merge", source, tmp_path / "out", "--include", "ema.*", "--names", "keep")
    assert_same(tmp_path / "out", OTHER)
    cli("verify", source, tmp_path / "out", "--include", "ema.*")


def test_inspect_lists_each_group_with_an_option_that_takes_it(cli, tmp_path):
    callbacks = {CALLBACK: {"weights": WIDER}}
    tree = {
        "model": MODEL,
        "ema": AVERAGED,
        "callbacks": callbacks,
        "rng": {"cpu": torch.ones(9).byte()},
    }
    source = saved(tmp_path / "in.pt", tree)
    groups, said = cli("inspect", source, "--json").json["groups"], cli("inspect", source).stdout
    assert [group["name"] for group in groups] == ["model", "ema", f"callbacks.{CALLBACK}.weights"]
    for group, expected in zip(groups[1:], (OTHER, WIDER), strict=True):
        assert f"--include {shlex.quote(group['include'])}" in said
        assert_same(dict(reshard.open(source, include=group["include"]).full()), expected)
    assert "Groups" not in cli("inspect", saved(tmp_path / "one.pt", {"model": MODEL})).stdout


def test_inspect_says_how_to_get_the_model_without_an_average_in_it(cli, tmp_path):
    source = saved(tmp_path / "in.pt", {"state_dict": MODEL | under("ema", EMA_PYTORCH)})
    assert "parameters  --exclude 'ema.*'\n" in cli("inspect", source).stdout
    cli("merge", source, tmp_path / "out", "--exclude", "ema.*")
    assert_same(tmp_path / "out", MODEL)


@pytest.mark.parametrize(
    ("tree", "status", "more"),
    [
        ({"model": MODEL, "ema": OTHER}, 0, ()),
        ({"ema": OTHER, "slow_ema": MODEL}, 1, ()),
        ({"ema": OTHER, "slow_ema": MODEL, "latent_avg": torch.ones(4)}, 1, ()),
        ({"model": MODEL, "ema": OTHER}, 1, ("--include", "average.*")),
    ],
)
def test_a_merge_says_how_to_get_another_group(cli, tmp_path, tree, status, more):
    source = saved(tmp_path / "in.pt", tree)
    said = cli("merge", source, tmp_path / "first", *more, status=status)
    assert "--include 'ema.*'" in said.stdout + said.stderr
    cli("merge", source, tmp_path / "out", "--include", "ema.*")
    assert_same(tmp_path / "out", OTHER)


@pytest.mark.parametrize(
    "tree",
    [
        {"ema": OTHER},
        {"params_ema": OTHER},
        {"state_dict_ema": OTHER, "epoch": 3},
        {"ema": AVERAGED, "step": torch.tensor(3), "rng_state": torch.ones(9).byte()},
        {"ema": EMA_PYTORCH},
        {"train_state": {"g_ema": OTHER}},
        {"g_ema": OTHER, "latent_avg": torch.ones(4)},
        {"ema": OTHER, "step": torch.tensor(3), "statistics": {"mean": torch.ones(3)}},
    ],
    ids=lambda tree: "+".join(tree),
)
def test_the_only_group_is_the_model(cli, tmp_path, tree):
    source = saved(tmp_path / "in.pt", tree)
    cli("merge", source, tmp_path / "out")
    assert_same(tmp_path / "out", OTHER)
    cli("verify", tmp_path / "out", source)
    cli("merge", source, tmp_path / "named", "--include", f"{next(iter(tree))}.*")
    assert_same(tmp_path / "named", OTHER)
    cli("convert", source, tmp_path / "same.pt")
    assert_same(dict(reshard.open(tmp_path / "same.pt").full()), OTHER)
    assert torch.load(tmp_path / "same.pt").keys() == tree.keys()


def test_the_only_group_may_be_a_dict_of_modules(cli, tmp_path):
    source = saved(tmp_path / "in.pt", {"ema": {"a": MODEL, "b": WIDER}})
    cli("merge", source, tmp_path / "out")
    assert_same(tmp_path / "out", under("a", MODEL) | under("b", WIDER))
    cli("merge", source, tmp_path / "part", "--exclude", "ema.b.*")
    assert_same(tmp_path / "part", under("a", MODEL))


@pytest.mark.parametrize(
    ("glob", "expected"), [("projection", {"projection": OTHER["0.weight"]}), ("seen.*", COUNTERS)]
)
def test_tensors_that_are_no_module(cli, tmp_path, glob, expected):
    tree = {"model": MODEL, "projection": OTHER["0.weight"], "seen": COUNTERS}
    source = saved(tmp_path / "in.pt", tree)
    cli("merge", source, tmp_path / "out", "--include", glob)
    assert_same(tmp_path / "out", expected)
    cli("verify", source, tmp_path / "out", "--include", glob)


@pytest.mark.parametrize(("model", "options"), [(MODEL, ("--include", "ema.*")), (None, ())])
def test_a_pickled_module_is_no_group(cli, tmp_path, model, options):
    source = saved(tmp_path / "in.pt", {"model": model, "ema": network(1)})
    command = "merge", source, tmp_path / "out", *options
    assert "Save its state_dict()" in cli(*command, status=1).stderr
    saved(source, {"model": model, "ema": network(1).state_dict()})
    cli(*command)
    assert_same(tmp_path / "out", OTHER)


def test_a_tree_of_parameters_stays_the_model_beside_its_average(cli, tmp_path):
    source = saved(tmp_path / "in.pt", {"model": as_tree(MODEL), "ema": as_tree(OTHER)})
    groups = cli("inspect", source, "--json").json["groups"]
    assert [group["name"] for group in groups] == ["model", "ema"]
    cli("merge", source, tmp_path / "out")
    assert_same(tmp_path / "out", MODEL)
    cli("merge", source, tmp_path / "ema", "--include", "ema.*")
    assert_same(tmp_path / "ema", OTHER)


class Scaled(nn.Linear):
    """A layer with extra state, as Transformer Engine's have."""

    def __init__(self, extra):
        super().__init__(2, 2)
        self.extra = extra

    def get_extra_state(self):
        return self.extra

    def set_extra_state(self, state):
        self.extra = state


def scaled(mark):
    extras = torch.tensor([mark, 1]).byte(), {"scale": mark}, None
    return nn.Sequential(*map(Scaled, extras))


@pytest.mark.parametrize(
    ("name", "options", "is_flat"),
    [
        ("in.pt", (), False),
        ("in.pt", ("--include", "ema.*"), False),
        ("in", ("--include", "ema.*"), True),
    ],
)
def test_extra_state_goes_with_its_own_group(cli, tmp_path, name, options, is_flat):
    model, average = scaled(1).state_dict(), scaled(2).state_dict()
    tree = (
        under("net", model) | under("ema", average) if is_flat else {"net": model, "ema": average}
    )
    assert not cli("merge", saved(tmp_path / name, tree), tmp_path / "out.pt", *options).stderr
    loaded = scaled(3)
    loaded.load_state_dict(torch.load(tmp_path / "out.pt"))
    assert comparable(loaded.state_dict()) == comparable(average if options else model)


def test_a_flat_file_keeps_its_names_until_a_group_is_named(cli, tmp_path):
    flat = COUNTERS | under("ema_model", OTHER)
    source = saved(tmp_path / "in.safetensors", flat)
    cli("merge", source, tmp_path / "all")
    assert_same(tmp_path / "all", flat)
    cli("merge", source, tmp_path / "out", "--include", "ema_model.*")
    assert_same(tmp_path / "out", OTHER)


@pytest.mark.parametrize("start", ["ema.", ""])
def test_other_options_take_either_name(cli, tmp_path, start):
    source, out = saved(tmp_path / "in.pt", {"model": MODEL, "ema": OTHER}), tmp_path / "out"
    options = "--include", "ema.*", "--exclude", f"{start}1.*"
    options += "--dtype", "bf16", "--keep-dtype", f"{start}2.*"
    cli("merge", source, out, *options)
    kept = {name: tensor for name, tensor in OTHER.items() if name[0] != "1"}
    assert_same(out, {n: t.bfloat16() if n[0] == "0" else t for n, t in kept.items()})
    cli("verify", source, out, *options)
    rules = [f'"{start}0.weight" -> first']
    assert_same(
        {"first": reshard.open(source, include="ema.*", rules=rules)["first"][...]},
        {"first": OTHER["0.weight"]},
    )


@pytest.mark.parametrize(
    ("globs", "expected"),
    [
        (("ema.*", "critic.*"), under("ema", OTHER) | under("critic", WIDER)),
        (("model.*", "ema.*"), under("model", MODEL) | under("ema", OTHER)),
        (("?.*", "ema.*"), MODEL | under("ema", OTHER)),
    ],
)
def test_two_groups_keep_their_prefixes(cli, tmp_path, globs, expected):
    source = saved(tmp_path / "in.pt", {"model": MODEL, "ema": OTHER, "critic": WIDER})
    options = [word for glob in globs for word in ("--include", glob)]
    cli("merge", source, tmp_path / "out", *options)
    assert_same(tmp_path / "out", expected)
    found = cli("verify", source, tmp_path / "out", *options, "--json").json
    assert found["digests"].keys() == expected.keys()


def test_a_glob_of_the_models_names_chooses_no_group(cli, tmp_path):
    source = saved(tmp_path / "in.pt", {"model": MODEL, "ema": OTHER})
    cli("merge", source, tmp_path / "out", "--include", "*.bias")
    assert_same(tmp_path / "out", {n: t for n, t in MODEL.items() if n.endswith(".bias")})


def test_verify_compares_the_group_of_both_sides(cli, tmp_path):
    one = saved(tmp_path / "1.pt", {"G": MODEL, "D": WIDER, "ema": OTHER})
    other = saved(tmp_path / "2.pt", {"G": OTHER, "D": WIDER, "ema": OTHER})
    cli("verify", one, other, "--include", "ema.*")
    cli("verify", one, other, "--include", "G.*", status=1)
    cli("merge", one, tmp_path / "flat", "--state", "all")
    cli("verify", one, "--save", tmp_path / "digests.json")
    for side in ("flat", "digests.json"):
        for glob in ("G.*", "ema.*"):
            cli("verify", one, tmp_path / side, "--include", glob)
        cli("verify", other, tmp_path / side, "--include", "G.*", status=1)


def test_convert_leaves_a_group_in_its_container(cli, tmp_path):
    source = saved(tmp_path / "in.pt", {"model": MODEL, "ema": AVERAGED, "epoch": 3})
    cli("convert", source, tmp_path / "out.pt", "--include", "ema.*")
    assert comparable(torch.load(tmp_path / "out.pt")) == comparable({"ema": AVERAGED, "epoch": 3})


@pytest.mark.parametrize(
    ("average", "key"),
    [
        ({"decay": 0.9, "shadow_params": list(TRAINED.values())}, "shadow_params.0"),
        (LIT_EMA, "0weight"),
    ],
)
def test_names_that_are_not_recorded_are_not_guessed(cli, tmp_path, average, key):
    source = saved(tmp_path / "in.pt", {"model": WIDER, "ema": average})
    command = "merge", source, tmp_path / "out", "--include", "ema.*"
    said = cli(*command, status=1).stderr
    assert key in said and "--rules" in said and "--names keep" in said
    cli(*command, "--names", "keep")
    assert torch.equal(stored(tmp_path / "out")[key], OTHER["0.weight"])
    (tmp_path / "rules").write_text(f'"{key}" -> "0.weight"')
    cli(*command, "--rules", tmp_path / "rules", "--overwrite")
    assert torch.equal(stored(tmp_path / "out")["0.weight"], OTHER["0.weight"])


def test_an_average_without_buffers(cli, tmp_path):
    source = saved(tmp_path / "in.pt", {"model": MODEL, "ema": TRAINED})
    said = cli("merge", source, tmp_path / "ema", "--include", "ema.*").stderr
    assert "1.running_mean" in said and "strict=False" in said
    cli("merge", source, tmp_path / "model")
    model = network(5)
    model.load_state_dict(stored(tmp_path / "model"))
    model.load_state_dict(stored(tmp_path / "ema"), strict=False)
    assert_same(dict(model.state_dict()), MODEL | TRAINED)


@pytest.mark.parametrize("file", ["model.safetensors", "nested.pt"])
def test_a_known_model_beside_its_average(cli, tmp_path, file):
    folder = corpus.checkpoint("hf-safetensors")
    weights = stored(folder)
    average = {name: tensor + 1 for name, tensor in weights.items()}
    tree = (
        {"model": weights, "ema": average}
        if file == "nested.pt"
        else weights | under("ema", average)
    )
    (tmp_path / "in").mkdir()
    shutil.copy(folder / "config.json", tmp_path / "in")
    source = saved(tmp_path / "in" / file, tree).parent
    assert "--include 'ema.*'" in cli("merge", source, tmp_path / "model").stdout
    assert_same(tmp_path / "model", weights)
    cli("verify", source, tmp_path / "model")
    assert not cli("merge", source, tmp_path / "ema", "--include", "ema.*").stderr
    assert_same(tmp_path / "ema", average)
    assert (tmp_path / "ema/config.json").exists()
    cli("convert", source, tmp_path / "cut", "--to", "megatron", "--include", "ema.*")
    cli("verify", tmp_path / "cut", tmp_path / "ema")


@pytest.mark.parametrize(
    ("prefixes", "options", "listed"),
    [
        (("student", "teacher"), ("--include", "teacher.*"), ["student", "teacher"]),
        (("student", "teacher"), ("--exclude", "student.*"), ["student", "teacher"]),
        (("old", "new"), ("--include", "new.*"), ["state_dict"]),
    ],
)
def test_one_of_two_copies_of_a_known_model(cli, tmp_path, prefixes, options, listed):
    folder = corpus.checkpoint("hf-safetensors")
    weights = stored(folder)
    changed = {name: tensor + 1 for name, tensor in weights.items()}
    tree = {"state_dict": under(prefixes[0], weights) | under(prefixes[1], changed)}
    source, config = saved(tmp_path / "in.pt", tree), ("--config", folder / "config.json")
    assert [g["name"] for g in cli("inspect", source, *config, "--json").json["groups"]] == listed
    cli("merge", source, tmp_path / "out", *config, *options)
    assert_same(tmp_path / "out", changed)
    cli("verify", source, tmp_path / "out", *config, *options)
    cli("verify", source, folder, *config, *options, status=1)


def test_a_container_that_is_also_the_start_of_names(cli, tmp_path):
    weights = under("model", MODEL) | {"lm_head.weight": torch.ones(2, 2)}
    source = saved(tmp_path / "in.pt", {"model": weights, "ema": weights})
    said = cli("merge", source, tmp_path / "part", "--include", "model.*").stderr
    assert "lm_head.weight" in said and "needs no --include" in said
    cli("merge", source, tmp_path / "out")
    assert_same(tmp_path / "out", weights)


@pytest.mark.parametrize("key", ["model", "ema"])
def test_a_group_of_placeholders_is_refused(cli, tmp_path, key):
    empty = {name: torch.ones(0) for name in TRAINED}
    source = saved(tmp_path / "in.pt", {"model": MODEL, "ema": OTHER} | {key: empty})
    cli("merge", source, tmp_path / "out", "--include", f"{key}.*", status=1)
    other, expected = ("ema", OTHER) if key == "model" else ("model", MODEL)
    cli("merge", source, tmp_path / "out", "--include", f"{other}.*")
    assert_same(tmp_path / "out", expected)
