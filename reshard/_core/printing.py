"""Text from a checkpoint, made safe for a terminal."""


def escaped(line: str) -> str:
    """Write line breaks, control codes and other unprintable characters as backslash escapes."""
    if line.isprintable():
        return line
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in line)
