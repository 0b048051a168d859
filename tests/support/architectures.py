"""What reshard must get right of any architecture, with the real transformers as the judge."""

import copy
import functools
import json
import re
import shutil
import tempfile
import warnings
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as torch_dcp
import transformers
from safetensors.torch import save_file
from transformers.conversion_mapping import get_model_conversion_mapping

import reshard
from tests.oracles.architectures import Size, architectures, cuts_for_two_ranks, record, tiny
from tests.support import dcp
from tests.support.tensors import assert_same, stored

SIZES = {
    "deep": Size(12, head_dim=8, mlp=40, experts=12, expert_mlp=16, vocab=96, tied=False, hole=10),
    "square": Size(2, 4, 4, 8, mlp=48, experts=6, expert_mlp=32, vocab=72, tied=True, hole=0),
    "usual": Size(),
}
CLASSES = {f"{kind}.{task}": (kind, name) for kind, task, name in architectures()}
_SCRATCH = tempfile.TemporaryDirectory(prefix="architectures-")


class Case:
    """A tiny model in the forms that tests/oracles/architectures.py describes."""

    def __init__(self, name, size, folder):
        self.folder, self.hf, self.dcp = folder, folder / "hf", folder / "dcp"
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            record(tiny(*CLASSES[name], size), size, folder)
        self.facts = json.loads((folder / "facts.json").read_text())
        self.live, self.saved = stored(folder / "live.safetensors"), stored(self.hf)
        self.model_class = getattr(transformers, self.facts["model_class"])
        self.config = json.loads((self.hf / "config.json").read_text())

    def new_model(self, config_folder=None):
        return self.model_class(
            self.model_class.config_class.from_pretrained(config_folder or self.hf)
        )

    def loaded(self, folder):
        """The live weights that transformers gets from a folder."""
        return dict(self.model_class.from_pretrained(folder).state_dict())

    def as_folder(self, folder, weights=None, **changes):
        """A Hugging Face folder with other weights, or other settings. None removes a setting."""
        folder.mkdir(parents=True)
        config = {k: v for k, v in (self.config | changes).items() if changes.get(k, 0) is not None}
        (folder / "config.json").write_text(json.dumps(config))
        weights = {name: own.contiguous().clone() for name, own in (weights or self.saved).items()}
        save_file(weights, folder / "model.safetensors", {"format": "pt"})
        return folder

    def as_dcp(self, folder, state):
        dcp.save(state, folder)
        shutil.copy(self.hf / "config.json", folder)
        return folder


@functools.cache
def case(name, size="usual"):
    """A case that no test may change."""
    transformers.logging.disable_progress_bar()
    return Case(name, SIZES[size], Path(tempfile.mkdtemp(dir=_SCRATCH.name)))


def weights_in(folder):
    tensors = dcp.tensors_of(folder)
    return {key[len("model.") :]: own for key, own in tensors.items() if key.startswith("model.")}


def assert_quiet(report):
    """A sound model gets no warning, and keeps its config."""
    # With square experts, shapes cannot rule out that a family's matrices are Paddle's.
    assert not [own for own in report.warnings if "Shapes cannot tell" not in own]
    assert not [note for note in report.notes if "Changed the config" in note]


def merge_equals_save_pretrained(case, out):
    for source in (case.dcp, case.hf):
        assert_quiet(reshard.merge(source, out / source.name))
        assert_same(out / source.name, case.saved)
    assert reshard.verify(case.dcp, case.hf).ok
    assert reshard.verify(case.hf, case.dcp).ok


def dcp_loads_into_the_live_model(case, out):
    assert_quiet(reshard.convert(case.hf, out / "dcp", to="dcp"))
    state = case.new_model().state_dict()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch_dcp.load({"model": state}, checkpoint_id=out / "dcp", no_dist=True)
    assert_same(dict(state), case.live)
    assert weights_in(out / "dcp").keys() == case.live.keys()


def bf16_spares_what_transformers_does(case, out):
    reshard.merge(case.dcp, out / "hf", dtype="bf16")
    reshard.convert(case.hf, out / "dcp", to="dcp", dtype="bf16")
    for weights in (stored(out / "hf"), weights_in(out / "dcp")):
        wide = {name for name, tensor in weights.items() if tensor.dtype == torch.float32}
        assert wide == weights.keys() & case.facts["fp32"]


def cuts_in(folder):
    """By name, the axis that is cut and the number of pieces."""
    return {
        key.removeprefix("model."): [axis, count]
        for key, chunks in dcp.chunks_of(folder).items()
        for axis in range(len(chunks[0][0]))
        if (count := len({offsets[axis] for offsets, _, _ in chunks})) > 1
    }


def tp_follows_the_plan(case, out):
    if not case.facts["tp_plan"]:
        return
    reshard.convert(case.hf, out / "dcp", to="dcp", tp=2)
    cuts = {name: [axis, 2 * parts] for name, (axis, parts) in case.facts["cuts"].items()}
    assert cuts_in(out / "dcp") == cuts
    assert_same(weights_in(out / "dcp"), case.live)
    reshard.convert(case.hf, out / "verl", to="verl", tp=2)
    assert_same(dict(reshard.open(out / "verl").full()), case.live)


def a_missing_layer_is_named(case, out):
    if hole := case.facts["hole"]:
        with pytest.raises(reshard.ConversionError, match=f"lacks .*{re.escape(hole)}\\b"):
            reshard.merge(case.folder / "dcp-holed", out / "hf")
        assert not (out / "hf").exists()


