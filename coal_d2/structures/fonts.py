"""Selection of a font that has the glyphs of a text. OpenCV's built-in font lacks Chinese and most other scripts."""

from collections.abc import Iterator
from functools import cache, lru_cache

import noto_cjk_sans_otc


@lru_cache(maxsize=1024)
def find_font_file(characters: frozenset[str]) -> str:
    """Return the first font file that has all of `characters`, or else the one that has most of them."""
    best_path = ""
    best_count = -1
    for path in _iterate_font_files():
        glyph_count = _count_glyphs(path, characters)
        if glyph_count == len(characters):
            return path
        if glyph_count > best_count:
            best_path = path
            best_count = glyph_count
    return best_path


def _iterate_font_files() -> Iterator[str]:
    """Yield the two fonts that are installed with this package, and then those of the operating system."""
    from matplotlib.font_manager import findfont  # slow to import

    yield str(findfont("DejaVu Sans"))
    yield str(noto_cjk_sans_otc.FONT_PATH)
    yield from _list_system_fonts()


@cache
def _list_system_fonts() -> list[str]:
    from matplotlib.font_manager import findSystemFonts

    return sorted(findSystemFonts(), key=lambda path: ("regular" not in path.lower(), path))


def _count_glyphs(path: str, characters: frozenset[str]) -> int:
    from matplotlib.ft2font import FT2Font

    try:
        font = FT2Font(path)
    except (OSError, RuntimeError):  # a bitmap font, or a damaged file
        return 0
    return sum(font.get_char_index(ord(character)) != 0 for character in characters)
