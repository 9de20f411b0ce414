"""Output validation and font selection for matplotlib, which is optional and therefore imported on demand."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from rce_hf.utils.errors import InputError
from rce_hf.utils.extras import require_extra

PLOT_DPI = 150
# matplotlib ships this font.
_DEFAULT_FONT_FAMILY = "DejaVu Sans"


def check_plot_output(path: Path) -> None:
    """Raise an `InputError` unless matplotlib is installed and the image format is supported.

    Args:
        path: The output file, whose suffix selects the format.
    """
    require_extra("plot", "Plotting")
    if path.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise InputError(f"The name of an image file must end in .png, .svg or .pdf, but is {path.name}.")


@contextmanager
def preserve_font_list() -> Iterator[None]:
    """Unregister on exit the fonts that `select_fonts` adds to matplotlib's process-wide font manager."""
    from matplotlib.font_manager import fontManager

    original_fonts = list(fontManager.ttflist)
    try:
        yield
    finally:
        fontManager.ttflist[:] = original_fonts


def select_fonts(texts: Iterable[str]) -> tuple[list[str], set[str]]:
    """Greedily select a small set of installed fonts that can render some texts, and register them with matplotlib.

    Args:
        texts: The texts to render.

    Returns:
        The font families in fallback order, and the printable characters that no installed font has.
    """
    from matplotlib import font_manager
    from matplotlib.ft2font import FT2Font

    families = [_DEFAULT_FONT_FAMILY]
    missing_code_points = {ord(character) for text in texts for character in text if character.isprintable()}
    missing_code_points -= set(FT2Font(font_manager.findfont(_DEFAULT_FONT_FAMILY)).get_charmap())
    code_points_by_family = _register_system_fonts(missing_code_points) if missing_code_points else {}
    while True:
        match_counts = {family: len(points & missing_code_points) for family, points in code_points_by_family.items()}
        if not any(match_counts.values()):
            return families, set(map(chr, missing_code_points))
        best_family = max(match_counts, key=lambda family: match_counts[family])
        families.append(best_family)
        missing_code_points -= code_points_by_family[best_family]


def _register_system_fonts(code_points: set[int]) -> dict[str, set[int]]:
    """Register each scalable font that has some of `code_points`, and return those code points by font family."""
    from matplotlib import font_manager
    from matplotlib.ft2font import FT2Font

    code_points_by_family: dict[str, set[int]] = {}
    # matplotlib's own list is cached, and lacks fonts that were installed later. Sans-serif fonts are preferred.
    for path in sorted(font_manager.findSystemFonts(), key=lambda path: ("Sans" not in path, path)):
        try:
            font = FT2Font(path)
            if font.scalable and (matches := code_points & set(font.get_charmap())):
                font_manager.fontManager.addfont(path)
                code_points_by_family.setdefault(font.family_name, matches)
        except (RuntimeError, OSError):
            continue
    return code_points_by_family
