"""Reading values as people type them."""

# "1" and "0" stay numbers, since an option that is read with this table may be a count.
FLAGS = {"true": True, "false": False, "yes": True, "no": False, "1": 1, "0": 0}


def clean(value: str) -> str:
    """Drop what editors and env files leave around a value: spaces, CR, a BOM, quotes."""
    value = value.lstrip("\ufeff").strip()
    if len(value) >= 2 and value[0] == value[-1] and value[0] in "'\"":
        value = value[1:-1].strip()
    return value


def split_list(value: str) -> list[str]:
    """The items of a list separated by commas or line ends, without the empty ones."""
    items = (clean(item) for line in clean(value).splitlines() for item in line.split(","))
    return [item for item in items if item]


def is_count(value: str) -> bool:
    """Whether ``value`` spells a whole number of a sane length."""
    return value.isascii() and value.isdigit() and len(value) < 19
