"""Text from untrusted files: decoding it, and making it safe for a terminal."""

import json


def decode(content: bytes) -> str:
    """Decode UTF-8, UTF-16 or UTF-32, with or without a byte-order mark.

    Other bytes become replacement characters, so a comment may be in any encoding.
    """
    return content.decode(json.detect_encoding(content), "replace")


def escaped(line: str) -> str:
    """Write line breaks, control codes and other unprintable characters as backslash escapes."""
    if line.isprintable():
        return line
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in line)
