"""The programs that load what reshard writes, and what each of their releases needs."""
