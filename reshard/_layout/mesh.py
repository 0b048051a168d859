"""The parallel sizes that a user asks for."""

from typing import NamedTuple


class Mesh(NamedTuple):
    tp: int = 1
    pp: int = 1
    vpp: int = 1
    ep: int = 1
    fsdp: int = 1

    @property
    def sizes(self) -> str:
        sizes = [f"{axis}={size}" for axis, size in self._asdict().items() if size > 1]
        return " ".join(sizes) or "one rank"

    def __str__(self) -> str:
        sizes = [f"--{axis} {size}" for axis, size in self._asdict().items() if size > 1]
        return " ".join(sizes) or "one rank"
