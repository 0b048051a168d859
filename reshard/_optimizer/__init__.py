"""Optimizer state in one form for all frameworks: slots, masters, groups and steps."""
