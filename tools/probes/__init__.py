"""Programs that run in a server's own environment, and list the keys of its models."""
