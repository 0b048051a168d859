"""Checkpoint formats. Each says where its bytes lie; the engine moves them."""
