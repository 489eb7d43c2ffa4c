"""Faulty mechanisms in a worker: of D, or of a P that pushes."""

import contextlib
import copy
import dataclasses
import time
from collections.abc import Callable
from typing import Any

import numpy as np
from msgspec.structs import replace

from hybridkv.connector.connector import HybridKVConnector
from hybridkv.connector.control.metadata import LoadOrder
from hybridkv.connector.layout.addresses import Extent, Ints, Page, Part
from hybridkv.connector.layout.memory import Memory
from hybridkv.connector.layout.plan import Plan, Route, Runs
from hybridkv.connector.pull.digester import Digester
from hybridkv.connector.pull.loader import Loader
from hybridkv.connector.pull.peers import Peer, Peers
from hybridkv.connector.push.writer import Writer
from hybridkv.connector.transport import Transport
from hybridkv.faults.firings import fired
from hybridkv.faults.plugin import Mechanism, breaks, breaks_vllm, is_draft_layer
from hybridkv.faults.transfer import TRANSFER_FAULTS, is_unguarded

# The two page sizes of a case seen in vLLM.
_SHORT_REGION, _LONG_REGION = 19_008, 32_768
_QUEUEING_SECONDS = 0.25
_BLOCKS_PER_BATCH = 24

_queued_zero_fills: dict[str, tuple[Memory, LoadOrder]] = {}


def _skip_the_digest(digest: Mechanism, *args: Any) -> Any:
    return None if is_unguarded() else digest(*args)


for _fault in TRANSFER_FAULTS:
    breaks(Digester, "finish", _fault.name)(_skip_the_digest)


@breaks(Loader, "read", "success-wrong-bytes")
def _flip_a_bit(read: Mechanism, loader: Loader, load: Any, *args: Any) -> None:
    read(loader, load, *args)
    memory, extent = loader._memory, load.extent
    page = memory.map.layers[-1].page
    last = np.array(extent.positions(page, page.parts[-1])[-1:], dtype=np.int64)
    block, slot = memory.indices(*extent.locate(page, page.parts[-1], last))
    memory.views[-1][-1][block, slot, 0, 0] ^= 1
    fired()


def _misplans(fault: str) -> Callable[[Mechanism], Mechanism]:
    """Breaks `Route.plan`. The fault fires where its plan is not the right one."""

    def install(mechanism: Mechanism) -> Mechanism:
        @breaks(Route, "plan", fault)
        def choose(plan: Mechanism, *args: Any) -> Any:
            chosen = mechanism(plan, *args)
            if _reads_of(chosen) != _reads_of(plan(*args)):
                fired()
            return chosen

        return mechanism

    return install


def _reads_of(plan: Plan) -> list[object]:
    runs = [[column.tolist() for column in each] for each in plan._all_runs()]
    return [runs, [(read.share, read.staging) for read in plan.staged_reads]]


def _with_tables(theirs: Extent, change: Callable[[int, Ints], Ints]) -> Extent:
    tables = [
        ids if group.recurrent else change(index, ids)
        for index, (group, ids) in enumerate(zip(theirs.groups, theirs.table, strict=True))
    ]
    return Extent(theirs.groups, [ids.tolist() for ids in tables], theirs.held, theirs.end)


@_misplans("block-list-mispair")
def _cut_the_wrong_end(plan: Mechanism, route: Route, theirs: Extent, ours: Extent) -> Any:
    return plan(route, _with_tables(theirs, lambda _, ids: np.append(ids, ids[-1])[1:]), ours)


