"""Each tiny family goes to Megatron and back, and is held against what the real Bridge saved.

`make test-bridge` has Bridge itself judge them, and checks the records.
"""

import pytest
import torch

from tests.support import tiny_records as records
from tests.support import tiny_states as states
from tests.support.tiny_families import TINY, build


def _assert_recorded(case, facts, of_ranks):
    if case.judge["record"] and case.judge["bridge"]:
        recorded = {fact for fact in records.read(case) if fact.startswith("mp_rank") == of_ranks}
        records.assert_agree(facts, recorded)


@pytest.mark.parametrize("family", TINY)
def test_a_run_goes_to_torch_dist_and_back(family, tmp_path):
    """From one spec to the next. The keys are the same in every layout."""
    dist, config = states.trained(family), states.published(family)
    for case in {case.spec: case for case in reversed(states.cases_of(family))}.values():
        dist = case.convert(dist, tmp_path / case.spec, to="megatron", config=config)
        _assert_recorded(case, records.key_facts(dist), of_ranks=False)
    states.assert_merges(family, dist, tmp_path, with_state=True)


@pytest.mark.parametrize("family", TINY)
def test_weights_go_through_each_case_of_ranks_and_back(family, tmp_path):
    config, live = states.published(family), build(family).bfloat16().state_dict()
    source = config
    if "extra" not in TINY[family]:
        torch.save(live, source := tmp_path / "live.pt")
    for case in states.cases_of(family):
        source = case.convert(source, tmp_path / case.title, to="megatron-legacy", config=config)
        _assert_recorded(case, records.rank_facts(source), of_ranks=True)
    states.assert_merges(family, source, tmp_path, with_state=False)


def test_the_summary_says_when_bridge_must_not_interleave_rotary_rows(cli, tmp_path):
    """`tests/bridge` follows both ways that it gives."""
    for family, is_said in (("ernie4_5_moe", True), ("deepseek_v3", False), ("llama", False)):
        result = cli("convert", states.published(family), tmp_path / family, "--to", "megatron")
        assert ("without rotary_interleaved" in result.stdout + result.stderr) == is_said
