"""The real Megatron-Bridge and megatron-core judge each family of `tests/support/tiny`."""

import json
import shutil

import pytest
import torch
from transformers import AutoModelForCausalLM

import reshard
from tests.support import tiny_records
from tests.support import tiny_states as states
from tests.support.tiny_families import TINY, build

pytestmark = pytest.mark.framework

_TRAINERS_OWN = shutil.ignore_patterns("run_config.yaml", "*train_state.pt")
RUNS = [
    (release, case)
    for family in TINY
    for release in states.table_of(family)["bridge"]
    for case in states.cases_of(family, release)
]


class Judge:
    def __init__(self, bridges, release, case, folder):
        self.bridge = bridges(release, *case.judge["stand_ins"])
        self.release, self.case, self.folder = release, case, folder
        self.sources = {"hf": states.published(case.family), "zeros": states.zeros(case.family)}
        for name, source in list(self.sources.items()):
            if not case.judge["mappings"]:
                converted = case.convert(source, folder / f"converted-{name}", to="megatron")
                self.sources[f"converted_{name}"] = converted
            if "pose" in case.judge:
                self.sources[name] = posed = shutil.copytree(source, folder / f"posed-{name}")
                config = json.loads((posed / "config.json").read_text()) | case.judge["pose"]
                (posed / "config.json").write_text(json.dumps(config))

    def run(self, do, **job):
        self.bridge.run(do=do, **self.case._asdict() | self.sources | job)

    def save(self):
        folder = self.folder
        self.run("save", folder=folder / "dist", flat=folder / "flat", legacy=folder / "legacy")
        return folder


def _title(run):
    return f"{run[1].family}:{run[0]}-{run[1].title}"


@pytest.fixture(scope="module", params=RUNS, ids=_title)
def judge(request, bridges, tmp_path_factory):
    release, case = request.param
    return Judge(bridges, release, case, tmp_path_factory.mktemp(case.family))


@pytest.fixture(scope="module")
def saves(judge):
    print(f"Bridge's saves are in {judge.folder}")
    return judge.save()


def test_bridges_save_merges(judge, saves, tmp_path):
    states.assert_merges(judge.case.family, saves / "dist", tmp_path, with_state=True)


def test_bridges_flat_buffers_get_their_names(judge, saves, tmp_path):
    states.assert_merges(judge.case.family, saves / "flat", tmp_path, with_state=True)


@pytest.mark.parametrize(
    "judge", [run for run in RUNS if run[1].judge.get("derives")], ids=_title, indirect=True
)
def test_bridges_settings_give_a_config_with_the_same_logits(judge, saves, tmp_path):
    reshard.merge(saves / "dist", tmp_path / "out", names="hf")
    merged = AutoModelForCausalLM.from_pretrained(tmp_path / "out", dtype=torch.float32)
    tokens, model = torch.arange(3, 19)[None], build(judge.case.family)
    expected = model(tokens).logits
    found = merged(tokens).logits[..., : expected.shape[-1]]
    torch.testing.assert_close(found, expected, atol=2e-4, rtol=2e-4)


def test_bridges_ranks_merge(judge, saves, tmp_path):
    states.assert_merges(judge.case.family, saves / "legacy", tmp_path, with_state=False)


def test_ranks_equal_bridges(judge, saves, tmp_path, request):
    """So does the record, by which `make test` judges the same."""
    if judge.case.judge["record"] and judge.release == judge.case.judge["bridge"][0]:
        facts = tiny_records.facts(saves / "dist", saves / "legacy")
        if request.config.getoption("--record"):
            tiny_records.write(judge.case, facts)
        assert facts == tiny_records.read(judge.case)
    source = states.published(judge.case.family)
    ours = judge.case.convert(source, tmp_path / "ours", to="megatron-legacy")
    states.assert_equal(states.rank_tensors(ours), states.rank_tensors(saves / "legacy"))


def test_bridges_save_becomes_its_ranks(judge, saves, tmp_path):
    config = states.published(judge.case.family)
    options = {"to": "megatron-legacy", "state": "model", "config": config}
    ours = judge.case.convert(saves / "dist", tmp_path / "ours", **options)
    states.assert_equal(states.rank_tensors(ours), states.rank_tensors(saves / "legacy"))


def test_a_result_like_bridges_save_equals_it(judge, saves, tmp_path):
    family = judge.case.family
    reshard.convert(states.trained(family), tmp_path / "dist", like=saves / "dist")
    tiny_records.assert_agree(*(tiny_records.key_facts(one / "dist") for one in (tmp_path, saves)))
    reshard.convert(states.published(family), tmp_path / "legacy", like=saves / "legacy")
    ours, theirs = (states.rank_tensors(one / "legacy", str) for one in (tmp_path, saves))
    states.assert_equal(ours, theirs)


def test_bridges_save_is_recut_without_a_config(judge, saves, tmp_path):
    """Bridge's settings are left behind too."""
    bare = shutil.copytree(saves / "dist", tmp_path / "bare", ignore=_TRAINERS_OWN)
    reshard.convert(bare, tmp_path / "recut", tp=1, pp=1)
    states.assert_merges(judge.case.family, tmp_path / "recut", tmp_path, with_state=True)


def test_megatron_resumes(judge, tmp_path):
    source = states.trained(judge.case.family)
    judge.run("load", folder=judge.case.convert(source, tmp_path / "ours", to="megatron"))


def test_ernie_is_read_and_written_in_bridges_rotary_order(bridges, tmp_path):
    """The summary gives `--like` as the way to Bridge's own settings."""
    [case, *_] = states.cases_of("ernie4_5_moe")
    case = case._replace(layout={}, judge=case.judge | {"mappings": True, "settings": {}})
    judge = Judge(bridges, "0.8.0", case, tmp_path)
    dist = judge.save() / "dist"
    states.assert_merges(case.family, dist, tmp_path, with_state=True)
    reshard.convert(states.trained(case.family), tmp_path / "ours", like=dist)
    judge.run("load", folder=tmp_path / "ours")


def _inputs(table):
    """A list is a tensor's values, and `{random = SHAPE}` its shape."""
    random = torch.Generator().manual_seed(0)
    return {
        name: torch.randn(value["random"], generator=random)
        if isinstance(value, dict)
        else torch.tensor(value)
        for name, value in ({"input_ids": [list(range(3, 19))]} | table.get("inputs", {})).items()
    }


@pytest.mark.parametrize(
    "run",
    [run for run in RUNS if run[1].judge["logits"] and run[1].layout == run[1].judge["layouts"][0]],
    ids=_title,
)
def test_logits_equal_transformers(run, bridges, tmp_path):
    """In the first layout, without its pipeline."""
    release, case = run
    case = case._replace(layout={k: n for k, n in case.layout.items() if k in ("tp", "ep")})
    judge, inputs = Judge(bridges, release, case, tmp_path), _inputs(case.judge)
    torch.save(inputs, tmp_path / "inputs")
    ours = case.convert(states.published(case.family), tmp_path / "ours", to="megatron")
    files = {"folder": ours, "inputs": tmp_path / "inputs", "out": tmp_path / "logits"}
    judge.run("logits", **files)
    with torch.no_grad():
        expected = build(case.family)(**inputs).logits
    found = torch.load(tmp_path / "logits")[..., : expected.shape[-1]]
    torch.testing.assert_close(found, expected, atol=2e-4, rtol=2e-4)
