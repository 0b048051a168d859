"""Flat partitions, judged by lists that are padded and dealt one element at a time."""

import itertools

import pytest

from reshard._layout.flat import cut_buffer, cut_each

SIZES = [[], [0], *itertools.product([0, 1, 5, 12], repeat=3)]


def labels(tensor, size):
    return [(tensor, element) for element in range(size)]


def deal(buffer, ranks, multiple=1):
    while len(buffer) % (ranks * multiple):
        buffer = [*buffer, None]
    length = len(buffer) // ranks
    return [buffer[rank * length : (rank + 1) * length] for rank in range(ranks)]


def fill(partitions, ranks):
    held = [[None] * partitions.length for _ in range(ranks)]
    for tensor, pieces in enumerate(partitions.pieces):
        for rank, start, elements in pieces:
            assert elements
            for at, element in enumerate(elements, start):
                assert held[rank][at] is None
                held[rank][at] = tensor, element
    return held


@pytest.mark.parametrize("ranks", [1, 2, 3, 7])
@pytest.mark.parametrize(("alignment", "multiple"), [(1, 1), (1, 2), (4, 2)])
def test_one_buffer(ranks, alignment, multiple):
    for sizes in SIZES:
        gaps = [-size % alignment for size in sizes]
        buffer = []
        for tensor, (size, gap) in enumerate(zip(sizes, gaps, strict=True)):
            buffer += labels(tensor, size) + [None] * gap
        assert fill(cut_buffer(sizes, gaps, ranks, multiple), ranks) == deal(
            buffer, ranks, multiple
        )


@pytest.mark.parametrize("ranks", [1, 2, 3, 7])
def test_each_tensor_by_itself(ranks):
    for sizes in SIZES:
        expected = [[] for _ in range(ranks)]
        for tensor, size in enumerate(sizes):
            for held, piece in zip(expected, deal(labels(tensor, size), ranks), strict=True):
                held += piece
        assert fill(cut_each(sizes, ranks), ranks) == expected
