"""Runs thousands of small jobs, and compares what they write and print with a record."""

import tempfile
from pathlib import Path

HERE = Path(__file__).parent
CACHE = Path(tempfile.gettempdir()) / "reshard-recorded"
"""Built inputs and the details behind each hash: keyed by content, so checkouts share them."""
