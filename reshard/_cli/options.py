"""The options that several commands share."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import click

from reshard._core.arguments import STATES
from reshard._formats.registry import FORMAT_NAMES
from reshard._models.namings import NAMING_CHOICES

F = TypeVar("F", bound=Callable[..., Any])
Decorator = Callable[[F], F]

PATH = click.Path(readable=False)


def together(*decorators: Decorator[Any]) -> Decorator[Any]:
    def apply(function: F) -> F:
        for decorator in reversed(decorators):
            function = decorator(function)
        return function

    return apply


def flag(name: str, text: str) -> Decorator[Any]:
    return click.option(name, is_flag=True, help=text)


def globs(name: str, text: str) -> Decorator[Any]:
    return click.option(name, multiple=True, metavar="GLOB", help=f"{text} Repeatable.")


def count(name: str, text: str) -> Decorator[Any]:
    return click.option(name, type=int, metavar="N", help=text)


def path(name: str, metavar: str, text: str) -> Decorator[Any]:
    return click.option(name, type=PATH, metavar=metavar, help=text)


def word(
    name: str, choices: Sequence[str], text: str, metavar: str | None = None
) -> Decorator[Any]:
    """Declare an option with completion. The API checks its value, so both give one message."""

    def complete(context: click.Context, option: click.Parameter, start: str) -> list[str]:
        return [choice for choice in choices if choice.startswith(start)]

    names = [name, "from_"] if name == "--from" else [name]
    return click.option(
        *names, metavar=metavar or "|".join(choices), help=text, shell_complete=complete
    )


from_format = word("--from", FORMAT_NAMES, f"Skip detection: {', '.join(FORMAT_NAMES)}.", "FORMAT")
family = click.option(
    "--family",
    multiple=True,
    type=PATH,
    metavar="FILE",
    help="A TOML file that describes a model of your own. Repeatable.",
)
naming = together(
    path("--config", "PATH", "The model's config.json, or its folder. Default: found near SRC."),
    family,
    word("--names", NAMING_CHOICES, f"Names and packing: {', '.join(NAMING_CHOICES)}.", "NAMING"),
    path("--rules", "FILE", "Statements such as 'a, b -> c' that rename and repack tensors."),
    flag("--reverse", "Run the rules backwards."),
)
reading = together(
    from_format,
    path("--from-layout", "FILE", "How a folder of rank files that record no cuts was cut."),
    globs("--include", "Take only these tensors, with their optimizer state, or a group: 'ema.*'."),
    globs("--exclude", "Leave out these tensors, with their optimizer state."),
    naming,
)
casting = together(
    word(
        "--dtype",
        ("bf16", "fp16", "fp32", "fp64"),
        "Cast weights to bf16, fp16, fp32 or fp64.",
        "DTYPE",
    ),
    globs("--keep-dtype", "Leave these weights in the dtype that they have."),
)
values = together(
    word("--state", STATES, "Take the weights, the optimizer state, or everything."),
    flag("--masters", "Take the weights from the optimizer's fp32 masters."),
    casting,
)
moving = together(
    click.option(
        "--max-memory",
        metavar="SIZE",
        help="Tensor data held at once. The index comes on top. Default: 256MiB.",
    ),
    count("--workers", "Threads. Default: from the cores that this process may use."),
)

as_json = click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
printing = together(as_json, flag("--quiet", "Print only warnings and errors."))
