"""The real DeepSpeed resumes from `--to deepspeed`, with an unchanged script and config."""

import pytest
import torch

import reshard
from tests.programs.zero_transformers import MOVES, class_and_config
from tests.support.corpus import checkpoint, truth
from tests.support.processes import python
from tests.support.tensors import assert_same, stored
from tests.support.zero_jobs import (
    CASES,
    JOBS,
    WHOLE,
    assert_resumed,
    assert_weights_loaded,
    judged,
    masters_in,
)

pytestmark = [pytest.mark.framework, pytest.mark.xdist_group("deepspeed-native")]


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    return judged(tmp_path_factory.mktemp("native"), CASES)


@pytest.mark.parametrize("case", WHOLE)
def test_the_state_is_exact_and_training_goes_on(results, case):
    assert_resumed(results, case)


@pytest.mark.parametrize("case", ["elastic", "torch-to-3", "torch-to-aligned"])
def test_the_tensors_are_exact_where_the_schedule_is_not_saved(results, case):
    resumed, unbroken = results(case)["saved"], results(CASES[case].source)["saved"]
    assert_same(resumed["tensors"], unbroken["tensors"])
    assert (resumed["values"]["steps"], resumed["values"]["global_steps"]) == ({3}, 3)


def test_another_precision_keeps_the_masters_and_scales_the_loss(results):
    resumed = results("fp32-to-fp16")
    assert_same(masters_in(resumed["saved"]), masters_in(results("2")["saved"]))
    assert resumed["saved"]["tensors"]["embed.weight"].dtype == torch.float16
    assert resumed["saved"]["values"]["scaler"] == [2**16, 0, -1, 2]
    assert resumed["later"]["values"]["scaler"][1] == 1


@pytest.mark.parametrize("case", ["weights-to-2", "weights-to-3"])
def test_weights_alone(results, case):
    assert_weights_loaded(results, case)


@pytest.mark.parametrize(
    "case",
    [n for n, case in CASES.items() if JOBS[case.job].zero["stage"] and not JOBS[case.job].ep],
)
def test_zero_to_fp32_reads_it(results, case):
    merged, saved = results(f"zero_to_fp32-{case}"), results(CASES[case].source)["saved"]
    masters = masters_in(saved)
    assert_same({name: merged[name] for name in masters}, masters)
    assert merged.keys() - masters.keys() == {"shift", "extra.weight", "lm_head.weight"}


@pytest.fixture(scope="module")
def loaded(tmp_path_factory):
    folder = tmp_path_factory.mktemp("transformers")
    python("-m", "tests.programs.zero_transformers", folder, TORCHDYNAMO_DISABLE="1")
    return folder


@pytest.mark.parametrize("name", MOVES)
def test_other_frameworks_reach_a_model_of_transformers(loaded, name):
    live, move = stored(loaded / f"{name}.safetensors"), MOVES[name]
    if move.is_parallel:  # Its truth has the module's names.
        expected = dict(reshard.open(checkpoint(move.case), names="hf", state="all").full())
    elif move.has_state:
        state = stored(truth(move.case, "optimizer"))
        expected = stored(truth(move.case)) | state
        expected |= {n.removesuffix(".master"): t for n, t in state.items()}
        assert any(key.endswith("exp_avg_sq") for key in live)
    else:
        expected = class_and_config(move)[0].from_pretrained(checkpoint(move.case)).state_dict()
    assert_same(live, {key: expected[key].float() for key in live})
    assert reshard.verify(loaded / name).ok
