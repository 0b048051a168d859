"""Text from a checkpoint, made safe for a terminal."""


def escaped(text: str) -> str:
    """Control codes and other unprintable characters, but for line breaks, as backslash escapes."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() or c == "\n" else ascii(c)[1:-1] for c in text)
