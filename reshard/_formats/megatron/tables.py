"""The fixed values in profile.toml."""

from pathlib import Path
from typing import Any

from reshard._core import toml


def profile_table(name: str, **values: Any) -> dict[str, Any]:
    """Return a table of profile.toml, with `values` filled in."""
    text = Path(__file__).with_name("profile.toml").read_text("utf-8")
    table = toml.loads(text)[name]
    return {key: None if value == {} else value for key, value in table.items()} | values
