"""Slurm's node lists: ``head,gpu-[08-10,15],r[0-1]b[0-1]``."""

import itertools
import math
import re

from rolemaker.errors import ConfigError

MOST_HOSTS = 100_000

_SPAN = r"[0-9]{1,18}(?:-[0-9]{1,18})?"
_ENTRY = re.compile(rf"(?:[\w.-]|\[{_SPAN}(?:,{_SPAN})*\])+")


def expand(text: str) -> list[str]:
    """The names in order, with padding and repeats kept."""
    hosts: list[str] = []
    for entry in filter(None, re.split(r",(?![^\[]*\])", "".join(text.split()))):
        if not _ENTRY.fullmatch(entry):
            raise ConfigError(f"{entry!r:.80} is not a node list. Write it like 'n[1-4,7]'.")
        parts = re.split(r"\[(.*?)\]", entry)  # text and brackets alternate
        brackets = [[_span(span, entry) for span in part.split(",")] for part in parts[1::2]]
        count = math.prod(sum(len(numbers) for numbers, _ in spans) for spans in brackets)
        if len(hosts) + count > MOST_HOSTS:
            raise ConfigError(f"{text!r:.80} names more than {MOST_HOSTS} nodes. Shorten it.")
        choices = [[part] for part in parts]
        choices[1::2] = [
            [f"{number:0{width}}" for numbers, width in spans for number in numbers]
            for spans in brackets
        ]
        hosts += map("".join, itertools.product(*choices))
    if not hosts:
        raise ConfigError(f"{text!r:.80} names no node. Write it like 'n[1-4,7]'.")
    return hosts


def _span(span: str, entry: str) -> tuple[range, int]:
    first, _, last = span.partition("-")
    numbers = range(int(first), int(last or first) + 1)
    if not numbers:
        raise ConfigError(f"{entry!r:.80} has a range that runs backwards. Write low-high.")
    return numbers, len(first)
