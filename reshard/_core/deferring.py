"""Putting off work that most jobs never need, so that each starts sooner."""

import re
from collections.abc import Callable, Iterator
from functools import cached_property
from importlib import import_module
from typing import Any


class Regex:
    """A module's regular expression, which is compiled when it is first used."""

    def __init__(self, pattern: str, flags: int = 0) -> None:
        self.pattern, self._flags = pattern, flags

    @cached_property
    def compiled(self) -> re.Pattern[str]:
        return re.compile(self.pattern, self._flags)

    # Each is the compiled pattern's own method, so a call in a loop costs nothing more.
    @cached_property
    def match(self) -> Callable[..., re.Match[str] | None]:
        return self.compiled.match

    @cached_property
    def fullmatch(self) -> Callable[..., re.Match[str] | None]:
        return self.compiled.fullmatch

    @cached_property
    def search(self) -> Callable[..., re.Match[str] | None]:
        return self.compiled.search

    @cached_property
    def findall(self) -> Callable[..., list[Any]]:
        return self.compiled.findall

    @cached_property
    def finditer(self) -> Callable[..., Iterator[re.Match[str]]]:
        return self.compiled.finditer

    @cached_property
    def split(self) -> Callable[..., list[str]]:
        return self.compiled.split

    @cached_property
    def sub(self) -> Callable[..., str]:
        return self.compiled.sub


def resolve(path: str) -> Any:
    """Import `module:name`. `pkgutil.resolve_name` takes a millisecond to compile its pattern."""
    module, _, name = path.partition(":")
    return getattr(import_module(module), name)


def deferred(path: str) -> Callable[..., Any]:
    """Stand for the function `module:name`, whose module is imported when it is first called."""
    return lambda *arguments, **keywords: resolve(path)(*arguments, **keywords)


class DeferredModule:
    """Stands for a module, which is imported when one of its names is first asked for."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __getattr__(self, name: str) -> Any:
        found = vars(self)[name] = getattr(import_module(self._name), name)
        return found
