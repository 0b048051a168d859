"""Megatron-Bridge, NeMo 2 and verl's Megatron engine save, and go on from what reshard writes.

`python -m tests.releases.test_bridge` has them save the folders that `make test` reads anew.
"""

import json
import shutil
import tempfile
from pathlib import Path

import pytest
from safetensors.torch import load_file

import reshard
from tests.support.releases import installed, judge
from tests.support.trainers import CONFIG, FOLDERS, assert_same_weights

pytestmark = pytest.mark.framework

EXPERTS = CONFIG | {
    "architectures": ["Qwen3MoeForCausalLM"],
    "model_type": "qwen3_moe",
    "num_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 8,
}
FOR_NEMO = (
    "fiddle==0.3.0 absl-py==2.5.1 libcst==1.10.0 graphviz==0.21 cloudpickle==3.1.3 "
    "nemo-run==0.11.1 lightning==2.4.0 lightning-utilities==0.15.3 torchmetrics==1.9.0"
)
JUDGES = {
    "megatron-bridge": "bridge_resume.py",
    "nemo-toolkit": "nemo_restore.py",
    "verl": "verl_megatron_resume.py",
}


class Trainer:
    """Runs jobs in one folder. Without a release of its own, Megatron is the tests' 0.16."""

    def __init__(self, folder, release, *others):
        newer = ("--python-version", "3.12", "--ignore-requires-python")
        self.folder, self.script = folder, JUDGES[release.partition("==")[0]]
        self.path = [installed(*newer, name) for name in (release, *others)]
        self.path.append(
            installed("omegaconf==2.3.0", "antlr4-python3-runtime==4.9.3", "hydra-core==1.3.2")
        )
        if self.script == "nemo_restore.py":
            self.path.append(installed(*FOR_NEMO.split()))
        (folder / "hf").mkdir(exist_ok=True)
        (folder / "hf/config.json").write_text(json.dumps(CONFIG))

    def run(self, **jobs):
        listed = [
            {"name": name, "folder": name, "out": f"results/{name}", "config": CONFIG} | job
            for name, job in jobs.items()
        ]
        (self.folder / "jobs.json").write_text(json.dumps(listed))
        judge(self.script, self.folder / "jobs.json", path=self.path)

    def convert(self, source, name, **options):
        return reshard.convert(self.folder / source, self.folder / name, verify=True, **options)

    def elsewhere(self, source):
        """The same run as a plain PyTorch trainer would have saved it."""
        self.convert(source, "dcp", to="dcp", config=self.folder / "hf")
        return "dcp"

    def facts(self, name):
        return json.loads((self.folder / f"results/{name}/facts.json").read_text())

    def assert_like(self, saver, name, moment="stepped"):
        one, other = (self.folder / f"results/{n}/{moment}.safetensors" for n in (saver, name))
        assert_same_weights(load_file(other), load_file(one))

    def assert_merges(self, saver, **options):
        reshard.merge(self.folder / saver, self.folder / f"{saver}-merged", **options)
        merged = load_file(self.folder / f"{saver}-merged/model.safetensors")
        assert_same_weights(merged, load_file(self.folder / f"results/{saver}/loaded.safetensors"))


def bridge(folder, version):
    own_core = [] if version == "0.3.1" else ["megatron-core==0.21.0"]
    return Trainer(folder, f"megatron-bridge=={version}", *own_core)


@pytest.mark.parametrize("version", ["0.3.1", "0.8.0"])
def test_bridge(tmp_path, version):
    trainer = bridge(tmp_path, version)
    trainer.run(saved={"do": "train", "tp": 2})
    trainer.assert_merges("saved")
    trainer.convert("saved", "recut", pp=2)
    trainer.convert("saved", "weights", tp=1, state="model")
    foreign = trainer.elsewhere("saved")
    trainer.convert(foreign, "like", like=tmp_path / "saved")
    trainer.convert(foreign, "plain", to="megatron")
    trainer.convert(foreign, "release", to="megatron", state="model")
    overriding = {"do": "resume", "scheduler": {"override_opt_param_scheduler": True}}
    trainer.run(
        recut={"do": "resume", "pp": 2},
        rebuilt={"do": "rebuild", "pp": 2, "folder": "recut/iter_0000001"},
        weights={"do": "pretrained"},
        like=overriding | {"tp": 2},
        plain=overriding,
        release={"do": "pretrained"},
    )
    for name in ("recut", "like", "plain"):
        trainer.assert_like("saved", name)
    for name in ("rebuilt", "weights", "release"):
        trainer.assert_like("saved", name, "loaded")
    assert trainer.facts("recut") == {"step": 1, "samples": 4}
    # These go by Adam's count, which has the judge's empty first step too.
    assert trainer.facts("like") == trainer.facts("plain") == {"step": 2, "samples": 0}
    assert trainer.facts("weights") == {"step": 0, "samples": 0}