@_misplans("wrong-end-after-hit")
def _start_at_the_first_block(plan: Mechanism, route: Route, theirs: Extent, ours: Extent) -> Any:
    def change(group: int, ids: Ints) -> Ints:
        return np.roll(ids, ours.held // theirs.groups[group].block_size)

    return plan(route, _with_tables(theirs, change), ours)


@_misplans("late-block-lost")
def _skip_a_block(plan: Mechanism, route: Route, *extents: Extent) -> Any:
    """The whole block after the lost one is read twice, which changes nothing else."""

    def change(_: int, ids: Ints) -> Ints:
        ids = ids.copy()
        if len(ids) > _BLOCKS_PER_BATCH + 2:
            ids[_BLOCKS_PER_BATCH] = ids[_BLOCKS_PER_BATCH + 1]
        return ids

    return plan(route, *(_with_tables(extent, change) for extent in extents))


@_misplans("block-size-units")
def _use_the_local_block_size(plan: Mechanism, route: Route, theirs: Extent, ours: Extent) -> Any:
    def change(group: int, ids: Ints) -> Ints:
        first_tokens = np.arange(len(ids)) * theirs.groups[group].block_size
        return ids.take(first_tokens // ours.groups[group].block_size, mode="clip")

    return plan(route, _with_tables(theirs, change), ours)


def _misled(route: Route, change: Callable[[Part, Part, Page], Part]) -> Route:
    """The route that D would take if it believed `change(their part, our part, our page)`."""
    sources = []
    for source in route.sources:
        layers = []
        for theirs in source.layers:
            # A layer of another stage of D's pipeline is not read here.
            index = route.target.indices.get(theirs.name)
            ours = theirs if index is None else route.target.layers[index]
            pairs = zip(theirs.page.parts, ours.page.parts, strict=True)
            parts = tuple(change(a, b, ours.page) for a, b in pairs)
            layers.append(replace(theirs, page=replace(theirs.page, parts=parts)))
        sources.append(replace(source, layers=tuple(layers)))
    return Route(sources, route.target, route.rank, route.tp)


@_misplans("layout-mismatch")
def _assume_the_other_order(plan: Mechanism, route: Route, *extents: Extent) -> Any:
    def change(part: Part, *_: Any) -> Part:
        if part.name != "kv" or part.units == 1:
            return part
        if part.position_stride == part.cell:
            return replace(part, unit_stride=part.cell, position_stride=part.units * part.cell)
        return replace(part, unit_stride=part.positions * part.cell, position_stride=part.cell)

    return plan(_misled(route, change), *extents)


@_misplans("tp-reshard")
def _split_conv_evenly(plan: Mechanism, route: Route, *extents: Extent) -> Any:
    def change(theirs: Part, ours: Part, page: Page) -> Part:
        if not ours.name.startswith("conv") or len(route.sources) > 1:
            return theirs
        segments = [part for part in page.parts if part.name.startswith("conv")]
        rank = segments[0].first_unit // segments[0].units
        own, total = sum(s.units for s in segments), sum(s.total_units for s in segments)
        channel = min(rank * own, total - own) + ours.offset // ours.unit_stride
        return replace(theirs, offset=(channel - ours.first_unit) * theirs.unit_stride)

    return plan(_misled(route, change), *extents)


@_misplans("region-alias")
def _take_the_shorter_length(plan: Mechanism, route: Route, *extents: Extent) -> Plan:
    whole = plan(route, *extents)
    direct = {
        rank: runs._replace(size=np.maximum(runs.size * _SHORT_REGION // _LONG_REGION // 4, 1) * 4)
        for rank, runs in whole.direct.items()
    }
    return whole._replace(direct=direct)


@_misplans("draft-layer-skipped")
def _know_only_the_target_model(plan: Mechanism, route: Route, *extents: Extent) -> Any:
    partial = copy.copy(route)
    partial.links = []
    for link in route.links:
        names = [route.target.layers[index].name for index in link.layers]
        if kept := [at for at, name in enumerate(names) if not is_draft_layer(name)]:
            layers = [link.layers[at] for at in kept]
            partial.links.append(
                dataclasses.replace(
                    link, layers=layers, sources=link.sources[kept], targets=link.targets[kept]
                )
            )
    return plan(partial, *extents)


@breaks(Transport, "prepare", "failed-load-mishandled")
def _read_out_of_range(prepare: Mechanism, transport: Transport, remote: Any, runs: Any) -> Any:
    """NIXL refuses an address that P never registered."""
    fired()
    return prepare(transport, remote, runs.shifted(1 << 44, 0))


@breaks(HybridKVConnector, "get_transfer_results", "failed-load-mishandled")
def _lose_the_failure(get_results: Mechanism, *args: Any) -> Any:
    results = get_results(*args)
    if is_unguarded():
        results.failed_recving.clear()
    return results


@breaks(Loader, "start", "reused-block-race")
def _queue_a_zero_fill(start: Mechanism, loader: Loader, order: LoadOrder, *args: Any) -> None:
    _queued_zero_fills[order.request_id] = loader._memory, order
    start(loader, order, *args)


@breaks_vllm("GPUModelRunner.update_requests", "reused-block-race", "decode")
def _run_the_zero_fill_late(update_requests: Mechanism, runner: Any, step: Any) -> None:
    update_requests(runner, step)
    for request in step.scheduled_new_reqs:
        if request.req_id not in _queued_zero_fills:
            continue
        memory, order = _queued_zero_fills.pop(request.req_id)
        for index, layer in enumerate(memory.map.layers):
            group = memory.map.groups[layer.page.group]
            if not group.recurrent:
                fired()
                memory._zero(index, order.blocks[layer.page.group][-1], 0, group.block_size)


@breaks(Loader, "read", "lease-expired-early")
def _wait_in_a_queue(read: Mechanism, *args: Any) -> None:
    """Delays the read as a busy D would, which is the wait that a lease exists to cover."""
    time.sleep(_QUEUEING_SECONDS)
    read(*args)


@breaks(Peers, "release", "stale-peer")
def _lose_the_connection(release: Mechanism, peers: Peers, peer: Peer) -> None:
    release(peers, peer)
    if peer.users == 1 and peers._listed.get(peer.address) is peer:
        for remote in peer.remotes.values():
            with contextlib.suppress(Exception):  # The peer may be gone already.
                peers._transport._agent.invalidateRemoteMD(remote.name)


@breaks(Peers, "forget", "stale-peer")
def _never_shake_hands_again(forget: Mechanism, *args: Any, **kwargs: Any) -> None:
    """D calls this once it has tried to use the connection that is gone."""
    fired()
    if not is_unguarded():
        forget(*args, **kwargs)


@breaks(HybridKVConnector, "bind_connector_metadata", "push-before-final", "prefill")
def _write_ahead_of_the_step(bind: Mechanism, connector: HybridKVConnector, orders: Any) -> None:
    bind(connector, orders)
    if connector._writer and orders.pushes:
        fired()
        connector._writer.advance(orders.pushes, None)
        # The sleep stands for a long forward pass, which the writes overtake.
        time.sleep(_QUEUEING_SECONDS)


@breaks(Writer, "write", "push-write-lost")
def _drop_the_last_run(write: Mechanism, writer: Writer, job: Any, to: Any, runs: Runs) -> None:
    fired()
    if len(runs.size) > 1:
        write(writer, job, to, Runs(*(column[:-1] for column in runs)))
