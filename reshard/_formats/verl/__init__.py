"""verl's rank files, and other folders of per-rank FSDP state dicts."""
