"""A number by which processes tell whether they hold the same value."""

_PRIME = 0x6A09E667F3BCC91D


def digest(value: object) -> int:
    """63 bits that stand for a value's repr. It tells slips apart, and need not resist attack,
    so a remainder does what hashlib would, without the time that importing it takes."""
    return int.from_bytes(ascii(value).encode(), "big") % _PRIME
