"""The legacy format's rank folders, and which of them a layout has."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from reshard._layout.mesh import Mesh

FOLDERS = r"mp_rank_[0-9]{2,4}(_[0-9]{3,4}){0,2}"
MODEL_FILE = "model_optim_rng.pt"
OPTIMIZER_FILES = r"distrib_optim\.pt|layer_wise_optimizer_\d+\.pt"


class Rank(NamedTuple):
    stage: int
    expert: int
    tensor: int

    def number(self, mesh: Mesh) -> int:
        return (self.stage * mesh.ep + self.expert) * mesh.tp + self.tensor

    def folder(self, mesh: Mesh) -> str:
        stage = f"_{self.stage:03d}" if mesh.pp > 1 else ""
        expert = f"_{self.expert:03d}" if mesh.ep > 1 else ""
        return f"mp_rank_{self.tensor:02d}{stage}{expert}"


def numbers_in(folder: str) -> list[int]:
    return [int(digits) for digits in re.findall(r"[0-9]+", folder)]


def saving_ranks(mesh: Mesh, expert_tp: int) -> Iterator[Rank]:
    """Yield each GPU's rank. Dense and expert ranks share the GPUs, so not every pair occurs."""
    for stage in range(mesh.pp):
        for gpu in range(max(mesh.tp, expert_tp * mesh.ep)):
            yield Rank(stage, gpu // expert_tp % mesh.ep, gpu % mesh.tp)
