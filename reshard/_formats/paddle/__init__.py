"""Paddle's FlexCheckpoint, and plain `.pdparams` files. `format.py` has the entry point."""
