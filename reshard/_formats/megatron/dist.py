"""Megatron's torch_dist format."""

import re

from reshard._formats.contract import Format
from reshard._formats.megatron.dist_read import BACKENDS, COMMON, detect, read
from reshard._formats.megatron.dist_write import write
from reshard._formats.megatron.origin import TRACKER
from reshard._formats.megatron.training import megatron_training

FORMAT = Format(
    "megatron",
    "megatron",
    detect,
    read,
    write,
    marker=TRACKER,
    companions=[re.escape(BACKENDS), re.escape(COMMON)],
    has_index=True,
    naming="megatron",
    training=megatron_training,
    axes=["tp", "pp", "vpp", "ep"],
    needs_own_names=True,
)
