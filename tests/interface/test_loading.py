"""`load` fills all that its target holds, or raises."""

import dataclasses
from types import SimpleNamespace

import pytest
import torch
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

import reshard
from tests.support import dcp
from tests.support.tensors import assert_same, comparable


def module():
    return torch.nn.Sequential(torch.nn.Linear(2, 3), torch.nn.BatchNorm1d(3))


@dataclasses.dataclass(slots=True)
class Slotted:
    net: object


@pytest.mark.parametrize(
    ("saved_as", "given_as"),
    [
        (lambda m: {"model": m}, None),
        (lambda m: {"app": {"model": m}}, None),
        (lambda m: {"models": [m]}, None),
        (lambda m: {"models": [m]}, lambda m: {"models": (m,)}),
        (lambda m: {"run": {"net": m}}, lambda m: {"run": SimpleNamespace(net=m)}),
        (lambda m: {"run": {"net": m}}, lambda m: {"run": Slotted(m)}),
    ],
    ids=["dict", "nested", "list", "tuple", "attribute", "slot"],
)
def test_modules_within_the_target(tmp_path, saved_as, given_as):
    old, new = module(), module()
    dcp.save(saved_as(old.state_dict()), tmp_path)
    assert reshard.load((given_as or saved_as)(new), tmp_path).tensors == 7
    assert_same(new.state_dict(), old.state_dict())


def test_tensors_in_a_list_and_beside_the_model(tmp_path):
    def state():
        return {"model": module(), "head": torch.nn.Linear(3, 1), "queue": [torch.rand(2)] * 2}

    old, new = state(), state()
    dcp.save(old, tmp_path)
    reshard.load(new, tmp_path)
    assert_same(new["head"].state_dict(), old["head"].state_dict())
    assert torch.equal(new["queue"][1], old["queue"][1])


def test_a_module_whose_state_dict_holds_copies(tmp_path):
    def copy_all(_, state, *rest):
        state.update({name: tensor.clone() for name, tensor in state.items()})

    old, new = module(), module()
    new.register_state_dict_post_hook(copy_all)
    reshard.load(new, dcp.save(old.state_dict(), tmp_path))
    assert_same(new.state_dict(), old.state_dict())


class AppState:
    def __init__(self):
        self.model = module()
        self.optimizer = torch.optim.AdamW(self.model.parameters())

    def state_dict(self):
        model, optim = get_state_dict(self.model, self.optimizer)
        return {"model": model, "optim": optim}

    def load_state_dict(self, state):
        set_state_dict(
            self.model,
            self.optimizer,
            model_state_dict=state["model"],
            optim_state_dict=state["optim"],
        )


def test_the_stateful_object_of_torchs_tutorial(tmp_path, caplog):
    old, new = AppState(), AppState()
    old.model(torch.rand(4, 2)).square().sum().backward()
    old.optimizer.step()
    report = reshard.load({"app": new}, dcp.save({"app": old}, tmp_path))
    assert_same(new.model.state_dict(), old.model.state_dict())
    assert comparable(new.optimizer.state_dict()) == comparable(old.optimizer.state_dict())
    assert report.not_filled == ("app.optim.param_groups",)
    assert "app.optim.param_groups" in caplog.text


@pytest.mark.parametrize(
    ("target", "said"),
    [
        (lambda m: {}, "has none"),
        (lambda m: {"step": 0}, "has none"),
        (lambda m: {"model": m, "optim": torch.optim.AdamW(m.parameters())}, "no state yet"),
        (lambda m: {"model": m, "more": m.parameters()}, "no names"),
        (lambda m: {"model": m, "more": {torch.ones(1)}}, "no names"),
        (lambda m: {"model": m, "head": torch.nn.Linear(1, 1)}, "lacks head.weight"),
    ],
)
def test_what_cannot_be_filled_raises_and_changes_nothing(tmp_path, target, said):
    dcp.save({"model": module()}, tmp_path)
    model = module()
    before = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    with pytest.raises(reshard.Error, match=said):
        reshard.load(target(model), tmp_path)
    assert_same(model.state_dict(), before)
