"""Faults in a family's file that loading it does not find. The tests check the shipped files."""

from reshard._core.errors import UsageError
from reshard._models.catalog import Listed


def check_family(listed: Listed) -> None:
    if not (listed.family.file.layer or listed.family.file.kinds):
        raise UsageError(f"{listed.path}: layer is missing. It lists the blocks of each layer.")
