"""Dividing layers among pipeline stages."""

from reshard._core.errors import ConversionError
from reshard._layout.mesh import Mesh


def chunk_sizes(layers: int, mesh: Mesh) -> list[int]:
    """Count the layers in each model chunk. Chunk c is on stage c % pp.

    The chunks at the ends, which also have the embedding and the head, are the ones that differ.
    """
    chunks = mesh.pp * mesh.vpp
    if mesh.vpp > 1 and mesh.pp == 1:
        raise ConversionError(f"--vpp {mesh.vpp} interleaves stages, so it needs --pp 2 or more.")
    if chunks > max(layers, 1):
        wanted = Mesh(pp=mesh.pp, vpp=mesh.vpp)
        raise ConversionError(
            f"{wanted} needs at least {chunks} layers, but the model has {layers}. "
            f"Any sizes with pp x vpp from 1 to {max(layers, 1)} would work."
        )
    if layers % chunks == 0:
        return [layers // chunks] * chunks
    candidates = [
        [ends - ends // 2, *[middle] * (chunks - 2), ends // 2]
        for middle in (layers // chunks + 1, layers // chunks)
        if (ends := layers - middle * (chunks - 2)) >= 2
    ]
    return min(candidates, key=max)
