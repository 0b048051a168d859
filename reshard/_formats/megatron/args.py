"""The `args` that Megatron-LM saves: the command line of the training job."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from reshard._containers.pickles.emit import new
from reshard._containers.pickles.inert import Global, Record
from reshard._core.errors import CheckpointError
from reshard._layout.mesh import Mesh

OWN_KEY = "reshard"
"""Holds what the next job needs to know of a checkpoint whose `args` are not Megatron's own."""
MADE_FLAG = "made_by_reshard"
"""Marks `args` that no training job saved, and which lack most of its fields."""
_OWN_VERSIONS = _PLAIN, _WITH_NUMBERING = 1, 2
_MOST = 1 << 40
_NAMESPACE = Global("argparse", "Namespace")


class Numbering(NamedTuple):
    """The counts that restore a left-out layer or expert, which rank files' own numbers hide."""

    layers: Sequence[int]
    """The layers in each model chunk, in the model's order."""
    experts: int
    """The experts on each rank."""

    @staticmethod
    def within(common: Mapping[Any, Any], chunks: int, where: str) -> Numbering | None:
        own = common.get(OWN_KEY)
        if not isinstance(own, dict) or own.get("version") == _PLAIN:
            return None
        if (version := own.get("version")) != _WITH_NUMBERING:
            raise CheckpointError(
                f"{where} has reshard's entry of version {version!r:.20}. Upgrade reshard."
            )
        layers, experts = own.get("layers"), own.get("experts")
        counts: list[Any] = [*layers, experts] if isinstance(layers, list) else []
        if len(counts) != chunks + 1 or not all(type(n) is int and 0 <= n < _MOST for n in counts):
            raise CheckpointError(f"{where}: reshard's entry does not fit the rank files.")
        return Numbering(counts[:-1], counts[-1])

    def add_to(self, common: Mapping[Any, Any]) -> dict[Any, Any]:
        own = {**common.get(OWN_KEY, {}), "version": _WITH_NUMBERING}
        return {**common, OWN_KEY: {**own, "layers": list(self.layers), "experts": self.experts}}


class Args(NamedTuple):
    """Typed access to `args`. A field that is absent, or of another type, reads as None."""

    fields: Mapping[str, Any] = {}
    saved: Any = None
    """Megatron's own object, if there is one."""

    @staticmethod
    def within(common: Mapping[Any, Any]) -> Args:
        """Return the args of the job that trained it, or else reshard's own record."""
        saved, own = Args.saved_in(common), common.get(OWN_KEY)
        has_record = isinstance(own, dict) and own.get("version") in _OWN_VERSIONS
        if not has_record or (saved.saved is not None and not saved.flag(MADE_FLAG)):
            return saved
        fields = common[OWN_KEY].get("args")
        return Args(fields if isinstance(fields, dict) else {})

    @staticmethod
    def saved_in(common: Mapping[Any, Any]) -> Args:
        """Return what Megatron's loader finds, which reshard may have written."""
        saved = common.get("args")
        if isinstance(saved, Record):
            return Args(saved.fields, saved)
        return Args(saved, saved) if isinstance(saved, dict) else Args()

    def size(self, name: str) -> int | None:
        value = self.fields.get(name)
        return value if type(value) is int and 0 < value < _MOST else None

    def number(self, *names: str) -> float | None:
        """Return the first finite number among these fields, which releases name differently."""
        values = (self.fields.get(name) for name in names)
        plain = (v for v in values if type(v) is float or (type(v) is int and abs(v) < _MOST))
        return next((value for value in plain if math.isfinite(value)), None)

    def text(self, name: str) -> str | None:
        value = self.fields.get(name)
        return value if type(value) is str else None

    def flag(self, *names: str) -> bool:
        return any(self.fields.get(name) is True for name in names)

    @property
    def mesh(self) -> Mesh:
        axes = ("tensor", "pipeline", "virtual_pipeline", "expert")
        return Mesh(*(self.size(f"{axis}_model_parallel_size") or 1 for axis in axes))

    @property
    def expert_tp(self) -> int:
        return self.size("expert_tensor_parallel_size") or self.mesh.tp

    @property
    def kv_heads(self) -> int | None:
        is_grouped = self.flag("group_query_attention")
        return self.size("num_query_groups" if is_grouped else "num_attention_heads")

    @property
    def head_dim(self) -> int | None:
        hidden, heads = self.size("hidden_size"), self.size("num_attention_heads")
        return self.size("kv_channels") or (hidden // heads if hidden and heads else None)

    @property
    def is_tied(self) -> bool | None:
        untied = self.fields.get("untie_embeddings_and_output_weights")
        return not untied if type(untied) is bool else None

    @property
    def is_gated(self) -> bool:
        return "swiglu" not in self.fields or self.flag("swiglu", "quick_geglu")

    @property
    def vocab(self) -> int | None:
        """The number of tokens, if `args` determine it."""
        stated, padded = self.size("vocab_size"), self.size("padded_vocab_size")
        multiple = self.size("make_vocab_size_divisible_by") or 0
        unit = multiple * self.mesh.tp
        if stated is None:
            return padded if unit == 1 else None
        # Older releases' NullTokenizer has one token more than it is asked for.
        is_full = bool(unit) and stated % unit == 0 and padded == stated + unit
        return stated + 1 if is_full and self.text("tokenizer_type") == "NullTokenizer" else stated

    def with_fields(self, fields: Mapping[str, Any]) -> Any:
        """Return an object like the saved one, or else a Namespace, that has these fields."""
        if isinstance(self.saved, dict):
            return dict(fields)
        return new(self.saved.origin if self.saved is not None else _NAMESPACE, dict(fields))


def own_entry(fields: Mapping[str, Any]) -> dict[str, Any]:
    return {OWN_KEY: {"version": _PLAIN, "args": dict(fields)}}
