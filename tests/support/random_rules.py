"""Random AOA programs that avoid the known faults of Paddle's engine.

Each name is written once and read once. A statement with a fused tag reads a source and writes a
result, so that both shard counts are plain. Only shapes and dtypes are followed here, not values.
"""

import itertools
import random

import torch

LAYERS = (0, 1, 3)


class Program:
    def __init__(self, seed, is_reversible=False):
        self._dice, self._is_reversible = random.Random(seed), is_reversible
        self._values, self._numbers = torch.Generator().manual_seed(seed), itertools.count()
        self.statements, self.sources, self.results = [], {}, {}
        self.source_counts, self.result_counts = {}, {}
        steps = [self._split, self._concat, self._transpose, self._permute, self._cast]
        for _ in range(self._dice.randint(1, 3)):
            shape = [self._dice.choice((2, 4, 6, 12)) for _ in range(self._dice.randint(2, 3))]
            self._live = {}
            self._live[self._source(shape)] = torch.zeros(shape)
            for _ in range(self._dice.randint(1, 6)):
                name = self._dice.choice(list(self._live))
                self._dice.choice(steps)(name, self._live.pop(name))
            for name, like in self._live.items():
                self._result(name, like.shape, like.dtype)
        for _ in range(self._dice.randint(0, 2)):
            self._fused()

    def _name(self):
        return f"n{next(self._numbers)}.w"

    def _count(self, shape):
        return self._dice.choice([n for n in (1, 2, 4) if shape[1] % n == 0])

    def _source(self, shape, dtype=torch.float32, name=None):
        name = name or self._name()
        self.sources[name] = torch.randn(tuple(shape), generator=self._values).to(dtype)
        self.source_counts[name] = self._count(shape)
        return name

    def _result(self, name, shape, dtype=torch.float32):
        self.results[name] = torch.zeros(tuple(shape), dtype=dtype)
        self.result_counts[name] = self._count(shape)

    def _write(self, left, likes, attributes=""):
        names = [self._name() for _ in likes]
        self._live.update(zip(names, likes, strict=True))
        self.statements.append(f"{left} -> {', '.join(names)}{attributes}")

    def _split(self, name, like):
        axis = self._dice.randrange(like.ndim)
        counts = [n for n in (2, 3) if like.shape[axis] % n == 0]
        if not counts:
            return self._transpose(name, like)
        return self._write(name, like.chunk(self._dice.choice(counts), axis), f", axis={axis}")

    def _concat(self, name, like):
        if like.dtype != torch.float32:
            return self._transpose(name, like)
        axis, shape = self._dice.randrange(like.ndim), list(like.shape)
        if alike := [
            n for n, t in self._live.items() if (t.shape, t.dtype) == (like.shape, like.dtype)
        ]:
            del self._live[alike[0]]
            other = alike[0]
        else:
            shape[axis] += 0 if self._is_reversible else self._dice.randint(0, 3)
            other = self._dice.choice(("{}^T", "{}"))
            other = other.format(self._source(shape[::-1] if "^" in other else shape))
        names = ", ".join(self._dice.sample([name, other], 2))
        return self._write(names, [torch.cat([like, torch.zeros(shape)], axis)], f", axis={axis}")

    def _transpose(self, name, like):
        self._write(f"{name}^T", [like.permute(*reversed(range(like.ndim)))])

    def _permute(self, name, like):
        order = self._dice.sample(range(like.ndim), like.ndim)
        self._write(name, [like.permute(order)], f", permute='{order}'")

    def _cast(self, name, like):
        if self._is_reversible:
            return self._write(name, [like])
        dtype = self._dice.choice(("float16", "bfloat16"))
        return self._write(name, [like.to(getattr(torch, dtype))], f", dtype='{dtype}'")

    def _fused(self):
        tag = self._dice.choice(("fused_qkv", "fused_qkv_old", "fused_ffn"))
        heads, size = self._dice.choice((4, 8, 12)), self._dice.randint(1, 3)
        widths = [4 * size] * 2 if tag == "fused_ffn" else [heads * size, 4 * size, 4 * size]
        forms = [(widths, [sum(widths)]), ([sum(widths)], widths), ([sum(widths)], [sum(widths)])]
        left, right = (
            {f"layers.$LAYER_ID.{self._name()}": width for width in side}
            for side in self._dice.choice(forms[: 2 if tag == "fused_qkv" else 3])
        )
        for layer in map(str, LAYERS):
            for name, width in left.items():
                self._source((3, width), name=name.replace("$LAYER_ID", layer))
            for name, width in right.items():
                self._result(name.replace("$LAYER_ID", layer), (3, width))
        counts = f", num_heads={heads}, num_key_value_groups=4" * (tag != "fused_ffn")
        self.statements.append(f"{', '.join(left)} -> {', '.join(right)}, {tag}{counts}")
