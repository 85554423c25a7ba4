"""Numbers and times as people read them."""

import math
from typing import Any


def number(value: Any) -> str:
    if isinstance(value, bool) or not isinstance(value, int | float):
        return str(value)
    if 1e7 <= abs(value) < 1e15:
        scaled, prefix = with_prefix(value)
        return f"{scaled:.4g} {prefix}"
    if isinstance(value, int):
        return f"{value:,}" if abs(value) < 1e15 else str(value)
    return f"{value:,.0f}" if 1000 <= abs(value) < 1e7 else f"{value:.4g}"


def with_prefix(value: float) -> tuple[float, str]:
    """2.5e6 gives (2.5, "M")."""
    power = min(int(math.log10(abs(value)) // 3), 4) if 1 <= abs(value) < math.inf else 0
    return value / 1000**power, ("", "k", "M", "G", "T")[power]


def duration(seconds: float) -> str:
    minutes, whole_seconds = divmod(int(seconds), 60)
    if not minutes:
        return f"{seconds:.1f} s"
    return f"{minutes} min {whole_seconds} s" if minutes < 60 else f"{minutes // 60} h {minutes % 60} min"


def printable(text: str) -> str:
    """Text that cannot move a terminal's cursor or fail to encode. Newlines and tabs stay."""
    return "".join(each if each.isprintable() or each in "\n\t" else "\ufffd" for each in text)
