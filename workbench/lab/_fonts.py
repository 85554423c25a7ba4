"""Finding fonts for the letters that Matplotlib's own lacks, such as Chinese, Japanese or Hindi ones."""

import contextlib
import functools
import math
import unicodedata

from matplotlib import font_manager
from matplotlib.figure import Figure
from matplotlib.text import Text

_DEFAULT_FAMILY = "DejaVu Sans"
_CAPITAL_COLUMNS = 1.25  # the capitals and digits of a code are wider than the average letter
# A letter each of Chinese, Japanese and Korean, of the scripts of South and South-East Asia, and of Ethiopic.
_SCRIPT_SAMPLES = "中あ한" + "अঅਅઅଅஅఅಅഅඅཀกကក" + "ሀ"


def cover(figure: Figure) -> None:
    """Add installed fonts to each text that needs them, and write codes for the letters that none has."""
    for text in figure.findobj(Text):
        if not (content := text.get_text()).isascii():
            families = [_family_with(letter) for letter in content if not letter.isascii()]
            text.set_fontfamily(list(dict.fromkeys([*text.get_fontfamily(), *filter(None, families)])))
            text.set_text(with_codes(content))


def with_codes(text: str) -> str:
    """`text` with each letter that no installed font has written as its code."""
    return "".join(letter if letter.isascii() or _family_with(letter) else f"[U+{ord(letter):04X}]" for letter in text)


def columns_of(letter: str) -> int:
    """About how many Latin letters take the room that this one, or its code, is drawn in."""
    if (drawn := with_codes(letter)) != letter:
        return math.ceil(len(drawn) * _CAPITAL_COLUMNS)
    return 2 if unicodedata.east_asian_width(letter) in ("W", "F") else 1


def fallback_families() -> list[str]:
    """Installed families that between them write the most used scripts."""
    return list(dict.fromkeys(filter(None, map(_family_with, _SCRIPT_SAMPLES))))


@functools.cache
def _family_with(letter: str) -> str | None:
    for family, file in _installed():
        with contextlib.suppress(OSError, RuntimeError):  # a font that was removed, or one made of bitmaps
            if font_manager.get_font(file).get_char_index(ord(letter)):
                return family
    return None


@functools.cache
def _installed() -> list[tuple[str, str]]:
    """Each family that Matplotlib lists, with one of its files: its default first, and then those without serifs."""
    manager = font_manager.fontManager
    upright = [font for font in manager.ttflist if font.style == "normal" and font.weight in (400, "normal")]
    # "Last Resort" has a box for every letter.
    files = {font.name: font.fname for font in upright if "lastresort" not in font.name.replace(" ", "").lower()}
    return sorted(files.items(), key=lambda item: (item[0] != _DEFAULT_FAMILY, "Sans" not in item[0], item[0]))
