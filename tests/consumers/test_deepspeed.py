"""The forms of a Universal Checkpoint, against those that each release's own converter makes."""

import json

import pytest
import torch

import reshard
from tests.support.corpus import checkpoint
from tests.support.releases import RECORDED
from tests.support.universal import form_of

FOREIGN, TWO_GROUPS = checkpoint("dcp-fsdp2-adam-uneven"), checkpoint("deepspeed-zero2-two-groups")
RELEASES = sorted(path.stem for path in RECORDED.glob("deepspeed/*.json"))


def recorded(release, stage):
    return json.loads((RECORDED / f"deepspeed/{release}.json").read_text())[str(stage)]


def written(source, folder, **options):
    reshard.convert(source, folder, to="deepspeed-universal", **options)
    return form_of(folder / (folder / "latest_universal").read_text())


@pytest.mark.parametrize("stage", [2, 3])
@pytest.mark.parametrize("release", RELEASES)
def test_each_release_gets_the_form_that_it_writes(tmp_path, release, stage):
    form = written(FOREIGN, tmp_path, for_=f"deepspeed=={release}", zero=stage)
    assert form == recorded(release, stage)
    assert reshard.verify(FOREIGN, tmp_path).ok


@pytest.mark.parametrize(
    ("case", "stage"), [("deepspeed-zero1-bf16", 2), ("deepspeed-zero3-lora", 3)]
)
def test_a_release_that_needs_the_stage_gets_the_sources(tmp_path, case, stage):
    assert written(checkpoint(case), tmp_path, for_="deepspeed==0.19.2") == recorded(
        "0.19.2", stage
    )
    assert reshard.verify(checkpoint(case), tmp_path).ok  # With the frozen weights.


def test_like_gives_the_form(tmp_path):
    written(FOREIGN, tmp_path / "template", zero=3)
    assert written(FOREIGN, tmp_path / "out", like=tmp_path / "template") == recorded("0.20.4", 3)


@pytest.mark.parametrize(
    ("source", "options", "status", "cause"),
    [
        (FOREIGN, "--for deepspeed==0.19.2", 2, "as in --zero 3"),
        (FOREIGN, "--zero 0", 2, "ZeRO 0 does not resume"),
        (FOREIGN, "--zero 4", 2, "from 0 to 3"),
        (FOREIGN, "--for deepspeed==0.14.4 --zero 3", 1, "would not load"),
        (FOREIGN, "--for deepspeed==0.17.6 --zero 3 --state model", 1, "without optimizer state"),
        (TWO_GROUPS, "--for deepspeed==0.17.6 --zero 3", 1, "first of the optimizer's 2 groups"),
        (FOREIGN, "--for deepspeed==0.20.3 --for deepspeed==0.20.4", 2, "as in --zero 3"),
    ],
)
def test_what_could_not_load_is_refused(cli, tmp_path, source, options, status, cause):
    arguments = ["convert", source, tmp_path / "out", "--to", "deepspeed-universal"]
    assert cause in cli(*arguments, *options.split(), status=status).stderr
    assert not (tmp_path / "out").exists()


def test_the_default_says_which_releases_load_it(cli, tmp_path):
    result = cli("convert", TWO_GROUPS, tmp_path)
    assert "deepspeed 0.20.4, the newest known release, does not load" in result.stderr
    assert "deepspeed>=0.14.1,<0.20.4" in result.stdout
    assert "before 0.19.3, ZeRO 3 needs --zero 3" in result.stdout
    assert "in this order: transformer.wte.weight and 9 more; transformer.h.0.ln_1" in result.stdout
    assert "every group takes the first one's learning rate" in result.stdout


def test_weights_alone_get_a_new_optimizer_where_the_loader_needs_one(tmp_path):
    options = {"to": "deepspeed-universal", "state": "model", "zero": 3}
    reshard.convert(FOREIGN, tmp_path / "old", for_="deepspeed==0.18.0", **options)
    moments = [torch.load(path) for path in tmp_path.glob("old/*/zero/*/exp_avg*.pt")]
    assert moments
    assert not any(moment.any() for moment in moments)
    report = reshard.convert(FOREIGN, tmp_path / "new", for_="deepspeed==0.19.3", **options)
    assert not [name for name in report.files if "exp_avg" in name]
    assert report.loading[-1].endswith("load_module_only=True)")


def test_overwriting_leaves_no_file_of_the_other_form(tmp_path):
    written(FOREIGN, tmp_path, for_="deepspeed==0.16.9", zero=3)
    assert written(FOREIGN, tmp_path, zero=2, overwrite=True) == recorded("0.20.4", 2)
    assert written(FOREIGN, tmp_path, zero=3, overwrite=True) == recorded("0.20.4", 3)


@pytest.mark.parametrize(
    "releases", [["0.20.3", "0.18.0"], ["0.18.0", "0.20.3"], ["0.20.3", "0.20.4"], ["0.20.4"]]
)
def test_the_sources_stage_counts_wherever_the_usual_form_fails(tmp_path, releases):
    source = checkpoint("deepspeed-zero3-tied-uneven")
    form = written(source, tmp_path, for_=[f"deepspeed=={release}" for release in releases])
    assert form == recorded(min(releases), 3)


def test_any_of_several_releases_may_ask_for_the_stage(tmp_path):
    with pytest.raises(reshard.UsageError, match="--zero 3"):
        written(FOREIGN, tmp_path, for_=["deepspeed==0.20.3", "deepspeed==0.18.0"])
