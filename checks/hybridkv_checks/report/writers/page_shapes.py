"""Cuts a cache page into stretches of bytes, for drawing it in a terminal or a browser."""

from collections.abc import Sequence
from typing import NamedTuple

import msgspec
from msgspec.structs import replace

from hybridkv.probe.cache_plan.records import CachePlan, Group, Page, PagePart
from hybridkv_checks.report.evidence import Evidence

_TITLES = {"prefill": "Prefill", "decode": "Decode", "engine": "Engine"}


class Stretch(NamedTuple):
    """A stretch is the bytes `[start, stop)`. Several parts may alternate in it."""

    parts: tuple[PagePart, ...]
    start: int
    stop: int


def stretches(parts: Sequence[PagePart]) -> list[Stretch]:
    if len(parts) > 1 and parts[0].axes[0] == "tap":
        # Each tap has a share of every conv part, and the shares are wide enough to draw.
        taps, conv = parts[0].shape[0], [part for part in parts if part.axes[0] == "tap"]
        shares = [
            replace(part, offset=part.offset + tap * part.strides[0], bytes=part.bytes // taps)
            for tap in range(taps)
            for part in conv
        ]
        parts = [*shares, *parts[len(conv) :]]
    found: list[Stretch] = []
    for part in parts:
        last = found[-1] if found else None
        if last and part.offset < last.stop:
            found[-1] = Stretch((*last.parts, part), last.start, last.stop + part.bytes)
        else:
            start = last.stop if last else 0
            found.append(Stretch((part,), start, start + part.bytes))
    return found


def conv_stretches(page: Page) -> list[Stretch]:
    return stretches([part for part in page.parts if part.name.startswith("conv.")])


def titled_plans(evidence: Evidence) -> dict[str, CachePlan]:
    """Engines with the same plan share a title."""
    plans = msgspec.convert(evidence.get("engines", {}), dict[str, CachePlan])
    if len(plans) == 2 and plans["prefill"] == plans["decode"]:
        return {"Prefill and decode": plans["prefill"]}
    return {_TITLES[role]: plan for role, plan in plans.items()}


def largest_page(plans: dict[str, CachePlan]) -> int:
    return max((page.page_bytes for plan in plans.values() for _, page in plan.pages), default=1)


def distinct_pages(plan: CachePlan) -> dict[Page, list[int]]:
    """Returns each shape of page, with the groups that have it."""
    owners: dict[Page, list[int]] = {}
    for index, group in enumerate(plan.groups):
        for page in group.pages:
            owners.setdefault(replace(page, layers=()), []).append(index)
    return owners


def holds(group: Group) -> str:
    if group.kind == "other":
        return group.manager.removesuffix("Manager")
    if group.kind == "chunked-attention":
        return f"chunk {group.window:,}"
    return f"window {group.window:,}" if group.window else group.pages[0].family
