"""Edits of a checkpoint that need no knowledge of the model."""
