"""What DST and the options ask a job to write."""

from reshard._api.options import Options
from reshard._core.checkpoint import Checkpoint
from reshard._core.errors import UsageError
from reshard._formats.contract import Target
from reshard._formats.discovery import read_checkpoint
from reshard._formats.registry import format_named
from reshard._storage import files
from reshard._storage.reader import Reader

_SINGLE_FILES = {
    ".safetensors": "hf",
    ".pt": "torch",
    ".pth": "torch",
    ".bin": "torch",
    ".pdparams": "paddle",
}


def target_for(
    source: Checkpoint, destination: str, options: Options, reader: Reader, merging: bool
) -> Target:
    like = None if options.like is None else read_checkpoint(options.like, reader)
    by_suffix = next((n for end, n in _SINGLE_FILES.items() if destination.endswith(end)), None)
    wishes = {
        f"--to {options.to}": options.to and format_named(options.to).name,
        f"--like {options.like}": like and _written_form(like.format),
        f"the name {files.basename(destination)}": by_suffix,
    }
    named = {why: name for why, name in wishes.items() if name}
    if len(set(named.values())) > 1:
        raise UsageError(
            f"{', but '.join(f'{why} means the format {name}' for why, name in named.items())}."
        )
    default = "hf" if merging else _written_form(source.format)
    chosen = format_named(next(iter(named.values()), default))
    if chosen.write is None:
        raise UsageError(
            f"reshard reads {chosen.name} but does not write it. Try --to {chosen.default_target}."
        )
    return Target(
        chosen,
        reader,
        file=files.basename(destination) if by_suffix else None,
        merging=merging,
        mesh=options.mesh,
        like=like,
        max_shard_size=options.max_shard_size,
        vocab_multiple=options.vocab_multiple,
    )


def _written_form(name: str) -> str:
    return format_named(name).default_target or name
