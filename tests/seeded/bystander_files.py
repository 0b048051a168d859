"""Things that users keep beside a checkpoint. Each is put in a folder, and may reach outside it."""

import os
import shutil

import torch
from safetensors.torch import save_file

from tests.seeded.bystander_models import REAL, WRITTEN, weights

MARKERS = {"latest", "latest_universal", "latest_checkpointed_iteration.txt"}
_STEP_NAMES = ["step_1000", "best", "iter_0000007", "global_step9", "checkpoint-500", "old.bak"]
_SIDE_FILES = ["notes.txt", "tokenizer.model", ".gitattributes", "logs/0.txt", "zero_to_fp32.py"]
_MODELS = ["value_head.safetensors", "ema.pt", "model.fp16.safetensors", "20261224_1800.pth"]
_STRAYS = ["model-00007-of-00009.safetensors", "__9_0.distcp", "rank_00007.pt", "7_3.distcp"]


def step_in(folder):
    """The folder that a marker file names, if there is one."""
    if MARKERS.isdisjoint(os.listdir(folder)):
        return None
    [step] = (path for path in folder.iterdir() if path.is_dir())
    return step


class Bystanders:
    def __init__(self, random, shelf, folder, outside):
        self._random, self._shelf, self._folder, self._outside = random, shelf, folder, outside
        folder.mkdir(exist_ok=True)
        outside.mkdir(exist_ok=True)

    def add_some(self, *more_kinds):
        kinds = [self.side_file, self.model_file, self.step, self.linked_step, self.link]
        for add in self._random.choices([*kinds, *more_kinds], k=self._random.randint(1, 5)):
            add()

    def side_file(self):
        if path := self._free(_SIDE_FILES):
            path.parent.mkdir(exist_ok=True)
            path.write_bytes(self._random.randbytes(20))

    def model_file(self, names=_MODELS):
        if path := self._free(names):
            (save_file if path.suffix == ".safetensors" else torch.save)(weights(5), path)

    def stray_shard(self):
        self.model_file(_STRAYS)

    def step(self, form=None):
        if path := self._free(_STEP_NAMES):
            self._copy_step(path, form)

    def linked_step(self):
        if path := self._free(_STEP_NAMES):
            path.symlink_to(self._copy_step(self._outside / path.name))

    def link(self):
        if path := self._free(["weights.safetensors", "README.md", "gone.pt", "up"]):
            target = self._outside if path.name == "up" else self._outside / f"for-{path.name}"
            if path.name in ("weights.safetensors", "README.md"):
                save_file(weights(6), target)
            path.symlink_to(target)

    def _copy_step(self, path, form=None):
        model = self._shelf.get(form or self._random.choice([*WRITTEN, *REAL]), 4)
        return shutil.copytree(step_in(model) or model, path)

    def _free(self, names):
        path = self._folder / self._random.choice(names)
        return None if os.path.lexists(path) else path
