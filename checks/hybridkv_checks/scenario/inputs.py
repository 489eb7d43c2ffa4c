"""Finds what engines take beside tokens: LoRA adapters and images."""

import secrets
from collections.abc import Sequence
from dataclasses import replace

from hybridkv.client.engine import EngineClient, RequestFailed
from hybridkv.client.images import Image, ImageForm
from hybridkv.client.probe import ProbeClient
from hybridkv_checks.report.records import Finding
from hybridkv_checks.scenario.records import Edges
from hybridkv_checks.wording import listed

# Each adapter that a check names pushes another out of a running engine's memory.
_MOST_ADAPTERS = 8
_SIZES = ((224, 192), (512, 512))


def with_adapters(edges: Edges, engines: Sequence[EngineClient], remarks: list[Finding]) -> Edges:
    """Adds the adapters that all of the engines serve, and a remark on any that is left out."""
    served = [engine.adapters() for engine in engines]
    named = list(dict.fromkeys(name for names in served for name in names))
    common = [name for name in named if all(name in names for names in served)]
    if partial := [name for name in named if name not in common]:
        _note(remarks, f"Only one of the engines serves these adapters: {listed(partial)}.")
    if len(common) > _MOST_ADAPTERS:
        _note(remarks, f"Only the first {_MOST_ADAPTERS} of {len(common):,} adapters were tried.")
    return replace(edges, adapters=tuple(common[:_MOST_ADAPTERS]))


def with_images(
    edges: Edges, probes: Sequence[ProbeClient], remarks: list[Finding], *, is_attached: bool
) -> Edges:
    """Adds the images that all of the engines take alike, or a remark on why there are none."""
    supports = [probe.facts.images for probe in probes]
    if not all(supports):
        if any(supports):
            _note(remarks, "Only one of the engines takes images, so none was sent.")
        return edges
    known = [support for support in supports if support]
    engines = list({probe.engine.name: probe.engine for probe in probes}.values())
    marker = tuple(engines[0].tokenize(known[0].marker, add_special_tokens=False))
    forms: dict[int, ImageForm] = {}
    for width, height in _SIZES:
        try:
            form = _expanded(ImageForm(width=width, height=height, marker=marker), engines, edges)
            forms.setdefault(len(form.tokens), form)
        except _NotTaken as reason:
            _note(remarks, f"No image of {width} by {height} pixels was tried. {reason}")
    if not forms:
        return edges
    small = forms[min(forms)]
    # No chat leaves an image unclosed, and a running engine is not to meet its first one here.
    unclosed = None if is_attached or any(one.is_whole for one in known) else small.unclosed()
    try:
        if unclosed and _expanded(unclosed, engines, edges) != unclosed:
            unclosed = None
    except _NotTaken:
        unclosed = None
    return replace(
        edges,
        images=tuple(forms[length] for length in sorted(forms)),
        unclosed_image=unclosed,
        most_images=min(support.per_prompt for support in known),
    )


class _NotTaken(Exception):
    pass


def _expanded(form: ImageForm, engines: Sequence[EngineClient], edges: Edges) -> ImageForm:
    """Sends each engine the marker between two tokens, to see what takes its place."""
    text, found = edges.vocab_size // 2, set()
    for engine in engines:
        image = Image(replace(form, tokens=form.marker), start=1, seed=0)
        try:
            tokens, content = engine.expand([text, *form.marker, text], image, secrets.token_hex(8))
        except RequestFailed as failure:
            if not failure.status or failure.status >= 500:
                raise
            raise _NotTaken(failure.message) from None
        if (tokens[0], tokens[-1]) != (text, text):
            raise _NotTaken(f"The {engine.endpoint.title} changes the tokens around it.")
        content = range(content.start - 1, content.stop - 1)
        found.add(replace(form, tokens=tuple(tokens[1:-1]), content=content))
    if len(found) > 1:
        raise _NotTaken("The engines make different tokens of it, so no state could move.")
    return found.pop()


def _note(remarks: list[Finding], message: str) -> None:
    remarks.append(Finding.of("input-not-tried", message))
