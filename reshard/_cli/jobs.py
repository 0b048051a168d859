"""`reshard merge`, `reshard average` and `reshard convert`."""

from typing import Any

import click

from reshard._api import jobs
from reshard._cli import options
from reshard._cli.output import print_json, print_lines
from reshard._core.arguments import ENGINES, LORA_MODES, QUANTIZATIONS
from reshard._core.reports import Report
from reshard._engine.launchers import speaks_for_job
from reshard._formats.registry import FORMAT_NAMES
from reshard._report.jobs import job_lines

_one_source = click.argument("src", type=options.PATH)
_adapters = options.together(
    options.word("--lora", LORA_MODES, "Fold adapters in, or write them for peft."),
    options.path("--base", "SRC", "The model that the adapter is folded into."),
)
_writing = options.together(
    click.argument("dst", type=options.PATH),
    options.reading,
    options.values,
    options.flag("--dequantize", "Turn quantized weights into plain ones, of --dtype or bf16."),
    options.word("--quantize", QUANTIZATIONS, "Store linear layers as e4m3, in scaled blocks."),
    click.option(
        "--max-shard-size", metavar="SIZE", help="Largest safetensors file. Default: 5GB."
    ),
    options.moving,
    options.word(
        "--engine", ENGINES, "This process (default), a Ray cluster, or a launcher's ranks."
    ),
    options.flag("--verify", "Read the result back and compare it before it is published."),
    options.flag("--dry-run", "Print the plan and write nothing."),
    options.flag("--overwrite", "Replace the checkpoint in DST, once the new one is complete."),
    options.printing,
)


@click.command()
@_one_source
@_adapters
@_writing
def merge(as_json: bool, **arguments: Any) -> None:
    """Write full parameters for one card.

    DST becomes a Hugging Face folder, or one file if it ends in .safetensors, .pt, .pth, .bin or
    .pdparams.

    \b
    Example:
      reshard merge run/step-1000 model --dtype bf16
    """
    _show(jobs.merge(**arguments), as_json, arguments)


@click.command(short_help="Write the mean of several checkpoints' weights.")
@click.argument("sources", nargs=-1, required=True, type=options.PATH, metavar="SRC...")
@click.option("--weights", metavar="W,W,...", help="How much each SRC counts. Default: all alike.")
@_adapters
@_writing
def average(as_json: bool, **arguments: Any) -> None:
    """Write the mean of several checkpoints' weights, as merge would write one.

    Their formats and layouts may differ. Integer tensors come from the last SRC, and the config
    and the tokenizer from the last that has a config.

    \b
    Example:
      reshard average run/step-800 run/step-900 run/step-1000 model --weights 1,1,2
    """
    _show(jobs.average(**arguments), as_json, arguments)


@click.command()
@options.word("--to", FORMAT_NAMES, "The format to write. Default: that of SRC.", "FORMAT")
@click.option(
    "--for",
    "for_",
    multiple=True,
    metavar="NAME==VERSION",
    help="The release that will load DST, such as vllm==0.19.1. Repeatable.",
)
@options.count("--tp", "Tensor-parallel ranks.")
@options.count("--pp", "Pipeline stages.")
@options.count("--vpp", "Model chunks on each stage.")
@options.count("--ep", "Expert-parallel ranks.")
@options.count("--fsdp", "Ranks that share axis 0 of every tensor.")
@options.count("--vocab-multiple", "Pad Megatron's vocabulary to a multiple of N x tp.")
@click.option("--zero", type=int, metavar="STAGE", help="The ZeRO stage that will load DST.")
@options.path("--like", "CKPT", "Take the format, names, dtypes and shards of this checkpoint.")
@options.path("--layout", "FILE", "A TOML file that says how each tensor is cut.")
@_one_source
@_writing
def convert(as_json: bool, **arguments: Any) -> None:
    """Write another parallel layout, another format, or both.

    \b
    Example:
      reshard convert run/step-1000 step-1000-on-8 --fsdp 8
    """
    _show(jobs.convert(**arguments), as_json, arguments)


def _show(report: Report, as_json: bool, arguments: dict[str, Any]) -> None:
    if as_json:
        print_json(vars(report))
    elif (report.dry_run or not arguments["quiet"]) and speaks_for_job(arguments["engine"]):
        print_lines(job_lines(report))
