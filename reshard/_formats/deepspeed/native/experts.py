"""The experts of `deepspeed.moe`, which the ranks share out in blocks."""

from collections.abc import Iterable, Iterator, Mapping, Sequence

from reshard._core.deferring import Regex
from reshard._core.errors import ConversionError, UsageError
from reshard._core.grouping import group_by, groups_within
from reshard._core.optimizer import Group

_EXPERT = Regex(r"(.*\.deepspeed_moe\.)experts\.deepspeed_experts\.([0-9]{1,9})(\..*)")
_GROUP_NAME = Regex(r"ep_size_([1-9][0-9]{0,8})")
_LARGEST_GROUP = 178_956_971
"""The elements after which `split_params_into_different_moe_groups_for_optimizer` starts anew."""


class Experts:
    """The MoE layers among some weights, whose names have the global numbers."""

    def __init__(self, names: Iterable[str]) -> None:
        self.counts: dict[str, int] = {}
        """How many experts each layer has, by the start of its names."""
        self._found: dict[str, tuple[str, int, str]] = {}
        for found in filter(None, map(_EXPERT.fullmatch, names)):
            layer, number = found[1], int(found[2])
            self._found[found[0]] = layer, number, found[3]
            self.counts[layer] = max(self.counts.get(layer, 0), number + 1)

    def __contains__(self, name: str) -> bool:
        return name in self._found

    def owner(self, name: str) -> tuple[str, int]:
        """Give a weight's layer and the number of its expert."""
        return self._found[name][:2]

    def in_block(self, names: Iterable[str], block: int, ep: int) -> list[str]:
        """Keep what the ranks of one block have: its experts, and all that is no expert's."""
        return [name for name in names if name not in self or self._place(name, ep)[0] == block]

    def local_key(self, name: str, key: str, ep: int) -> str:
        """Give the key under which a rank's own model has the weight."""
        found = _EXPERT.fullmatch(key) if name in self else None
        if found is None:
            return key
        return f"{key[: found.start(2)]}{self._place(name, ep)[1]}{found[3]}"

    def _place(self, name: str, ep: int) -> tuple[int, int]:
        layer, number = self.owner(name)
        return divmod(number, max(self.counts[layer] // ep, 1))

    def layers_in_order(self, names: Iterable[str]) -> list[str]:
        """Sort the layers as they first occur in `names`, with any of their weights."""
        starts = ("".join(name.partition(".deepspeed_moe.")[:2]) for name in names)
        return [layer for layer in dict.fromkeys(starts) if layer in self.counts]

    def require_divisible(self, ep: int, ranks: int) -> None:
        if ep > 1 and not self.counts:
            raise ConversionError(
                f"--ep {ep} shares out the experts of deepspeed.moe, and this model has none. "
                "Leave it out: ZeRO cuts any other experts as it cuts all weights."
            )
        if ranks % ep:
            raise UsageError(
                f"--fsdp counts all of DeepSpeed's ranks, so --ep {ep} needs a multiple of {ep} "
                f"there, and not {ranks}."
            )
        counts = sorted(set(self.counts.values()))
        if any(count % ep for count in counts):
            sizes = (n for n in range(1, counts[0] + 1) if not any(c % n for c in counts))
            raise ConversionError(
                f"--ep {ep} does not divide the layers' {' and '.join(map(str, counts))} experts. "
                f"These would work: {', '.join(map(str, sizes))}."
            )

    def require_alike(self, trained: Iterable[str], sizes: Mapping[str, int]) -> None:
        """Every rank must flatten the same shapes, whichever experts it has."""
        own = (name for name in trained if name in self)
        for names in group_by(own, lambda name: self._found[name][::2]).values():
            count = self.counts[self.owner(names[0])[0]]
            if len(names) != count or len({sizes[name] for name in names}) > 1:
                raise ConversionError(
                    f"{names[0]} is not trained, or not of one size, in all {count} experts of its "
                    "layer, as deepspeed.moe needs. Take all of them or none."
                )

    def regroup(
        self, groups: Sequence[Group], ep: int, sizes: Mapping[str, int]
    ) -> Iterator[Group]:
        """Form the groups that the same script has at another EP."""
        for chunks in self._families(groups, sizes):
            settings, old_ep = chunks[0].settings, ep_of(chunks[0])
            if old_ep is None:
                yield chunks[0]
                continue
            members = self._in_model_order([name for c in chunks for name in c.parameters or ()])
            is_unlimited = any(self._elements(chunk, sizes) > _LARGEST_GROUP for chunk in chunks)
            limit = sum(sizes.values()) if is_unlimited else _LARGEST_GROUP
            blocks = (self.in_block(members, block, ep) for block in range(ep))
            cuts = (groups_within(limit, block, sizes.__getitem__) for block in blocks)
            for parts in zip(*cuts, strict=False):
                names = tuple(name for part in parts for name in part)
                yield Group({**settings, "name": f"ep_size_{ep}"}, names)

    def _families(self, groups: Sequence[Group], sizes: Mapping[str, int]) -> list[list[Group]]:
        """Collect the runs of groups that are one group of the script, cut up for its size."""
        families: list[list[Group]] = []
        for number, group in enumerate(groups):
            last = groups[number - 1]
            is_alike = number and ep_of(group) and repr(last.settings) == repr(group.settings)
            first = sum(sizes[name] for name in (group.parameters or ())[:1])
            if is_alike and self._elements(last, sizes) + first > _LARGEST_GROUP:
                families[-1].append(group)
                continue
            if is_alike and self._kinds(last) & self._kinds(group):
                raise ConversionError(
                    f"The script cuts its experts into optimizer groups by a rule of its own, as "
                    f"in groups {number - 1} and {number}, so those of another --ep are not "
                    "known. Pass --like a checkpoint that it saved with the new ep_size."
                )
            families.append([group])
        return families

    def _kinds(self, group: Group) -> set[tuple[str, str]]:
        return {self._found[name][::2] for name in group.parameters or () if name in self}

    def _elements(self, group: Group, sizes: Mapping[str, int]) -> int:
        return sum(sizes[name] for name in group.parameters or ()) // (ep_of(group) or 1)

    def _in_model_order(self, names: Sequence[str]) -> list[str]:
        """Sort by layer, then by expert. Each expert's own weights are in order already."""
        layers = {layer: at for at, layer in enumerate(self.layers_in_order(names))}
        return sorted(names, key=lambda name: (layers[self.owner(name)[0]], self.owner(name)[1]))


def ep_of(group: Group) -> int | None:
    """Give the EP of a group of experts, by the name under which DeepSpeed finds its ranks."""
    found = _GROUP_NAME.fullmatch(str(group.settings.get("name")))
    return int(found[1]) if found and group.settings.get("moe") else None
