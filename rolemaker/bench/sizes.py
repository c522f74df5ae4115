"""Reading and writing sizes in bytes."""

import re

from rolemaker._util.text import split_list

LARGEST = 1 << 30
_MOST_IN_RANGE = 1000


def parse(text: str) -> list[int]:
    """Sizes and ranges, such as ``100,4K:1M:x4,2M:8M:+2M``. Raises ValueError."""
    items = split_list(text) or [""]
    return [size for item in items for size in (_range(item) if ":" in item else [_size(item)])]


def name(size: float) -> str:
    """``8 B``, ``64 KiB``, ``1.5 MiB``."""
    power = sum(size >= 1 << bits for bits in (10, 20, 30))
    return f"{size / 1024**power:.4g} {('B', 'KiB', 'MiB', 'GiB')[power]}"


def _size(text: str) -> int:
    match = re.fullmatch(r"(\d{1,12}) ?([kmg]?)(?:i?b)?", text.strip().lower())
    size = int(match[1]) << 10 * " kmg".index(match[2] or " ") if match else 0
    if not 0 < size <= LARGEST:
        raise ValueError(f"{text!r} is not a size from 1 to 1G, such as 64K")
    return size


def _range(text: str) -> list[int]:
    match = re.fullmatch(r"([^:]+):([^:]+)(?:: *(?:x(\d{1,9}\.?\d*)|\+([^:]+)))?", text, re.I)
    if not match:
        raise ValueError(f"{text!r} is not a range, such as 8:64M:x2 or 1M:8M:+1M")
    size, last = float(_size(match[1])), _size(match[2])
    factor, step = (1.0, _size(match[4])) if match[4] else (float(match[3] or 2), 0)
    if size > last or (factor <= 1 and not step):
        raise ValueError(f"{text!r} does not rise; put the smaller size first, and a factor over 1")
    sizes: list[int] = []
    while round(size) <= last:
        if len(sizes) == _MOST_IN_RANGE:
            raise ValueError(f"{text!r} has over {_MOST_IN_RANGE} sizes; take larger steps")
        sizes.append(round(size))
        size = size * factor + step
    return list(dict.fromkeys(sizes))
