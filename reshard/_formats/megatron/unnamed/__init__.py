"""Optimizer state that Megatron saves without parameter names, and finding those names.

`choice.py` decides whether a job needs them. Then `stored.py` reads each rank's flat buffers,
`layouts.py` proposes which weights they hold and in which order, `offsets.py` places those,
`proof.py` keeps the proposal whose masters round to the weights, and `naming.py` makes the entries.
"""
