"""Integer helpers that serve host code, CPU loops and GPU kernels alike."""


def ceil_div(count: int, size: int) -> int:
    """How many pieces of `size` it takes to hold `count` items. Neither may be negative."""
    return (count + size - 1) // size


def round_up(count: int, multiple: int) -> int:
    return ceil_div(count, multiple) * multiple
