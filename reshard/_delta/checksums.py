"""The protocol's three checksums of a whole tensor."""

from collections.abc import Iterable
from typing import Any, NamedTuple

from xxhash import xxh3_128

USUAL = "xxh3-128"
FORMATS = (USUAL, "blake3", "adler32")


class Checksum(NamedTuple):
    format: str
    value: str


class Hashers:
    """Several checksums of one stream of bytes."""

    def __init__(self, formats: Iterable[str]) -> None:
        self._hashers = {name: _new_hasher(name) for name in formats}

    def update(self, data: memoryview) -> None:
        for hasher in self._hashers.values():
            hasher.update(data)

    def value(self, name: str = USUAL) -> str:
        return str(self._hashers[name].hexdigest())

    def matches(self, checksum: Checksum) -> bool:
        return self.value(checksum.format) == checksum.value


class _Adler:
    def __init__(self) -> None:
        self._value = 1

    def update(self, data: memoryview) -> None:
        from isal.isal_zlib import adler32

        self._value = adler32(data, self._value)

    def hexdigest(self) -> str:
        return f"{self._value:08x}"


def _new_hasher(name: str) -> Any:
    if name == "adler32":
        return _Adler()
    if name == "blake3":
        from blake3 import blake3

        return blake3()
    return xxh3_128()
