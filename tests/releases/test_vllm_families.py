"""The real vLLM judges each family of `tests/support/tiny` that has its naming.

`python -m tests.releases.test_vllm_families` records its states anew, for `make test`.
"""

import json
import tempfile
from functools import cache, cached_property
from pathlib import Path

import pytest

import reshard
from reshard._consumers.profiles import consumer_named
from reshard._models.name_tables import name_tables
from tests.support import releases
from tests.support.served_tiny import CASES, RECORD, SERVED, comparable, digest, published, saved
from tests.support.tensors import assert_same
from tests.support.vllm import APART, Trial, rank_files

NEWEST = consumer_named("vllm").newest
RUNS = [
    (table_name.removeprefix("vllm-"), variant, tp)
    for table_name, table in name_tables().items()
    for variant, tp in CASES
    if variant.partition(".")[0] in table.model_types
]
each_case = pytest.mark.parametrize(("release", "variant", "tp"), RUNS)


class TinyTrial(Trial):
    source = staticmethod(saved)
    truth = staticmethod(published)

    @cached_property
    def digests(self):
        return {f"{name} {tp}": digest(rank_files(self.own(name, tp))) for name, tp in self.cases}


@pytest.fixture(scope="module")
def trials(tmp_path_factory):
    def trial(release):
        path = [releases.installed(f"vllm=={release}"), APART]
        cases = [(variant, tp) for own, variant, tp in RUNS if own == release]
        return TinyTrial(release, path, cases, tmp_path_factory.mktemp("vllm"))

    return cache(trial)


@each_case
def test_each_rank_equals_vllms_own(trials, release, variant, tp, tmp_path):
    own = trials(release).own(variant, tp)
    for name, source in {"saved": saved(variant), "published": published(variant)}.items():
        reshard.convert(source, tmp_path / name, to="vllm", tp=tp, for_=f"vllm=={release}")
        assert_same(comparable(rank_files(tmp_path / name)), comparable(rank_files(own)))
    assert digest(rank_files(own)) == json.loads(RECORD.read_text())[f"{variant} {tp}"]


@each_case
def test_its_own_files_merge_and_serve_as_a_template(trials, release, variant, tp, tmp_path):
    own = trials(release).own(variant, tp)
    assert not reshard.merge(own, tmp_path / "merged").warnings
    assert_same(tmp_path / "merged", saved(variant))
    assert reshard.verify(own, saved(variant)).ok
    reshard.convert(saved(variant), tmp_path / "like", like=own)
    assert_same(comparable(rank_files(tmp_path / "like")), comparable(rank_files(own)))


@pytest.fixture(scope="module")
def loading(tmp_path_factory):
    cases = [(name, 2) for name in SERVED]
    return TinyTrial(NEWEST, [APART], cases, tmp_path_factory.mktemp("loading"))


@pytest.mark.parametrize("family", SERVED)
def test_it_loads_the_files_with_their_config(loading, family):
    loading.check_loading(family, 2)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        digests = TinyTrial(NEWEST, [APART], CASES, Path(scratch)).digests
    RECORD.write_text(json.dumps(digests, indent=0) + "\n")
