"""Joins the plans of a pipeline's stages, each of which has only its own layers."""

from collections.abc import Sequence

from msgspec.structs import replace

from hybridkv.probe.cache_plan.records import CachePlan, ConnectorInfo, Group, Page


def joined_stages(stages: Sequence[CachePlan]) -> CachePlan:
    return replace(
        stages[0],
        block_bytes=sum(stage.block_bytes for stage in stages),
        groups=tuple(map(_joined_group, zip(*(stage.groups for stage in stages), strict=True))),
        overlays=tuple(overlay for stage in stages for overlay in stage.overlays),
        borrowed={layer: owner for stage in stages for layer, owner in stage.borrowed.items()},
        connector=_joined_connector([stage.connector for stage in stages if stage.connector]),
        draft_layers=tuple(layer for stage in stages for layer in stage.draft_layers),
        stages=tuple(own for stage in stages for own in stage.stages),
    )


def _joined_group(stages: Sequence[Group]) -> Group:
    alike: dict[Page, tuple[str, ...]] = {}
    for page in (page for group in stages for page in group.pages):
        shape = replace(page, layers=())
        alike[shape] = alike.get(shape, ()) + page.layers
    return replace(
        max(stages, key=lambda group: group.page_bytes),
        layers=tuple(layer for group in stages for layer in group.layers),
        pages=tuple(replace(shape, layers=layers) for shape, layers in alike.items()),
    )


def _joined_connector(stages: Sequence[ConnectorInfo]) -> ConnectorInfo | None:
    """One stage's refusal stops the whole engine."""
    if not stages:
        return None
    facts = {name: value for stage in stages for name, value in stage.must_match.items()}
    return next((it for it in stages if it.refusal), replace(stages[0], must_match=facts))
