"""Shows a layout report: groups, pages to scale, overlays, and what prompts move."""

import textwrap
from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Any

from rich.text import Text

from hybridkv.probe.cache_plan.records import CachePlan, Page
from hybridkv_checks import Report
from hybridkv_checks.report.writers import page_shapes
from hybridkv_checks.report.writers.text import short_names
from hybridkv_checks.wording import counted, listed
from hybridkv_cli.console import stdout
from hybridkv_cli.page_bars import PADDING, letter, page_rows

_NARROWEST, _WIDEST = 40, 120
_MOST_OVERLAYS = 12
_COLOURS = {"k": "cyan", "v": "blue", "s": "green", "?": "magenta", PADDING: "dim"}

Line = str | Text


def draw_layout(report: Report) -> None:
    for line in layout_lines(report, stdout.width):
        stdout.print(line)


def layout_lines(report: Report, width: int) -> Iterator[Line]:
    if "engines" not in report.evidence:
        return
    width = min(max(width, _NARROWEST), _WIDEST)
    titled = page_shapes.titled_plans(report.evidence)
    largest = page_shapes.largest_page(titled)
    for title, plan in titled.items():
        yield _heading(f"{title}: {plan.architecture} at TP {plan.tp}")
        yield from _wrapped(_setting(plan), width)
        if plan.groups:
            yield from _groups(plan, width)
            yield from _stages(plan, width)
            yield from _pages(plan, largest, width)
            yield from _overlays(plan, width)
    yield from _prompts(report.evidence["prompts"], width)
    if transfer := report.evidence["transfer"]:
        yield _heading(
            f"Transfer with the {transfer['connector']} connector: {transfer['outcome']}"
        )
        for sentence in (*transfer["reasons"], *transfer["how"]):
            yield from _wrapped(sentence, width, "    ")


def _setting(plan: CachePlan) -> str:
    platform = "the CPU" if plan.platform == "cpu" else plan.platform.upper()
    if plan.compute_capability:
        platform += f" at compute capability {plan.compute_capability}"
    backends = listed(plan.attention_backends) or "none"
    order = f"Memory order {plan.memory_order}"
    if any(group.kind == "recurrent" for group in plan.groups):
        order += f", conv order {plan.conv_order}"
    pool = "Free memory decides how many there are."
    if plan.num_blocks is not None:
        pool = f"The pool has {plan.num_blocks:,}."
    size = f"{plan.block_bytes:,} bytes on each rank"
    if plan.stages:
        size = "its bytes on every stage"
    return (
        f"Attention backend {backends}, on {platform}, vLLM {plan.vllm}. "
        f"{order}, prefix caching {'on' if plan.prefix_caching else 'off'}. "
        f"A block takes {size}. {pool}"
    )


def _groups(plan: CachePlan, width: int) -> Iterator[Line]:
    yield _heading("Groups, with blocks in tokens and one layer's page in bytes")
    header = ("group", "holds", "layers", "block", "kernel block", "page", "padding")
    rows = [
        (
            str(index),
            page_shapes.holds(group),
            len(group.layers),
            *(group.block_size, group.kernel_block_size, group.page_bytes, group.padding_bytes),
        )
        for index, group in enumerate(plan.groups)
    ]
    yield from _table(header, rows)
    yield ""
    for index, group in enumerate(plan.groups):
        yield from _wrapped(f"{index}  {short_names(group.layers)}", width, "     ")
    if plan.draft_layers:
        yield from _wrapped(f"Of the draft model: {short_names(plan.draft_layers)}", width, "     ")
    if scratch := max((group.scratch_blocks for group in plan.groups), default=0):
        blocks = counted(scratch, "scratch block")
        yield from _wrapped(f"For drafts, a request holds {blocks} in each state group.", width)


def _stages(plan: CachePlan, width: int) -> Iterator[Line]:
    if plan.stages:
        yield _heading("Pipeline stages, with what a block takes on each of their ranks")
    for index, stage in enumerate(plan.stages):
        layers = short_names(stage.layers) or "no layer with state"
        yield from _wrapped(f"{index}  {stage.block_bytes:,} bytes: {layers}", width, "     ")


