"""Random chains of conversions end in the tensors that they started from.

RESHARD_SEEDS gives the number of chains, which is rounded up to whole batches.
"""

import os
import shutil

import pytest

from tests.seeded.chain_runs import Chain

SEED_COUNT = int(os.environ.get("RESHARD_SEEDS", 30))
BATCH_SIZE = 30
"""Enough chains for their share of refused steps to be steady."""


@pytest.mark.slow
@pytest.mark.parametrize("first", range(0, SEED_COUNT, BATCH_SIZE))
def test_chains_end_in_the_truth(first, subtests, tmp_path_factory):
    chains = []
    for seed in range(first, first + BATCH_SIZE):
        with subtests.test(seed=seed):
            # pytest removes a `tmp_path` even if a subtest fails.
            folder = tmp_path_factory.mktemp(f"chain-{seed}-")
            chains.append(Chain(seed, folder))
            chains[-1].run()
            shutil.rmtree(folder)
    refusals = [refusal for chain in chains for refusal in chain.refusals]
    assert sum(len(chain.steps) for chain in chains) > len(refusals), refusals
