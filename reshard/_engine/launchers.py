"""Which of a job's ranks this process is, by the variables that its launcher sets."""

import os
from typing import NamedTuple

# A process inherits the variables of each launcher around it, so the innermost comes first:
# torchrun runs under mpirun or srun, and mpirun within Slurm, which may set PMI's too.
_VARIABLES = (
    ("RANK", "WORLD_SIZE"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("PMI_RANK", "PMI_SIZE"),
    ("SLURM_PROCID", "SLURM_NTASKS"),
)


class Launch(NamedTuple):
    rank: int
    ranks: int
    variables: tuple[str, str]

    def __str__(self) -> str:
        return f"rank {self.rank} of {self.ranks}, by {' and '.join(self.variables)}"


def own_launch() -> Launch | None:
    for variables in _VARIABLES:
        rank, count = (os.environ.get(name, "") for name in variables)
        if rank.isdecimal() and count.isdecimal() and int(rank) < int(count):
            return Launch(int(rank), int(count), variables)
    return None


def speaks_for_job(engine: str | None) -> bool:
    """Whether it falls to this process to say what every rank could."""
    launch = own_launch() if engine == "ranks" else None
    return launch is None or launch.rank == 0
