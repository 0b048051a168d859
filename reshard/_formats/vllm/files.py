"""The names of the rank files. Those of a pipeline also have their stage."""

import re

from reshard._formats.contract import Source

_PART = r"\d{1,4}-part-\d{1,5}\.safetensors"
STAGED_FILES = rf"model-pp-\d{{1,3}}-tp-{_PART}"
FILES = rf"model-(rank|pp-\d{{1,3}}-tp)-{_PART}"
FIRST_RANKS_FILES = r"model-(rank|pp-0-tp)-0-part-\d+\.safetensors"


def file_name(rank: int, part: int, stage: int, is_staged: bool) -> str:
    holder = f"pp-{stage}-tp" if is_staged else "rank"
    return f"model-{holder}-{rank}-part-{part}.safetensors"


def position_of(name: str) -> tuple[int, int, int]:
    """Give a file's stage, tensor rank and part."""
    *stage, rank, part = map(int, re.findall(r"\d+", name))
    return stage[0] if stage else 0, rank, part


def detect(source: Source) -> bool:
    return source.file is None and source.names(FILES)
