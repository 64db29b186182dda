"""Noto Sans, for labels in Latin, Greek, Cyrillic, Chinese, Japanese and Korean script."""

from functools import cache
from pathlib import Path
from unicodedata import east_asian_width

import fontpkg_noto_sans
import noto_cjk_sans_jp_regular
from PIL.ImageFont import FreeTypeFont

SANS = Path(fontpkg_noto_sans.ROOT, "files", "NotoSans[wdth,wght].ttf")
CJK = Path(str(noto_cjk_sans_jp_regular.FONT_PATH))

_load = cache(FreeTypeFont)


def font(size: int, text: str = "") -> FreeTypeFont:
    """The font that has the letters of `text`. Pass it whenever it holds a label or a file name."""
    east_asian = any(east_asian_width(letter) in ("W", "F", "H") for letter in text)
    return _load(CJK if east_asian else SANS, size)