def test_bridge_builds_the_model_from_settings_that_depend_on_the_layout(tmp_path):
    trainer, uneven = bridge(tmp_path, "0.8.0"), CONFIG | {"num_hidden_layers": 3, "vocab_size": 51}
    trainer.run(
        nested={"do": "train", "builder": True, "config": uneven},
        experts={"do": "train", "ep": 2, "config": EXPERTS},
    )
    trainer.assert_merges("nested")
    trainer.assert_merges("experts")
    trainer.convert("nested", "padded", tp=2, pp=2)
    trainer.convert("experts", "joined", ep=1)
    trainer.run(
        padded={
            "do": "rebuild",
            "tp": 2,
            "pp": 2,
            "config": uneven,
            "folder": "padded/iter_0000001",
        },
        joined={"do": "resume", "config": EXPERTS},
    )
    trainer.assert_like("nested", "padded", "loaded")
    trainer.assert_like("experts", "joined")


def test_nemo(tmp_path):
    trainer = Trainer(tmp_path, "nemo-toolkit==2.7.3")
    trainer.run(saved={"do": "train", "tp": 2})
    trainer.assert_merges("saved")
    trainer.convert("saved", "recut", pp=2)
    trainer.convert(trainer.elsewhere("saved"), "like", like=tmp_path / "saved")
    trainer.run(recut={"do": "resume", "pp": 2}, like={"do": "resume", "tp": 2})
    trainer.assert_like("saved", "recut")
    trainer.assert_like("saved", "like")
    assert trainer.facts("recut") == {"step": 1}


@pytest.mark.parametrize("version", ["0.7.1", "0.9.1"])
def test_verl(tmp_path, version):
    trainer = Trainer(tmp_path, f"verl=={version}")
    sharded, exported = ({"do": "resume", "sharded": value} for value in (True, False))
    saving = {"do": "train", "tp": 2}
    trainer.run(sharded=sharded | saving, exported=exported | saving)
    trainer.assert_merges("sharded", config=tmp_path / "hf")
    trainer.assert_merges("exported")
    trainer.convert("sharded", "staged", pp=2)
    trainer.convert("exported", "joined", tp=1)
    trainer.convert("exported", "weights", tp=1, state="model")
    trainer.convert(
        trainer.elsewhere("exported"), "like/global_step_1/actor", like=tmp_path / "exported"
    )
    (tmp_path / "like/latest_checkpointed_iteration.txt").write_text("1")
    trainer.run(
        staged=sharded | {"pp": 2},
        joined=exported,
        weights=exported | {"contents": ["model"]},
        like=exported | {"contents": ["model", "optimizer"], "own_schedule": True},
    )
    for name in ("staged", "joined", "like"):
        trainer.assert_like("exported", name)
    trainer.assert_like("exported", "weights", "loaded")
    assert trainer.facts("staged") == trainer.facts("joined") == {"samples": 4}


def record():
    jobs = {
        "bridge": (lambda folder: bridge(folder, "0.8.0"), {}),
        "nemo": (lambda folder: Trainer(folder, "nemo-toolkit==2.7.3"), {}),
        "verl-exported": (lambda folder: Trainer(folder, "verl==0.9.1"), {"sharded": False}),
        "verl-sharded": (lambda folder: Trainer(folder, "verl==0.7.1"), {"sharded": True}),
    }
    shutil.rmtree(FOLDERS, ignore_errors=True)
    for name, (make, job) in jobs.items():
        with tempfile.TemporaryDirectory() as scratch:
            make(Path(scratch)).run(**{name: {"do": "train", "tp": 2} | job})
            shutil.copytree(Path(scratch, name), FOLDERS / name)
            shutil.copy(
                Path(scratch, f"results/{name}/loaded.safetensors"), FOLDERS / "truth.safetensors"
            )


if __name__ == "__main__":
    record()
