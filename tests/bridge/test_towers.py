"""Megatron-Bridge's default optimizer layout, which has no names, in partly frozen models."""

import pytest

import reshard
from tests.bridge.test_families import Judge
from tests.support import tiny_states as states
from tests.support.tensors import stored

pytestmark = pytest.mark.framework


@pytest.mark.parametrize(
    ("family", "frozen", "trained"),
    [
        ("gemma3", ("vision_model",), ("language_model.", "multi_modal_projector.")),
        ("qwen2_5_vl", ("vision_model", "vision_projection"), ("model.",)),
        (
            "qwen3_vl_moe",
            ("language_model", "vision_model"),
            ("model.visual.merger.", "model.visual.deepstack_merger_list."),
        ),
    ],
)
def test_a_partly_frozen_run(family, frozen, trained, bridges, tmp_path):
    case = states.cases_of(family)[0]
    settings = case.judge["settings"] | {f"freeze_{part}": True for part in frozen}
    layout = {"tp": 2} if "language_model" in frozen else case.layout
    case = case._replace(layout=layout, judge=case.judge | {"settings": settings})
    judge = Judge(bridges, case.judge["bridge"][0], case, tmp_path)
    judge.run("save", folder=tmp_path / "dist", flat=tmp_path / "flat", legacy=tmp_path / "legacy")
    config = states.published(family)
    reshard.merge(tmp_path / "flat", tmp_path / "merged", state="all", config=config)
    expected = {
        f"{name}.{slot}": tensor
        for name, slots in states.state_of(family).items()
        for slot, tensor in slots.items()
        if name.startswith(trained)
    }
    found = {name: t for name, t in stored(tmp_path / "merged").items() if ".exp_avg" in name}
    states.assert_equal(found, expected)
    reshard.convert(tmp_path / "flat", tmp_path / "named", tp=2, pp=4)
    judge.run("load", folder=tmp_path / "named")
