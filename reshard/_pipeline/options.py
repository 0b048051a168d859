"""The options of all commands, checked and in one form."""

import os
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from reshard._consumers.releases import NO_CONSUMERS, Consumers, parse_consumers
from reshard._core.arguments import (
    ENGINES,
    LORA_MODES,
    QUANTIZATIONS,
    STATES,
    Globs,
    Paths,
    Rules,
    choice,
)
from reshard._core.dtypes import DType, parse_cast_target
from reshard._core.errors import UsageError
from reshard._core.facts import FamilyFiles
from reshard._core.sizes import parse_size
from reshard._engine.settings import RunSettings
from reshard._formats.contract import USUAL_SHARD_SIZE
from reshard._formats.registry import format_named
from reshard._layout.limits import MOST_RANKS
from reshard._layout.mesh import Mesh
from reshard._models.namings import NAMING_CHOICES
from reshard._storage import files


class Options(NamedTuple):
    """The options that bear on a job's result. Only the package `request` reads them."""

    from_: str | None = None
    from_layout: str | None = None
    config: str | None = None
    family: FamilyFiles = ()
    state: str | None = None
    include: tuple[str, ...] = ()
    exclude: tuple[str, ...] = ()
    lora: str | None = None
    base: str | None = None
    masters: bool = False
    dequantize: bool = False
    quantize: str | None = None
    rules: Rules | None = None
    reverse: bool = False
    names: str = "auto"
    dtype: DType | None = None
    keep_dtype: tuple[str, ...] = ()
    to: str | None = None
    for_: Consumers = NO_CONSUMERS
    like: str | None = None
    layout: str | None = None
    mesh: Mesh | None = None
    given_axes: tuple[str, ...] = ()
    vocab_multiple: int | None = None
    zero: int | None = None
    max_shard_size: int = USUAL_SHARD_SIZE


def parse_options(arguments: Mapping[str, Any]) -> tuple[Options, RunSettings]:
    """Check a public function's arguments, given by name. None stands for the default."""
    given = {name: value for name, value in arguments.items() if value is not None}

    def parse(names: Iterable[str]) -> dict[str, Any]:
        own = {name: given[name] for name in names if name in given}
        return own | {n: _PARSERS[n](value, _flag(n)) for n, value in own.items() if n in _PARSERS}

    values, settings = parse(Options._fields), parse(RunSettings._fields)
    if sizes := parse(Mesh._fields):
        values |= {"mesh": _mesh(sizes), "given_axes": tuple(sizes)}
    options = Options(**values)
    _check_combination(options)
    if options.base is not None:
        _check_beside_base(options)
    return options, RunSettings(**settings)


def with_absolute_paths(options: Options) -> Options:
    """Pin the paths of options that outlive the call, and so perhaps the working folder."""
    rules = options.rules
    if isinstance(rules, str | os.PathLike):
        path = files.normalized(rules)
        rules = files.absolute(path) if files.exists(path) else path
    elif isinstance(rules, Iterator):
        rules = list(rules)
    return options._replace(
        config=options.config and files.absolute(options.config),
        from_layout=options.from_layout and files.absolute(options.from_layout),
        rules=rules,
    )


def _check_combination(options: Options) -> None:
    layouts = {"--like": options.like, "--layout": options.layout, str(options.mesh): options.mesh}
    if (
        options.like
        and options.mesh
        and options.to
        and format_named(options.to).fits_itself_to_like
    ):
        del layouts["--like"]
    if len(chosen := [flag for flag, value in layouts.items() if value is not None]) > 1:
        raise UsageError(f"{' and '.join(chosen)} each set the layout. Give one of them.")
    _check_dtypes(options)
    if options.reverse and options.rules is None:
        raise UsageError("--reverse runs --rules backwards, but there are no --rules.")


def _check_dtypes(options: Options) -> None:
    if options.keep_dtype and not (options.dtype or options.dequantize or options.quantize):
        raise UsageError("--keep-dtype spares tensors from --dtype, which is not given.")
    if options.like is not None and options.dtype is not None:
        raise UsageError("--like sets the dtypes, so --dtype cannot go with it.")
    if options.quantize and options.lora == "adapter":
        raise UsageError("peft loads no FP8 adapter. Leave out --quantize, or pass --lora fold.")


def _check_beside_base(options: Options) -> None:
    if options.lora == "adapter":
        raise UsageError("--base folds the adapter in, and --lora adapter does not. Give only one.")
    if options.state not in (None, "model"):
        raise UsageError(f"--base writes only weights. Leave out --state {options.state}.")


def _mesh(sizes: Mapping[str, int]) -> Mesh:
    mesh = Mesh(**sizes)
    ranks = mesh.tp * mesh.pp * mesh.ep * mesh.fsdp
    if max(ranks, mesh.pp * mesh.vpp) > MOST_RANKS:
        what = f"{ranks:,} ranks" if ranks > MOST_RANKS else f"{mesh.pp * mesh.vpp:,} model chunks"
        raise UsageError(f"{mesh} makes {what}, and reshard writes at most {MOST_RANKS:,}.")
    return mesh


def _flag(name: str) -> str:
    return "--" + name.strip("_").replace("_", "-")


def _globs(value: Globs, flag: str) -> tuple[str, ...]:
    return (value,) if isinstance(value, str) else tuple(value)


def _count(value: Any, flag: str) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__") or value < 1:
        raise UsageError(f"{flag} must be a whole number from 1 up, not {value!r}.")
    return int(value)


def _zero_stage(value: Any, flag: str) -> int:
    if isinstance(value, bool) or value not in (0, 1, 2, 3):
        raise UsageError(f"{flag} must be a ZeRO stage from 0 to 3, not {value!r}.")
    return int(value)


def _families(value: Paths, flag: str) -> FamilyFiles:
    if value == ():
        return ()
    from reshard._models.own_families import read_own_families  # Most jobs start sooner without.

    return read_own_families(value)


_PATHS = ("base", "config", "from_layout", "layout", "like")
_PARSERS: dict[str, Any] = {
    **dict.fromkeys(_PATHS, lambda value, flag: files.normalized(value)),
    **dict.fromkeys(("include", "exclude", "keep_dtype"), _globs),
    **dict.fromkeys(("max_memory", "max_shard_size"), parse_size),
    **dict.fromkeys(("workers", "vocab_multiple", *Mesh._fields), _count),
    "family": _families,
    "for_": parse_consumers,
    "zero": _zero_stage,
    "dtype": lambda value, flag: parse_cast_target(value),
    "state": lambda value, flag: choice(value, flag, STATES),
    "names": lambda value, flag: choice(value, flag, NAMING_CHOICES),
    "engine": lambda value, flag: choice(value, flag, ENGINES),
    "lora": lambda value, flag: choice(value, flag, LORA_MODES),
    "quantize": lambda value, flag: choice(value, flag, QUANTIZATIONS),
}
