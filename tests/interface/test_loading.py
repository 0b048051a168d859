"""`load` fills all that its target holds, or raises."""

import dataclasses
from types import SimpleNamespace

import numpy as np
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


def test_an_optimizer_without_state_cannot_take_the_checkpoints(tmp_path):
    model = module()
    optimizer = torch.optim.AdamW(model.parameters())
    torch.save({"model": model.state_dict()}, tmp_path / "bare.pt")
    report = reshard.load({"model": model, "optimizer": optimizer}, tmp_path / "bare.pt")
    assert "optimizer.state" in report.not_filled
    model(torch.rand(4, 2)).square().sum().backward()
    optimizer.step()
    torch.save(
        {"model": model.state_dict(), "optimizer": optimizer.state_dict()}, tmp_path / "a.pt"
    )
    fresh = torch.optim.AdamW(model.parameters())
    with pytest.raises(reshard.Error, match="no state yet"):
        reshard.load({"model": model, "optimizer": fresh}, tmp_path / "a.pt")
    fresh.step()
    fresh.step()
    reshard.load({"model": model, "optimizer": fresh}, tmp_path / "a.pt")
    assert comparable(fresh.state_dict()) == comparable(optimizer.state_dict())


@pytest.mark.parametrize("save", [torch.save, dcp.save])
def test_tensors_and_arrays_within_a_saved_tuple(tmp_path, save):
    def state(seed):
        rng = np.random.RandomState(seed).get_state()
        return {"model": module().state_dict(), "rng": rng, "stats": (torch.rand(2), torch.rand(3))}

    old, new = state(0), state(1)
    save(old, tmp_path / "saved.pt")
    reshard.load(new, tmp_path / "saved.pt")
    assert np.array_equal(new["rng"][1], old["rng"][1])
    assert comparable(new["stats"]) == comparable(old["stats"])


def test_buffers_that_have_no_address(tmp_path):
    old, new = module(), module()
    new.register_buffer("adjacency", torch.eye(3).to_sparse(), persistent=False)
    new.register_buffer("lazy", torch.nn.UninitializedBuffer(), persistent=False)
    reshard.load(new, dcp.save(old.state_dict(), tmp_path))
    assert_same(new.state_dict(), old.state_dict())


def test_a_transposed_view_is_no_tied_name(tmp_path):
    weight = torch.zeros(2, 2)
    with pytest.raises(reshard.Error, match="lacks b"):
        reshard.load({"a": weight, "b": weight.T}, dcp.save({"a": torch.ones(2, 2)}, tmp_path))


@pytest.mark.framework
def test_a_paddle_layer_within_a_dict(tmp_path):
    import paddle

    old, new = paddle.nn.LSTM(3, 4), paddle.nn.LSTM(3, 4)
    paddle.save({"model": old.state_dict()}, str(tmp_path / "lstm.pdparams"))
    reshard.load({"model": new}, tmp_path / "lstm.pdparams")
    inputs = paddle.ones([1, 2, 3])
    assert np.array_equal(new(inputs)[0].numpy(), old(inputs)[0].numpy())
