"""Which ranks hold which part of each tensor."""
