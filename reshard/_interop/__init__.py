"""Handing tensors to torch, numpy and Paddle."""
