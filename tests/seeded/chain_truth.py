"""What a chain's checkpoint must hold, kept in torch tensors that reshard never touched."""

from fnmatch import fnmatchcase
from typing import NamedTuple

import torch

from tests.support.tensors import bits

MOMENTS = ("exp_avg", "exp_avg_sq")
_SLOTS = {
    **{slot: slot for slot in (*MOMENTS, "master", "step")},
    "moment1_0": "exp_avg",
    "moment2_0": "exp_avg_sq",
    "w_0": "master",
    "beta1_pow_acc_0": "beta1_power",
    "beta2_pow_acc_0": "beta2_power",
}


class Move(NamedTuple):
    """One statement of a file of rules."""

    old: str
    new: str
    transposes: bool

    def __str__(self):
        return f"'{self.old}'{'^T' if self.transposes else ''} -> '{self.new}'"


class Truth(NamedTuple):
    weights: dict[str, torch.Tensor]
    state: dict[str, dict[str, torch.Tensor]]
    """By weight, then by torch's name for the slot."""

    @classmethod
    def of(cls, tensors):
        """From the names in a safetensors file, where state is `<weight>.<slot>`."""
        weights, state = {}, {}
        for name, tensor in tensors.items():
            weight, _, slot = name.rpartition(".")
            if slot in _SLOTS and weight in tensors:
                state.setdefault(weight, {})[_SLOTS[slot]] = tensor
            else:
                weights[name] = tensor
        return cls(weights, state)

    def matching(self, globs):
        return {name for name in self.weights if any(fnmatchcase(name, glob) for glob in globs)}

    def only(self, names):
        return Truth(
            {name: tensor for name, tensor in self.weights.items() if name in names},
            {name: slots for name, slots in self.state.items() if name in names},
        )

    @property
    def has_moments(self):
        return any(MOMENTS[0] in slots for slots in self.state.values())

    def without_moments(self):
        """The masters stay, since an earlier step may have made them the weights."""
        masters = {name: s["master"] for name, s in self.state.items() if "master" in s}
        return self._replace(state={name: {"master": master} for name, master in masters.items()})

    def moved(self, moves):
        weights, state = dict(self.weights), dict(self.state)
        for old, new, transposes in moves:
            turn = torch.t if transposes else torch.clone
            weights[new] = turn(weights.pop(old))
            if old in state:
                state[new] = {slot: turn(tensor) for slot, tensor in state.pop(old).items()}
        return Truth(weights, state)


def differences(found, truth):
    """A line for each way in which `found` is not `truth`."""
    lines = [f"{name} is missing" for name in truth.weights if name not in found.weights]
    lines += [f"{name} is unexpected" for name in found.weights if name not in truth.weights]
    for name in truth.weights:
        if name in found.weights:
            lines += _differences_of(name, found, truth)
    return lines


def _differences_of(name, found, truth):
    weight, true_weight = found.weights[name], truth.weights[name]
    slots, true_slots = found.state.get(name, {}), truth.state.get(name, {})
    master = true_slots.get("master", true_weight)
    pairs = {}
    # A target that keeps no masters gets them as its weights, and one that needs them makes them.
    if "master" in slots:
        pairs[f"{name}.master"] = slots["master"], master
    may_be_rounded = "master" in slots or not truth.has_moments
    is_rounded = may_be_rounded and _fault(weight, true_weight) is None
    pairs[name] = weight, true_weight if is_rounded else master
    if "step" in slots and "step" in true_slots and slots["step"] != true_slots["step"]:
        yield f"{name}.step is {slots['step']}, not {true_slots['step']}"
    for slot in MOMENTS:
        if slot in slots and slot in true_slots:
            pairs[f"{name}.{slot}"] = slots[slot], true_slots[slot]
        elif slot in slots or slot in true_slots:
            yield f"{name}.{slot} is {'unexpected' if slot in slots else 'missing'}"
    for label, (tensor, expected) in pairs.items():
        if fault := _fault(tensor, expected):
            yield f"{label} {fault}"


def _fault(tensor, expected):
    # DeepSpeed, Megatron and Paddle hold some 16-bit tensors as float32, which loses nothing.
    if tensor.dtype == torch.float32 and expected.dtype in (torch.bfloat16, torch.float16):
        expected = expected.float()
    if tensor.dtype != expected.dtype:
        return f"is {tensor.dtype}, not {expected.dtype}"
    if tensor.shape != expected.shape:
        return f"has the shape {list(tensor.shape)}, not {list(expected.shape)}"
    if bits(tensor) == bits(expected):
        return None
    if tensor.ndim == 2 and bits(tensor.T) == bits(expected):
        return "is transposed"
    return f"differs in {int((tensor != expected).sum())} of {tensor.numel()} elements"
