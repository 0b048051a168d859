"""Real releases of SGLang load what reshard writes for them, and their own files merge."""

import pytest

import reshard
from tests.support import releases
from tests.support.models import FAMILIES
from tests.support.served import served
from tests.support.sglang import Trial, as_published, environment
from tests.support.tensors import assert_same, stored
from tests.support.vllm import rank_files

APART = "--disable-shared-experts-fusion"
NEWEST, MIDDLE, OLD = "1.0.1", "0.5.9", "0.4.10.post2"
KNOWN = {
    NEWEST: list(FAMILIES),
    MIDDLE: list(FAMILIES),
    OLD: [family for family in FAMILIES if not family.startswith(("deepseek", "ernie"))],
}
EVERYWHERE = [("llama.scaled", 1), ("phi3.scaled", 1), ("mixtral.tied", 2), ("qwen2.fp8", 2)]
SPECIAL = {
    NEWEST: [
        ("llama", 4),  # More ranks than key/value heads.
        ("qwen3.scoring", 2),
        ("qwen3_moe.biased", 2),
        ("qwen3_moe.fp8", 2),
        ("deepseek_v3.full-q", 2),
        ("deepseek_v3.tied", 1),
        ("deepseek_v3.fp8", 2),
        ("deepseek_v3.one-shared", 2),
        ("glm4_moe.one-shared", 2),
        ("ernie4_5.biased", 2),
        ("ernie4_5.first-class", 2),
    ],
    MIDDLE: [("deepseek_v3.fp8", 2), ("ernie4_5.fp8", 2), ("glm4_moe.one-shared", 1)],
    OLD: [("ernie4_5", 1)],
}
FUSED = {
    NEWEST: ["glm4_moe.one-shared", "glm4_moe.fp8.one-shared", "deepseek_v3.one-shared"],
    MIDDLE: ["glm4_moe.one-shared", "deepseek_v3.one-shared"],
    OLD: [],
}


def loads(release):
    each = [(family, tp) for family in KNOWN[release] for tp in (1, 2)]
    return each + EVERYWHERE + SPECIAL[release]


def saves(release):
    apart = [(name, 2, APART) for name in (*KNOWN[release], "qwen2.fp8")]
    return apart + [(name, 2) for name in FUSED[release]]


def cases(of):
    own = [(release, *case[:2]) for release in KNOWN for case in of(release)]
    return pytest.mark.parametrize(("release", "name", "tp"), own)


@pytest.fixture(scope="module")
def trials(tmp_path_factory):
    class Trials(dict):
        def __missing__(self, release):
            own = saves(release)
            if release == NEWEST:
                own.append(("qwen3_moe", 4, "--tp-size=2", "--pp-size=2"))
            trial = Trial(release, loads(release), own, tmp_path_factory.mktemp("sglang"))
            return self.setdefault(release, trial)

    return Trials()


@cases(loads)
def test_it_loads_what_is_written_for_it(trials, release, name, tp):
    trial = trials[release]
    assert reshard.verify(trial.source(name), trial.folder("ours", name, tp)).ok


def with_float32_biases(folder):
    """A router's bias may stay in float32, which is how transformers holds it too."""
    return {n: t.float() if "correction_bias" in n else t for n, t in stored(folder).items()}


@cases(saves)
def test_its_own_files_merge_and_serve_as_a_template(trials, release, name, tp, tmp_path):
    own, truth = trials[release].folder("own", name, tp), trials[release].source(name)
    assert not reshard.merge(own, tmp_path / "merged").warnings
    assert_same(with_float32_biases(tmp_path / "merged"), with_float32_biases(truth))
    report = reshard.convert(truth, tmp_path / "like", like=own, for_=f"sglang=={release}")
    assert_same(rank_files(tmp_path / "like"), rank_files(own))
    if name in FUSED[release]:
        assert not any("shared_experts" in key for key in rank_files(own))
        assert not any(APART in line for line in report.loading)


def test_the_files_of_a_pipeline(trials, tmp_path):
    own = trials[NEWEST].folder("own", "qwen3_moe", 4)
    reshard.merge(own, tmp_path / "merged")
    assert_same(tmp_path / "merged", served("qwen3_moe"))
    report = reshard.convert(served("qwen3_moe"), tmp_path / "like", like=own, for_="sglang")
    assert_same(rank_files(tmp_path / "like"), rank_files(own))
    assert report.loading[-1].endswith("--tp-size 2 --pp-size 2")


def test_the_judge_sees_what_has_the_right_keys_and_is_wrong(tmp_path):
    """Swapped ranks, a config that transformers 4 misreads, and w_kc before 0.5.2."""
    plain = as_published(served("llama"), tmp_path / "llama", True)
    for name in ("swapped", "misread"):
        reshard.convert(plain, tmp_path / name, to="vllm", tp=2, for_=f"sglang=={OLD}")
    first, second = sorted((tmp_path / "swapped").glob("model-rank-*"))
    contents = first.read_bytes(), second.read_bytes()
    first.write_bytes(contents[1]), second.write_bytes(contents[0])
    config = tmp_path / "misread/config.json"
    config.write_text(config.read_text().replace('"rope_theta": 10000.0', '"rope_theta": 5.0'))
    latent = as_published(served("deepseek_v3"), tmp_path / "latent", True)
    jobs = [tmp_path / "swapped", plain, tmp_path / "misread", plain]
    jobs += [tmp_path / "own-1", latent, "--save"]
    said = releases.judge("sglang_load.py", *jobs, path=environment(OLD), check=False).stdout
    swapped, misread, own = (line for line in said.splitlines() if line.startswith("FAIL "))
    assert "tensors differ" in swapped and "cos_sin_cache" in misread and "w_kc" in own
    reshard.merge(tmp_path / "own-1", tmp_path / "merged")
    assert_same(with_float32_biases(tmp_path / "merged"), with_float32_biases(latent))
