"""A number by which processes tell whether they hold the same value."""

_PRIME = 0x6A09E667F3BCC91D


def digest(value: object) -> int:
    """A 63-bit hash of a value's repr.

    It has to catch mistakes, not attacks. So a remainder is enough, and saves importing hashlib.
    """
    return int.from_bytes(ascii(value).encode(), "big") % _PRIME
