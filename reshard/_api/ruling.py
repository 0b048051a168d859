"""--rules and --reverse."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import partial

from reshard._api.layouts import layout_for
from reshard._api.options import Options
from reshard._core.checkpoint import Checkpoint
from reshard._core.errors import UsageError
from reshard._core.ops import uncast
from reshard._core.sizes import MIB
from reshard._edits.quantization import packed_tensors
from reshard._formats.contract import Target
from reshard._formats.registry import format_named
from reshard._formats.remarks import RECORDED_NAMING
from reshard._formats.scalars import scalar_of
from reshard._rules.apply import Setting, applied
from reshard._rules.lines import RuleError
from reshard._rules.programs import Program, program_in_config, program_in_file, program_in_lines
from reshard._storage import files
from reshard._storage.reader import Reader

_MOST_RULE_BYTES = 256 * MIB


def apply_rules(
    checkpoint: Checkpoint,
    options: Options,
    reader: Reader,
    target: Target | None,
    twin: Checkpoint | None,
) -> Checkpoint:
    if options.rules is None:
        return checkpoint
    program = _program(options.rules, reader)
    setting = Setting(partial(scalar_of, reader), packed_tensors(checkpoint), _is_in_rank_order)
    # A naming that follows takes whole tensors from the rules, and packs them for the target.
    if target is not None and not target.merging and options.names in ("auto", "keep"):
        asks_for_layout = target.like or target.mesh or options.layout or target.file
        setting = setting._replace(
            template=target.like,
            layout=lambda draft: layout_for(draft, options, target),
            keeps_cuts=not asks_for_layout and target.keeps_containers(checkpoint),
            has_row_cuts=bool(target.mesh and target.mesh.fsdp > 1),
        )
    elif target is None and options.names in ("auto", "keep"):
        setting = setting._replace(twin=twin)
    program = program._replace(reverse=program.reverse or options.reverse)
    result = applied(program, checkpoint, setting)
    if RECORDED_NAMING not in result.extras or has_stored_matrices(result, checkpoint):
        return result
    return replace(result, extras={k: v for k, v in result.extras.items() if k != RECORDED_NAMING})


def has_stored_matrices(result: Checkpoint, source: Checkpoint) -> bool:
    """Whether most are the source's, only renamed or cast, and so still in its packing."""
    stored = {uncast(entry.tensor) for entry in source.tensors()}
    matrices = [uncast(entry.tensor) for entry in result.tensors() if len(entry.tensor.shape) > 1]
    return 2 * sum(matrix not in stored for matrix in matrices) < max(len(matrices), 1)


def _program(rules: object, reader: Reader) -> Program:
    if isinstance(rules, Mapping):
        return program_in_config(rules, "rules")
    if not isinstance(rules, str | os.PathLike):
        if not isinstance(rules, Iterable) or isinstance(rules, bytes):
            raise UsageError(f"rules is a path or a list of statements, not {rules!r}.")
        return program_in_lines(rules, "rules")
    path = files.normalized(rules)
    size = None if "\n" in path else files.file_size(path)
    if size is None:
        if "->" in path:
            raise UsageError("--rules takes a file. In Python, statements go in a list.")
        raise RuleError(
            f"--rules {path} is {'a folder' if files.is_folder(path) else 'not a file'}."
        )
    if size > _MOST_RULE_BYTES:
        raise RuleError(f"{path} has {size:,} bytes: too many for a file of rules.")
    return program_in_file(reader.open(path).read(0, size) if size else b"", path)


def _is_in_rank_order(checkpoint: Checkpoint) -> bool:
    """Megatron's readers put a fused tensor's parts together again."""
    return format_named(checkpoint.format).framework != "megatron"
