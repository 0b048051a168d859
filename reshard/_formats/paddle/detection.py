"""Telling Paddle's checkpoints by the names of their files."""

import re

from reshard._containers.json_files import read_object, weight_map_in
from reshard._containers.torch_load import is_torch_file
from reshard._core.errors import CheckpointError
from reshard._formats.common.single_files import first_bytes
from reshard._formats.contract import Source

SCHEDULER, ARGUMENTS = "scheduler.pdparams", "training_args.bin"
WEIGHTS_FOLDER, STATE_FOLDER, MASTERS_FOLDER = "model_state", "optimizer_state", "master_weight"
PARTS = (WEIGHTS_FOLDER, STATE_FOLDER, MASTERS_FOLDER)
WEIGHTS, STATE, MASTERS = "model", "optimizer", "master_weights"
INDEX_END = ".safetensors.index.json"
STATE_INDEXES = f"({STATE}|{MASTERS}){re.escape(INDEX_END)}"
STATE_PARTS = rf"({STATE}|{MASTERS})-\d+-of-\d+\.safetensors"
ADAPTER = "peft_model"
WEIGHT_FILES = rf"({WEIGHTS}|{ADAPTER})({re.escape(INDEX_END)}|-\d+-of-\d+\.safetensors)"
INDEX_FILES = r"\d+\.metadata"
DATA_FILES = r"\d+_\d+\.(distcp|safetensors)"
PART_FOLDERS = f"({'|'.join(PARTS)})"


def detect_unified(source: Source) -> bool:
    if source.file is not None and not source.names(f"{STATE_INDEXES}|{WEIGHTS}{INDEX_END}"):
        return False
    if STATE + INDEX_END in source.listing or SCHEDULER in source.listing:
        return bool(source.matching(WEIGHT_FILES))
    return {ARGUMENTS, WEIGHTS + INDEX_END} <= source.listing.keys() and _has_paddles_names(source)


def _has_paddles_names(source: Source) -> bool:
    """Whether weights that were saved alone are the Trainer's, and no Hugging Face model."""
    from reshard._formats.paddle.transposes import only_paddles

    path = source.path(WEIGHTS + INDEX_END)
    try:
        index = read_object(path, source.reader)
        names = weight_map_in(index, path)
    except CheckpointError:
        return False
    # transformers and reshard count the parameters, and PaddleFormers does not.
    return "total_parameters" not in str(index.get("metadata")) and bool(only_paddles(names))


def detect(source: Source) -> bool:
    if detect_unified(source):
        return True
    if source.file is None:
        return is_flex(source) or has_parts(source)
    if source.names(rf"{INDEX_FILES}|.*\.pdparams"):
        return True
    start = first_bytes(source)
    is_pickle = start[:2] in (b"\x80\x02", b"\x80\x03", b"\x80\x04") and not is_torch_file(start)
    return is_pickle and source.names(r".*\.pd\w+")


def is_flex(source: Source) -> bool:
    is_unindexed = source.names(r"0_\d+\.safetensors") and not source.names(r".*\.index\.json")
    return is_unindexed or source.names(rf"{INDEX_FILES}|\d+_\d+\.distcp")


def has_parts(source: Source) -> bool:
    return source.names(f"{PART_FOLDERS}/({INDEX_FILES}|{DATA_FILES})")
