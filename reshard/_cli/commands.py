"""The commands by name. Each is imported, and its options are made, when it is asked for."""

from collections import UserDict
from typing import Any

import click

from reshard._core.deferring import resolve

_MODULES = {
    "inspect": "inspect",
    "merge": "jobs",
    "average": "jobs",
    "convert": "jobs",
    "verify": "verify",
    "delta": "delta",
    "families": "families",
}


class Commands(UserDict[str, Any]):
    def __init__(self) -> None:
        super().__init__(_MODULES)

    def __getitem__(self, name: str) -> click.Command:
        command: click.Command = resolve(f"reshard._cli.{self.data[name]}:{name}")
        return command
