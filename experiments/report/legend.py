"""Put a legend below a plot, inside its figure. Names stay literal text, in any script that has a font."""

import math
from collections.abc import Sequence
from functools import cache

from matplotlib import font_manager
from matplotlib.artist import Artist
from matplotlib.figure import Figure
from matplotlib.textpath import text_to_path

from icfg.experiments.report.blocks import printable
from icfg.runtime.errors import warn

FONT = "DejaVu Sans"  # matplotlib ships it, so it is the same on every machine.
# These sizes are in points.
FONT_SIZE = 7
HANDLE = 2.4 * FONT_SIZE  # This is the line before a name, with the space after it.
GAP = 1.2 * FONT_SIZE


def add_legend(figure: Figure, entries: Sequence[tuple[str, Artist]]) -> None:
    """Add the legend in as many columns as fit. The figure grows by its height, so that it hides no curve."""
    names = [drawable(name) for name, _ in entries]
    font = font_manager.FontProperties(family=families_for("".join(names)), size=FONT_SIZE)
    room = figure.get_figwidth() * 72 - GAP
    wrapped = [_wrapped(name, font, room - HANDLE) for name in names]
    widest = max(_width(line, font) for lines in wrapped for line in lines)
    rows = math.ceil(len(entries) / max(1, (room + GAP) // (HANDLE + widest + GAP)))
    legend = figure.legend(
        [handle for _, handle in entries],
        ["name"] * len(entries),  # matplotlib would drop a label that starts with an underscore.
        loc="outside lower center",
        ncols=math.ceil(len(entries) / rows),
        prop=font,
        frameon=False,
        borderpad=0,
        borderaxespad=0.3,
        labelspacing=0.3,
        handlelength=1.9,
        handletextpad=0.5,
        columnspacing=GAP / FONT_SIZE,
    )
    for text, lines in zip(legend.get_texts(), wrapped, strict=True):
        text.set(text="\n".join(lines), parse_math=False)
    figure.set_figheight(figure.get_figheight() + legend.get_window_extent().height / figure.dpi)


def drawable(text: str) -> str:
    """Replace each character that no font has by its escape sequence, so that two names never look the same."""
    return "".join(each if _family_with(each) else each.encode("unicode_escape").decode() for each in printable(text))


def families_for(text: str) -> list[str]:
    """Return the font families that together have all the characters of a drawable text."""
    return list(dict.fromkeys([FONT, *filter(None, map(_family_with, text))]))


@cache
def _family_with(character: str) -> str | None:
    """Return the first regular TrueType font that has the character. The Last Resort font has only boxes."""
    installed = {
        font.name
        for font in font_manager.fontManager.ttflist
        if font.fname.lower().endswith((".ttf", ".ttc"))
        and (font.style, font.weight) == ("normal", 400)
        and not font.name.startswith("Last Resort")
    }
    for family in (FONT, *sorted(installed)):
        try:
            font = font_manager.get_font(font_manager.findfont(font_manager.FontProperties(family=[family])))
        except (OSError, RuntimeError):  # FreeType cannot open every font.
            continue
        if font.get_char_index(ord(character)):
            return family
    warn(f"no installed TrueType font has the character {character}, so the plots show its escape sequence")
    return None


def _width(text: str, font: font_manager.FontProperties) -> float:
    return text_to_path.get_text_width_height_descent(text, font, ismath=False)[0]


def _wrapped(name: str, font: font_manager.FontProperties, room: float) -> list[str]:
    """Break a name into lines that fit, after a space, a comma or a slash if there is one."""
    lines = []
    while (width := _width(name, font)) > room:
        end = int(len(name) * room / width)
        while end > 1 and _width(name[:end], font) > room:
            end -= 1
        end = max(name.rfind(mark, end // 2, end) for mark in " ,/") + 1 or max(1, end)
        lines.append(name[:end])
        name = name[end:]
    return [*lines, name]
