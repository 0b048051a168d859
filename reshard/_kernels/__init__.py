"""Copies, casts and arithmetic on buffers."""