def ep_and_pp_follow_the_plans(case, out):
    with torch.device("meta"):
        model = case.new_model()
    experts = model.ep_plan and cuts_for_two_ranks(model, ep_size=2, tp_plan={})
    if any(case.live[name].ndim == 3 for name in experts):
        reshard.convert(case.hf, out / "ep", to="dcp", ep=2)
        assert cuts_in(out / "ep") == {name: [axis, 2] for name, (axis, _) in experts.items()}
    modules = dict(model.named_modules())
    stacks = [own for own in model.pp_plan if isinstance(modules.get(own), torch.nn.ModuleList)]
    if stacks:
        reshard.convert(case.hf, out / "pp", to="dcp", pp=2)
        files = {key[len("model.") :]: own[0][2] for key, own in dcp.chunks_of(out / "pp").items()}
        for stack in stacks:
            for at, layer in enumerate(modules[stack]):
                stage = int(2 * at >= len(modules[stack]))
                held = {files[f"{stack}.{at}.{name}"] for name, _ in layer.named_parameters()}
                assert held == {f"__{stage}_0.distcp"}
        assert files.get("lm_head.weight", "__1_0.distcp") == "__1_0.distcp"


def the_published_form_is_read(case, out):
    """transformers writes it when it undoes every conversion, as for a model that it has loaded."""
    model = case.new_model()
    model.load_state_dict(case.live)
    model._weight_conversions = get_model_conversion_mapping(model, add_legacy=False)
    model.save_pretrained(out / "published")
    published = stored(out / "published")
    if published.keys() == case.saved.keys():
        return
    loaded = case.loaded(out / "published")
    if not all(torch.equal(loaded[name], own) for name, own in case.live.items()):
        return  # No such folder is about: transformers does not read it itself.
    reshard.convert(out / "published", out / "dcp", to="dcp")
    assert_same(weights_in(out / "dcp"), case.live)
    reshard.merge(out / "published", out / "hf")
    assert_same(out / "hf", case.saved)
    assert reshard.verify(case.dcp, out / "published").ok


def optimizer_state_takes_the_same_moves(case, out):
    with torch.device("meta"):
        trained = [name for name, _ in case.new_model().named_parameters()]
    trained = [name for name in trained if name not in case.facts["unsaved"]]
    state = {
        name: {
            "exp_avg": 2 * case.live[name],
            "exp_avg_sq": 4 * case.live[name],
            "step": torch.ones(()),
        }
        for name in trained
    }
    groups = [{"params": trained, "lr": 1e-3, "betas": (0.9, 0.99), "eps": 1e-8, "weight_decay": 0}]
    whole = {"model": case.live, "optimizer": {"state": state, "param_groups": groups}}
    reshard.merge(case.as_dcp(out / "run", whole), out / "hf", state="all")
    merged = stored(out / "hf")
    moments = {
        name[: -len(".exp_avg")]: own for name, own in merged.items() if name.endswith(".exp_avg")
    }
    assert_same(moments, {name: 2 * case.saved[name] for name in moments})
    reshard.convert(out / "run", out / "again", names="hf")
    assert dcp.tree_in(out / "again")["optimizer"]["param_groups"][0]["params"] == trained
    reshard.merge(out / "hf", out / "live.pt", state="all")
    back = dict(reshard.open(out / "live.pt").full())
    assert_same(back, case.live)
    assert reshard.verify(out / "hf", out / "run", state="all").ok


def any_wrapper_is_seen_through(case, out):
    wrapped = {f"policy.net.{name}": tensor for name, tensor in case.live.items()}
    source = case.as_dcp(out / "run", {"model": wrapped | {"critic.weight": torch.ones(1, 4)}})
    report = reshard.merge(source, out / "hf")
    assert_same(out / "hf", case.saved | {"critic.weight": torch.ones(1, 4)})
    assert any("critic.weight" in warning for warning in report.warnings)


def an_unstated_tie_is_the_classes(case, out):
    def unstated(values):
        inner = {
            key: unstated(own)
            for key, own in values.items()
            if key.endswith("_config") and isinstance(own, dict)
        }
        return {key: own for key, own in (values | inner).items() if key != "tie_word_embeddings"}

    (out / "given").mkdir(parents=True)
    (out / "given/config.json").write_text(json.dumps(unstated(copy.deepcopy(case.config))))
    model = case.new_model(out / "given")
    model.save_pretrained(out / "theirs")
    source = dcp.save({"model": model.state_dict()}, out / "run")
    reshard.merge(source, out / "ours", config=out / "given/config.json")
    assert stored(out / "ours").keys() == stored(out / "theirs").keys()


def load_fills_the_live_model(case, out):
    model = case.new_model()
    reshard.load(model, case.hf)
    assert_same(dict(model.state_dict()), case.live)
    assert_same(dict(reshard.open(case.dcp, names="hf").full()), case.saved)


FIVE_QUESTIONS = [
    merge_equals_save_pretrained,
    dcp_loads_into_the_live_model,
    bf16_spares_what_transformers_does,
    tp_follows_the_plan,
    a_missing_layer_is_named,
]
FURTHER_QUESTIONS = [
    ep_and_pp_follow_the_plans,
    the_published_form_is_read,
    optimizer_state_takes_the_same_moves,
    any_wrapper_is_seen_through,
    an_unstated_tie_is_the_classes,
    load_fills_the_live_model,
]
