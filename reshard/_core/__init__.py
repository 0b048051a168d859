"""Geometry, dtypes, the slice graph and descriptions of files. No I/O and no numpy."""
