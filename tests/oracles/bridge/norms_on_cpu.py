"""MiniMax-M2's mapping of its norms names a GPU as their device."""

from unittest.mock import Mock

import torch


def install():
    pass


def mend():
    from megatron.bridge.models.minimax_m2 import minimax_m2_bridge

    minimax_m2_bridge.torch = Mock(wraps=torch, device=lambda *_: "cpu")
