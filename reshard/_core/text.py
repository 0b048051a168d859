"""The one place where the bytes of a text file become text."""

import json


def decode(content: bytes) -> str:
    """Decode UTF-8, UTF-16 or UTF-32, with or without a byte-order mark.

    Other bytes become replacement characters, so a comment may be in any encoding.
    """
    return content.decode(json.detect_encoding(content), "replace")
