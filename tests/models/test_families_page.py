"""docs/families.md: its commands print what it shows, and its files give the right weights."""

import re
import shlex
from contextlib import redirect_stderr, redirect_stdout
from io import StringIO

import numpy as np
import pytest
import torch

from reshard._cli import run
from reshard._models.data_files import SHIPPED, parse_file
from reshard._models.derived_configs import shared_recipes
from reshard._models.expressions import EVERYWHERE
from reshard._models.families import Description, NameGroup, Recipe, _usual_names, shared_blocks
from reshard._models.model import CONFIG_FUNCTIONS
from reshard._models.name_rules import Order
from reshard._models.roles import Block, Module, RotaryRows
from tests.support import own_models
from tests.support.corpus import TESTS
from tests.support.folders import working_in
from tests.support.own_models import HIDDEN, PAGE, VOCAB
from tests.support.processes import python
from tests.support.tensors import assert_same

TOY = TESTS / "design/families/toy_hybrid.toml"


@pytest.fixture(scope="module")
def work(tmp_path_factory):
    """The folder in which a user has followed the page."""
    folder = own_models.in_folder(tmp_path_factory.mktemp("page"))
    sessions = "".join(re.findall(r"```console\n(.*?)```", PAGE.read_text(), re.S))
    for command, shown in re.findall(r"^\$ reshard (.*)\n((?:[^$].*\n)*)", sessions, re.M):
        with working_in(folder), redirect_stdout(output := StringIO()), redirect_stderr(output):
            status = run(shlex.split(command))
        assert status == shown.startswith("error"), output.getvalue()
        assert " ".join(shown.split()) in " ".join(output.getvalue().split())
        assert "warning" not in output.getvalue()
    return folder


def test_acme_comes_back(work):
    assert_same(work / "acme-again", own_models.acme_weights())


def test_acme_in_megatron_is_the_qwen3_that_it_was_made_from(cli, work, tmp_path):
    options = "--config", own_models.save(tmp_path / "qwen3", {}, own_models.QWEN3_CONFIG)
    cli("merge", work / "acme-megatron", tmp_path / "out", *options)
    assert_same(tmp_path / "out", own_models.qwen3_weights())


@pytest.mark.framework
@pytest.mark.long
def test_megatron_gives_acme_the_logits_of_transformers(work, tmp_path):
    from tests.support.models import loaded, logits_of

    qwen3 = own_models.save(tmp_path / "qwen3", own_models.qwen3_weights(), own_models.QWEN3_CONFIG)
    oracle = TESTS / "oracles/megatron_logits.py"
    python(oracle, work / "acme-megatron", qwen3 / "config.json", tmp_path / "logits.npy")
    np.testing.assert_allclose(
        np.load(tmp_path / "logits.npy"), logits_of(loaded(qwen3)), atol=2e-4
    )


def hydra_layer_on_rank(own, rank):
    def half(tensor, axis=0):
        return tensor.chunk(2, axis)[rank]

    def halves(tensor, parts):
        return torch.cat([half(part) for part in tensor.chunk(parts)])

    mlp = {
        "mlp.linear_fc1.layer_norm_weight": own["norm2.weight"],
        "mlp.linear_fc1.weight": halves(own["ffn.0.weight"], 2),
        "mlp.linear_fc2.weight": half(own["ffn.2.weight"], 1),
    }
    if "conv.filter" in own:
        return mlp | {
            "conv.norm.weight": own["norm1.weight"],
            "conv.in_proj.weight": halves(own["conv.in_proj.weight"], 3),
            "conv.filter": half(own["conv.filter"]),
            "conv.out_proj.weight": half(own["conv.out_proj.weight"], 1),
        }
    by_head = own["attn.qkv.weight"].reshape(3, 8, -1, HIDDEN).transpose(0, 1)
    return mlp | {
        "self_attention.linear_qkv.layer_norm_weight": own["norm1.weight"],
        "self_attention.linear_qkv.weight": half(by_head).flatten(0, 2),
        "self_attention.linear_proj.weight": half(own["attn.out.weight"], 1),
    }


@pytest.mark.parametrize("rank", [0, 1])
@pytest.mark.parametrize("stage", [0, 1])
def test_each_rank_of_hydra_has_its_slices(work, rank, stage):
    weights = own_models.hydra_weights()
    padded = torch.cat([weights["net.tokens.weight"], torch.zeros(256 - VOCAB, HIDDEN)])
    expected = {"embedding.word_embeddings.weight": padded.chunk(2)[rank]}
    if stage:
        expected = {"output_layer.weight": padded.chunk(2)[rank]}
        expected["decoder.final_layernorm.weight"] = weights["net.norm.weight"]
    for layer in range(2):
        at = f"net.blocks.{2 * stage + layer}."
        own = {name.removeprefix(at): t for name, t in weights.items() if name.startswith(at)}
        held = hydra_layer_on_rank(own, rank)
        expected |= {f"decoder.layers.{layer}.{name}": tensor for name, tensor in held.items()}
    path = work / f"hydra-megatron/release/mp_rank_{rank:02d}_{stage:03d}/model_optim_rng.pt"
    assert_same(dict(torch.load(path)["model"]), expected)


def test_the_other_examples_come_from_working_files():
    files = [path.read_text() for path in (TOY, *SHIPPED.glob("families/*.toml"))]
    pages = "".join(page.read_text() for page in PAGE.parent.glob("famil*.md"))
    examples = re.findall(r"```toml\n(?!# )(.*?)```", pages, re.S)
    assert examples
    for example in examples:
        assert any(example in text for text in files), example


def test_the_reference_is_complete():
    words = set(re.findall(r"\w+", " ".join(re.findall(r"`([^`\n]+)`", PAGE.read_text()))))
    records = Description, NameGroup, Recipe, Block, Module, RotaryRows
    keys = {key for record in records for key in record._fields} - {"roles"}
    functions = {name for recipe in shared_recipes().values() for name in recipe.functions}
    shared, orders = shared_blocks(), {order.name.lower() for order in Order}
    blocks = shared.blocks.keys() - {"balancing"}  # It is for one trainer's buffer.
    expected = {*keys, *functions, *CONFIG_FUNCTIONS, *EVERYWHERE, *orders, *blocks, *shared.sizes}
    assert not expected - words


def test_the_shipped_names_pass_the_checks_of_a_users():
    assert _usual_names(checks=True) == _usual_names()


def test_the_shipped_blocks_and_families_pass_the_checks_of_a_users(tmp_path):
    text = (SHIPPED / "blocks.toml").read_text()
    blocks = parse_file(tmp_path / "blocks.toml", text, type(shared_blocks())).blocks
    assert blocks.keys() == shared_blocks().blocks.keys()
    for path in (SHIPPED / "families").glob("*.toml"):
        assert parse_file(tmp_path / path.name, path.read_text(), Description).model_types
