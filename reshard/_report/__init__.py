"""Views of a checkpoint and of a result, for people and as JSON."""
