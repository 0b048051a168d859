"""Copies and casts between buffers."""
