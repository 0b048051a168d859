"""The tiny families' cases and training state, and comparisons of what is made of them."""

import functools
import re
import shutil
from fnmatch import fnmatch
from typing import NamedTuple

import torch
from safetensors.torch import save_file

import reshard
from tests.support.megatron import step_folder
from tests.support.tensors import stored
from tests.support.tiny_families import TINY, saved
from tests.support.torch_files import load_leniently

MOMENTS = {"exp_avg": lambda weight: weight / -4, "exp_avg_sq": lambda weight: weight * weight}
_USUAL = {
    "bridge": ["0.8.0"],
    "specs": ["megatron", "megatron-local"],
    "layouts": [{"tp": 2, "pp": 2}],
    "vocab_multiple": 8,
    "mappings": True,
    "logits": True,
    "record": True,
    "settings": {},
    "stand_ins": [],
    "without": [],
    "untrained": ["*.e_score_correction_bias"],
}


class Case(NamedTuple):
    family: str
    spec: str
    layout: dict
    judge: dict

    @property
    def title(self):
        return "-".join([self.spec, *(f"{axis}{size}" for axis, size in self.layout.items())])

    def convert(self, source, destination, **options):
        usual = {"names": self.spec, "vocab_multiple": self.judge["vocab_multiple"], **self.layout}
        reshard.convert(source, destination, **usual | self.judge.get("options", {}) | options)
        return destination


def table_of(family, release=None):
    """A family's `[judge]`, with what it says of a release: by default the first that it lists."""
    table = _USUAL | TINY[family].get("judge", {})
    table |= table.get(release or next(iter(table["bridge"]), ""), {})
    return table | {"mappings": table["mappings"] and "provider" not in table}


def cases_of(family, release=None):
    table = table_of(family, release)
    return [Case(family, spec, one, table) for spec in table["specs"] for one in table["layouts"]]


def rank_folder(layout, place):
    later = "".join(f"_{place[axis]:03d}" for axis in ("pp", "ep") if layout.get(axis, 1) > 1)
    return f"mp_rank_{place['tp']:02d}{later}"


@functools.cache
def weights_of(family):
    return {name: tensor.bfloat16() for name, tensor in stored(saved(family)).items()}


def with_config(family, name, tensors):
    folder = saved(family).parent.with_name(f"{family}-{name}")
    folder.mkdir()
    shutil.copy(saved(family) / "config.json", folder)
    if tensors:
        save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder


@functools.cache
def published(family):
    """The model's folder in bfloat16."""
    return with_config(family, "bfloat16", weights_of(family))


@functools.cache
def zeros(family):
    return with_config(family, "zeros", {k: t * 0 for k, t in weights_of(family).items()})


def state_of(family):
    untrained = table_of(family)["untrained"]
    return {
        name: {slot: function(weight.float()) for slot, function in MOMENTS.items()}
        for name, weight in weights_of(family).items()
        if not any(fnmatch(name, pattern) for pattern in untrained)
    }


@functools.cache
def trained(family):
    """A file with the model and AdamW's state, in which each moment is a function of its weight."""
    weights, state = weights_of(family), state_of(family)
    groups = [
        {"lr": 0.01, "betas": (0.9, 0.999), "eps": 1e-8, "weight_decay": decay}
        | {"params": [name for name in state if (weights[name].ndim > 1) == bool(decay)]}
        for decay in (0.1, 0.0)
    ]
    state = {name: {"step": torch.tensor(1.0), **slots} for name, slots in state.items()}
    path = with_config(family, "trained", {}) / "run.pt"
    torch.save({"model": weights, "optimizer": {"state": state, "param_groups": groups}}, path)
    return path


def assert_merges(family, source, scratch, with_state):
    """Buffers that Megatron keeps in float32 come back in it."""
    options = {"config": published(family), "state": "all" if with_state else "model"}
    reshard.merge(source, scratch / "merged", **options)
    expected = {name: tensor.float() for name, tensor in weights_of(family).items()}
    for name, slots in state_of(family).items() if with_state else ():
        expected |= {f"{name}.{slot}": tensor for slot, tensor in slots.items()}
        expected[f"{name}.master"] = expected[name]
    found = stored(scratch / "merged").items()
    assert_equal({name: t.float() for name, t in found if not name.endswith(".step")}, expected)


def assert_equal(found, expected):
    """Names all that differs, which is what the author of a family needs to see."""
    assert expected, "nothing to compare"
    problems = {
        "missing": sorted(expected.keys() - found.keys()),
        "surplus": sorted(found.keys() - expected.keys()),
        "different": [
            f"{name} {list(found[name].shape)}, expected {list(tensor.shape)}"
            for name, tensor in expected.items()
            if name in found and not torch.equal(found[name], tensor)
        ],
    }
    lines = [f"{kind}: {name}" for kind, names in problems.items() for name in names[:12]]
    if lines:
        raise AssertionError("\n".join(lines))


def _ungrouped(name):
    """Grouped GEMMs, which give experts other names, are a choice of the job."""
    return re.sub(r"experts\.(linear_fc\d\.[a-z]+)(\d+)$", r"experts.local_experts.\2.\1", name)


def rank_tensors(folder, rename=_ungrouped):
    """The tensors of a legacy checkpoint in float32, by rank, chunk and name."""
    return {
        f"{path.parent.name} {chunk} {rename(name)}": tensor.float() + 0.0  # No -0.0 is left.
        for path in sorted(step_folder(folder).glob("*/model_optim_rng.pt"))
        for chunk, tensors in load_leniently(path).items()
        if re.fullmatch(r"model\d*", chunk)
        for name, tensor in tensors.items()
        if "_extra_state" not in name and tensor is not None
    }
