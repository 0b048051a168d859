"""Megatron-LM's two checkpoint formats: torch_dist, and the legacy rank files."""