def _pages(plan: CachePlan, largest: int, width: int) -> Iterator[Line]:
    columns = width - 4
    scale = largest / columns
    yield _heading(f"Pages to scale, at {scale:,.0f} bytes to a column")
    for number, (page, groups) in enumerate(page_shapes.distinct_pages(plan).items()):
        row, enlarged = page_rows(page, scale, columns)
        if number:
            yield ""
        noun = "groups" if len(groups) > 1 else "group"
        yield from _wrapped(f"{page.family}, in {noun} {listed(groups)}", width)
        yield _bar(row)
        if enlarged:
            yield "  c, the conv state, enlarged:"
            yield _bar(enlarged)
        yield from _parts(page, width)


def _parts(page: Page, width: int) -> Iterator[Line]:
    rows: list[Sequence[str | int]] = [
        (
            f"{letter(page, part)} {part.name}",
            f"({', '.join(map(str, part.shape))})",
            part.dtype,
            part.offset,
            part.bytes,
        )
        for part in page.parts
    ]
    used = page.page_bytes - page.padding_bytes
    if page.padding_bytes:
        share = f"{page.padding_bytes / used:.2%} on top"
        rows.append((f"{PADDING} padding", share, "", used, page.padding_bytes))
    yield from _table(("  part", "shape", "dtype", "offset", "bytes"), rows)
    if page.opaque:
        yield from _wrapped(f"Opaque: {page.opaque}.", width)
        return
    notes = []
    for axes, parts in groupby(page.parts, lambda part: part.axes):
        notes.append(f"{listed(part.name for part in parts)}: ({', '.join(axes)}).")
    first, *others = page.parts
    if others and others[0].offset < first.bytes and "token" in first.axes:
        notes.append("They alternate within each token.")
    if used > (live := sum(part.live_bytes for part in page.parts)):
        notes.append(f"{used - live:,} bytes are taps for draft tokens.")
    yield from _wrapped(" ".join(notes), width)


def _overlays(plan: CachePlan, width: int) -> Iterator[Line]:
    yield _heading("Layers on the same bytes, which one group owns at a time")
    for layers in plan.overlays[:_MOST_OVERLAYS]:
        yield from _wrapped(short_names(layers), width, "    ")
    if len(plan.overlays) > _MOST_OVERLAYS:
        yield f"  and {counted(len(plan.overlays) - _MOST_OVERLAYS, 'more set')}, in report.json"
    if not plan.overlays:
        yield "  none"
    for target in dict.fromkeys(plan.borrowed.values()):
        readers = [layer for layer, lender in plan.borrowed.items() if lender == target]
        yield from _wrapped(f"{short_names(readers)} read the K/V of {target}", width, "    ")


def _prompts(prompts: list[dict[str, Any]], width: int) -> Iterator[Line]:
    yield _heading("Live bytes that a prompt moves, over all of D's ranks")
    columns = {"attention_bytes": "attention", "window_bytes": "window", "state_bytes": "state"}
    columns = {key: name for key, name in columns.items() if any(row[key] for row in prompts)}
    rows = [
        (row["tokens"], *sizes, sum(sizes), _size(sum(sizes)))
        for row in prompts
        for sizes in [[row[key] for key in columns]]
    ]
    yield from _table(("tokens", *columns.values(), "total", ""), rows)
    if any(row["bytes"] is None for row in prompts):
        yield from _wrapped("More moves: some groups keep blocks by rules of their own.", width)


def _size(count: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB"):
        if count < 1024 or unit == "GiB":
            break
        count /= 1024
    return "" if unit == "B" else f"{count:,.1f} {unit}"


def _heading(text: str) -> Text:
    return Text(f"\n{text}", style="bold")


def _bar(row: str) -> Text:
    letters = ((each, _COLOURS.get(each, "yellow")) for each in row)
    return Text.assemble("  [", *letters, "]")


def _wrapped(text: str, width: int, hanging: str = "  ") -> list[str]:
    return textwrap.wrap(
        text, width, initial_indent="  ", subsequent_indent=hanging, break_on_hyphens=False
    )


def _table(header: Sequence[str], rows: Sequence[Sequence[str | int]]) -> Iterator[Line]:
    """Lays out a table, with numbers aligned to the right."""
    cells = [header, *([f"{c:,}" if isinstance(c, int) else c for c in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    sides = [">" if isinstance(cell, int) else "<" for cell in (rows[0] if rows else header)]
    for number, row in enumerate(cells):
        padded = (f"{c:{side}{size}}" for c, side, size in zip(row, sides, widths, strict=True))
        yield Text(f"  {'  '.join(padded)}".rstrip(), style="" if number else "dim")
