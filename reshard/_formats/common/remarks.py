"""What a job knew of its output, but that the format, the names and the shapes do not show.

Remarks are JSON within the output's own index or header, so they cannot outlive it. Most outputs
need none.
"""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from reshard._containers import trailers
from reshard._containers.json_files import parse_object
from reshard._core.box import is_shape
from reshard._core.checkpoint import Checkpoint
from reshard._core.errors import CheckpointError, ConversionError
from reshard._core.facts import RankOrder
from reshard._core.output import OutputFile
from reshard._edits.rank_order import with_stored_orders
from reshard._formats.common.headers import REMARKS_KEY, is_remarks
from reshard._formats.common.side_tensors import with_side_tensors
from reshard._formats.contract import Format, Source
from reshard._layout.limits import MOST_RANKS
from reshard._models.namings import NAMINGS

VERSION = 1


class Remarks(NamedTuple):
    naming: str | None = None
    rank_orders: Mapping[str, RankOrder] = {}
    """The orders of fused weights, from `orders_to_record`."""
    rotary_interleaved: bool = False
    keeps_names: bool = False
    side_tensors: Sequence[str] = ()
    """The containers of tensors beside the model, from `side_containers`."""
    trained_with: Mapping[str, Any] = {}
    """The settings that `keeps_names` stands for, if they are known: some families have them."""

    def fields(self) -> dict[str, Any]:
        """Return what is to be stored, which is empty if there is nothing to say."""
        said = {name: value for name, value in self._asdict().items() if value}
        return {"version": VERSION, **said} if said else {}

    def text(self) -> str:
        return json.dumps(self.fields(), separators=(",", ":")) if self.fields() else ""


def parse_remarks(fields: Mapping[str, Any], where: str) -> Remarks:
    if (version := fields.get("version")) != VERSION:
        raise CheckpointError(
            f"{where} has reshard's remarks of version {version!r:.20}, and this reshard reads "
            f"version {VERSION}. Upgrade reshard."
        )
    remarks = Remarks(**{name: fields[name] for name in Remarks._fields if name in fields})
    orders = remarks.rank_orders
    if (
        remarks.naming not in (None, *NAMINGS)
        or {type(orders), type(remarks.trained_with)} != {dict}
        or not all(map(_is_order, orders.values()))
        or not isinstance(remarks.side_tensors, list | tuple)
        or not all(type(name) is str for name in remarks.side_tensors)
    ):
        raise CheckpointError(f"{where}: reshard's remarks are damaged. Copy the file again.")
    return remarks._replace(rank_orders={name: RankOrder(*pair) for name, pair in orders.items()})


def _is_order(pair: Any) -> bool:
    return is_shape(pair) and len(pair) == 2 and 0 < pair[0] <= MOST_RANKS and pair[1] < 2


def read_remarks(checkpoint: Checkpoint, source: Source, kind: Format) -> Remarks:
    """Read the remarks of a checkpoint that has just been read from `source`."""
    text: str | bytes | None = None
    where = checkpoint.path
    if checkpoint.source.header is not None:
        value = checkpoint.source.header.get(REMARKS_KEY)
        text = value if is_remarks(value) else None
    elif (name := _index_of(checkpoint, kind)) is not None:
        where = source.path(name)
        text = trailers.trailer_in(source.reader.open(where))
    if text is None:
        return Remarks()
    return parse_remarks(parse_object(text, f"reshard's remarks in {where}"), where)


def with_remarks(checkpoint: Checkpoint, remarks: Remarks) -> Checkpoint:
    checkpoint = checkpoint.with_model(recorded_naming=remarks.naming)
    if remarks.rotary_interleaved:
        checkpoint = checkpoint.with_model(rotary_interleaved=True)
    if remarks.trained_with:
        checkpoint = checkpoint.with_model(trained_with=remarks.trained_with)
    elif remarks.keeps_names:
        refusal = inherited_refusal(checkpoint.path)
        checkpoint = checkpoint.with_model(keeps_names=True, naming_refusal=refusal)
    checkpoint = with_side_tensors(checkpoint, remarks.side_tensors)
    return with_stored_orders(checkpoint, remarks.rank_orders)


def inherited_refusal(folder: str) -> str:
    return (
        f"{folder} was made from a Megatron checkpoint whose settings change the meaning of its "
        "weights, or contradict the config. Pass --names keep, or start from that one again."
    )


def append_remarks(file: OutputFile, remarks: str) -> OutputFile:
    """Append the remarks to a zip or a pickle that is an index, or that holds a whole model."""
    if len(remarks) > trailers.LONGEST:
        raise ConversionError(
            f"{file.name} has no room for {len(remarks):,} bytes of remarks on the order of fused "
            "weights, and on tensors beside the model. Write safetensors, or leave those out."
        )
    return trailers.with_trailer(file, remarks.encode()) if remarks else file


def _index_of(checkpoint: Checkpoint, kind: Format) -> str | None:
    names = [name for name, size in checkpoint.source.files.items() if size]
    is_index = re.compile("|".join(kind.index_files)).fullmatch
    return next(filter(is_index, names), names[0] if names and kind.write else None)
