"""Megatron's legacy format, --ckpt-format torch."""

import re

from reshard._formats.contract import Format
from reshard._formats.megatron.legacy_read import detect, read
from reshard._formats.megatron.legacy_write import write
from reshard._formats.megatron.origin import TRACKER
from reshard._formats.megatron.ranks import FOLDERS, MODEL_FILE, OPTIMIZER_FILES

FORMAT = Format(
    "megatron-legacy",
    "megatron",
    detect,
    read,
    write,
    data_files=[f"{FOLDERS}/({re.escape(MODEL_FILE)}|{OPTIMIZER_FILES})"],
    marker=TRACKER,
    naming="megatron",
    axes=["tp", "pp", "vpp", "ep"],
    needs_own_names=True,
)
