"""Real releases of vLLM load what reshard writes for them, and their own files merge."""

import pytest

from tests.support import releases
from tests.support.vllm import APART, EACH_FAMILY, SPECIAL, Trial

CASES = EACH_FAMILY + SPECIAL
each_case = pytest.mark.parametrize(("variant", "tp"), CASES)


@pytest.fixture(scope="module", params=["0.11.0", "0.19.1", "0.36.0"])
def trial(request, tmp_path_factory):
    path = [releases.installed(f"vllm=={request.param}"), APART]
    return Trial(request.param, path, CASES, tmp_path_factory.mktemp("vllm"))


@each_case
def test_it_loads_what_is_written_for_it(trial, variant, tp):
    trial.check_loading(variant, tp)


@each_case
def test_its_own_files_merge_and_serve_as_a_template(trial, variant, tp, tmp_path):
    trial.check_reading(variant, tp, tmp_path)
