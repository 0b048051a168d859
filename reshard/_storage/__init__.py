"""Every access to files. Paths are plain strings with forward slashes."""
