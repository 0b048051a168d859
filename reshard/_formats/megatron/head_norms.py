"""Norms of queries and keys that span all heads, under the names of those that span one.

Some models give each rank the whole norm, and others the share of its own heads. A family's file
says which. This is for jobs that have no config.
"""

from collections.abc import Callable, Iterator, Mapping

from reshard._core.box import Shape
from reshard._formats.megatron.cuts import Cut

_QUERY, _KEY = "q_layernorm.weight", "k_layernorm.weight"


def shared_norms(
    shapes: Mapping[str, Shape], ranks: int, has_copies: Callable[[str], bool]
) -> dict[str, Cut]:
    """Find the norms that ranks share, by the shapes in one rank's file."""
    cuts = {}
    for prefix, key_norm, keys in _spanning_queries(shapes) if ranks > 1 else ():
        if not has_copies(prefix + _QUERY):
            cuts[prefix + _QUERY] = Cut(0)
            cuts[prefix + _KEY] = Cut(0, most=keys * ranks // 2 // key_norm)
    return cuts


def wide_norms(shapes: Mapping[str, Shape]) -> list[str]:
    """Name the norms that span all heads, by their whole shapes."""
    return [prefix + name for prefix, _, _ in _spanning_queries(shapes) for name in (_QUERY, _KEY)]


def _spanning_queries(shapes: Mapping[str, Shape]) -> Iterator[tuple[str, int, int]]:
    """Yield each such attention, the length of its key norm, and its rows for keys and values."""
    for prefix in (name.removesuffix(_QUERY) for name in shapes if name.endswith(_QUERY)):
        names = (_QUERY, _KEY, "linear_proj.weight", "linear_qkv.weight")
        match [shapes.get(prefix + name) for name in names]:
            case [(query_norm,), (key_norm,), (_, queries), (rows, _)] if key_norm:
                if query_norm == queries:
                    yield prefix, key_norm, rows - queries
