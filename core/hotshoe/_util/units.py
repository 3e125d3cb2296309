"""Sizes, written for people to read."""


def format_bytes(size: float) -> str:
    for unit, scale in (("GiB", 1 << 30), ("MiB", 1 << 20), ("KiB", 1 << 10)):
        if abs(size) >= scale:
            return f"{size / scale:.2f} {unit}"
    return f"{size:.0f} bytes"


def format_size(size: int) -> str:
    """Write a count exactly, with a suffix if one fits, as a flag would take it: 65536 is 64K."""
    for suffix, scale in (("G", 1 << 30), ("M", 1 << 20), ("K", 1 << 10)):
        if size % scale == 0:
            return f"{size // scale}{suffix}"
    return str(size)
