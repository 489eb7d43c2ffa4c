"""Draws a page as a row of letters, in which each column stands for the same number of bytes."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import cycle, islice

from hybridkv.probe.cache_plan.records import Page, PagePart
from hybridkv_checks.report.writers import page_shapes
from hybridkv_checks.report.writers.page_shapes import Stretch

PADDING = "."
_OPAQUE = "?"
_CONV = "c"
# Below this width, the conv state is one letter in its page, and gets a row of its own.
_LEGIBLE_COLUMNS = 18


@dataclass(frozen=True)
class _Letters:
    """Covers bytes `[start, stop)`. Several letters mean that their parts alternate there."""

    letters: str
    start: int
    stop: int


def letter(page: Page, part: PagePart) -> str:
    return _OPAQUE if page.opaque else part.name.removeprefix("conv.")[0]


def page_rows(page: Page, scale: float, width: int) -> tuple[str, str | None]:
    """Draws the page at `scale` bytes to a column, and a small conv state again at `width`."""
    stretches = _lettered(page, page_shapes.stretches(page.parts))
    conv = _lettered(page, page_shapes.conv_stretches(page))
    enlarged = None
    if conv and conv[-1].stop / scale < _LEGIBLE_COLUMNS:
        end = conv[-1].stop
        stretches = [_Letters(_CONV, 0, end), *stretches[len(conv) :]]
        enlarged = _row(conv, end / width)
    if page.padding_bytes:
        used = page.page_bytes - page.padding_bytes
        stretches.append(_Letters(PADDING, used, page.page_bytes))
    return _row(stretches, scale), enlarged


def _lettered(page: Page, found: Sequence[Stretch]) -> list[_Letters]:
    return [
        _Letters("".join(letter(page, part) for part in each.parts), each.start, each.stop)
        for each in found
    ]


def _row(stretches: Sequence[_Letters], scale: float) -> str:
    """Nothing vanishes: a stretch under one column takes that column from the widest."""
    widths = [round(each.stop / scale) - round(each.start / scale) for each in stretches]
    for index, width in enumerate(widths):
        if not width:
            widest = widths.index(max(widths))
            if widths[widest] > 1:
                widths[widest] -= 1
            widths[index] = 1
    return "".join(
        "".join(islice(cycle(each.letters), width))
        for each, width in zip(stretches, widths, strict=True)
    )
