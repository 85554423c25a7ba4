"""Numbers, times and errors as people read them."""

import enum
import math
import traceback
import unicodedata

from workbench.lab._storage.record import Continued
from workbench.lab.definition import Labels, Row

_CONTROLS = ("Cc", "Cs", "Zl", "Zp")  # Unicode's categories: controls, surrogates, line and paragraph breaks
_DIRECTION_OVERRIDES = "\u202d\u202e"


def number(value: object) -> str:
    """A measurement to four digits. A whole number keeps all of its own, since it may be a seed or a nonce."""
    if isinstance(value, bool) or not isinstance(value, int | float):
        return str(value)
    if isinstance(value, int):
        return f"{value:,}" if abs(value) < 1e15 else str(value)
    if math.isnan(value):
        return "–"
    if 1e7 <= abs(value) < 1e15:
        scaled, prefix = with_prefix(value)
        return f"{scaled:.4g} {prefix}"
    return f"{value:,.0f}" if 1000 <= abs(value) < 1e7 else f"{value:.4g}"


def setting(value: object) -> str:
    """A parameter's value on one line, with all its digits."""
    if value is None:
        return "auto"
    return " ".join((value.name if isinstance(value, enum.Enum) else str(value)).split())


def continued(history: list[Continued]) -> str:
    """Such as "continued after step 200 (lr 0.1 -> 0.05)"; empty for a run that went on from no other."""
    places = []
    for each in history:
        place = "".join(f"after {name} {number(value)}" for name, value in each.after.items()) or f"from {each.run}"
        changes = [f"{name} {setting(old)} -> {setting(new)}" for name, (old, new) in each.changed.items()] + each.notes
        places.append(f"{place} ({', '.join(changes)})" if changes else place)
    return f"continued {' and '.join(places)}" if places else ""


def counted(count: int, noun: str) -> str:
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"


def labelled(values: Row, labels: Labels) -> list[tuple[str, object]]:
    """Each metric that is meant to be shown, under its label."""
    return [(labels.get(name) or name, value) for name, value in values.items() if labels.get(name, name) is not None]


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
    """`text` with a replacement mark for each character that could move a terminal's cursor or fail to encode.

    Newlines, tabs and the letters of every script stay.

    >>> lab.plots.printable("Привет\\x1b[2J")
    'Привет�[2J'
    """

    def is_control(letter: str) -> bool:
        return (unicodedata.category(letter) in _CONTROLS and letter not in "\n\t") or letter in _DIRECTION_OVERRIDES

    return "".join("\ufffd" if is_control(letter) else letter for letter in text)


def error_line(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}".removesuffix(": ")


def users_traceback(error: BaseException) -> str:
    """The traceback from where the user's code begins."""
    frames = error.__traceback__
    while frames and frames.tb_frame.f_globals.get("__name__", "").startswith(f"{__package__}."):
        frames = frames.tb_next
    return "".join(traceback.format_exception(type(error), error, frames))
