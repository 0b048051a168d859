"""Inspecting a checkpoint, checking it, and comparing it with another."""
