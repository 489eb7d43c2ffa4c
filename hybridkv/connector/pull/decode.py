"""The scheduler's half on D: decide what each request loads, and answer for it until it ends."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from hybridkv.connector.control.executor import logger
from hybridkv.connector.control.lease_client import LeaseClient, LeaseHandle
from hybridkv.connector.control.metadata import LoadOrder, LoadReport, SchedulerMetadata
from hybridkv.connector.control.ticket import check_identity, from_params
from hybridkv.connector.failures import Cause, LoadFailure
from hybridkv.connector.layout.addresses import Group, live_table
from hybridkv.connector.tally import Tally
from hybridkv.connector.weights.labels import check_weights

if TYPE_CHECKING:
    from vllm.v1.core.kv_cache_manager import KVCacheBlocks, KVCacheManager
    from vllm.v1.request import Request


@dataclass
class Decode:
    request: "Request"
    identity: str
    # Where the state to load ends.
    end: int
    hold: LeaseHandle | None = None
    failure: LoadFailure | None = None
    # vLLM's blocks that the load writes to.
    targets: list[Any] = field(default_factory=list)
    reports: list[LoadReport] = field(default_factory=list)

    def end_at(self, num_tokens: int) -> None:
        """P's count of tokens may fall short of ours, but not exceed it."""
        if num_tokens > self.end:
            self.failure = LoadFailure(
                Cause.INCOMPATIBLE,
                f"remote_num_tokens is {num_tokens}, but D must compute all "
                f"after token {self.end} itself",
            )
        elif num_tokens:
            self.end = num_tokens

    @property
    def is_granted(self) -> bool:
        return self.hold is not None and self.hold.granted


@dataclass
class _Quarantine:
    # One entry for each reference taken.
    blocks: list[Any] = field(default_factory=list)
    ranks: int = 0


class DecodeSide:
    def __init__(
        self,
        lease_client: LeaseClient,
        groups: Sequence[Group],
        manager: "KVCacheManager",
        tally: Tally,
        label_of: Callable[["Request"], str],
        *,
        own_tokens: int,
        hit_unit: int,
        recompute: bool,
    ) -> None:
        """`own_tokens` is how many of a prompt's last tokens this engine must compute itself.

        `hit_unit` is the finest step of a prefix hit.
        """
        self.lease_client = lease_client
        self._groups = groups
        self._manager = manager
        self._tally = tally
        self._label_of = label_of
        self._own_tokens = own_tokens
        self._recompute = recompute
        self._hit_unit = hit_unit
        self._hit_block = math.lcm(*(group.block_size for group in groups))
        # A request waits until it has blocks, and then loads or is forgotten. So one that is
        # preempted, or whose load failed, computes its prompt here.
        self.waiting: dict[str, Decode] = {}
        self._loading: dict[str, Decode] = {}
        self.quarantined: dict[str, _Quarantine] = {}
        # A window that lagged behind the hit would not be loaded.
        self._state_completes_hits = (
            manager.enable_caching
            and any(group.recurrent for group in groups)
            and not any(group.forgets for group in groups)
        )
        self._need_common_hit: set[str] = set()
        self._loads: list[LoadOrder] = []
        self._refusals: list[str] = []

    def add(self, request: "Request", identity: str) -> None:
        decode = Decode(request, identity, end=request.num_prompt_tokens - self._own_tokens)
        try:
            # Even a request that will not read takes a hold, as it is the one to release P.
            self._take_hold(request, decode)
            if decode.hold is None:
                return
        except LoadFailure as failure:
            decode.failure = failure.with_traceback(None)
        self._never_offload_cut_blocks(request, decode.end)
        self.waiting[request.request_id] = decode

    def _never_offload_cut_blocks(self, request: "Request", end: int) -> None:
        """An offloader in the same MultiConnector would store a window's first block as whole.

        It reads this parameter when it first sees the request, so it must be listed after us.
        """
        windows = [group for group in self._groups if not group.recurrent]
        if any(group.live_tokens(0, end).start for group in windows):
            request.kv_transfer_params["max_offload_tokens"] = 0

    def _take_hold(self, request: "Request", decode: Decode) -> None:
        if ticket := from_params(request.kv_transfer_params):
            decode.hold = self.lease_client.take(ticket)
            check_identity(ticket.remote_identity, decode.identity)
            decode.end_at(ticket.remote_num_tokens)

    @property
    def accepts_attention_hits(self) -> bool:
        """Whether a prefix hit may be in attention alone, the load bringing the recurrent state."""
        return self._state_completes_hits and not self._need_common_hit

    def tokens_to_load(self, request: "Request", held: int) -> int | None:
        """How many tokens to load, or None if vLLM should ask again in the next step."""
        decode = self.waiting.get(request.request_id)
        if decode is None or request.skip_reading_external_kv:
            return 0
        # Another thread sets `granted`, so it is read once. A push's length arrives with it.
        granted = decode.is_granted
        if granted and decode.hold and decode.failure is None:
            decode.end_at(decode.hold.ticket.remote_num_tokens)
        if self.accepts_attention_hits and self._may_cover(held, decode.end):
            # Such a hit may lack its recurrent state, and vLLM has no load of zero tokens: it
            # would compute the prompt here. Have it look again, for a hit that all groups share.
            self._need_common_hit.add(request.request_id)
            return None
        if held >= decode.end:
            return 0
        if decode.failure is None and decode.hold is not None:
            decode.failure = self._mismatch(decode, decode.hold) or decode.hold.failure
            if not (decode.failure or granted or self.lease_client.expects_grant(decode.hold)):
                return None
        if decode.failure and (
            self._recompute or decode.failure.befalls_healthy_requests(was_granted=granted)
        ):
            return 0
        # To fail a request takes a load, so one that is bound to fail asks for its tokens too.
        return decode.end - held

    def _mismatch(self, decode: Decode, hold: LeaseHandle) -> LoadFailure | None:
        """This is asked at every try, since D's weights can change while the request waits."""
        ticket = hold.ticket
        try:
            # A push has no ticket until D has joined its stream.
            if ticket.remote_lease:
                check_identity(ticket.remote_identity, decode.identity)
                check_weights(ticket.remote_weights, self._label_of(decode.request))
        except LoadFailure as failure:
            return failure.with_traceback(None)
        return None

    def _may_cover(self, held: int, end: int) -> bool:
        """vLLM rounds the hit that it tells us down to a block, though hits can be finer."""
        return held >= end or (end - held < self._hit_block and end % self._hit_unit == 0)

    def allocated(self, request: "Request", blocks: "KVCacheBlocks", num_tokens: int) -> None:
        request_id = request.request_id
        decode = self._stop_waiting(request_id)
        if decode is None:
            return
        if not num_tokens:
            self._conclude(request_id, decode)
            return
        self._loading[request_id] = decode
        if decode.failure or decode.hold is None:
            self._refusals.append(request_id)
            return
        held = decode.end - num_tokens
        for group, row in zip(self._groups, blocks.blocks, strict=True):
            columns = group.live_columns(held, decode.end)
            decode.targets += row[columns.start : columns.stop]
        self._never_cache_cut_blocks(request_id, held, decode.end)
        table = live_table(self._groups, blocks.get_block_ids(), held, decode.end)
        reader = None if decode.is_granted else decode.hold.reader
        self._loads.append(LoadOrder(request_id, decode.hold.ticket, held, table, reader))

    def is_loading(self, request_id: str) -> bool:
        return request_id in self._loading

    def _stop_waiting(self, request_id: str) -> Decode | None:
        self._need_common_hit.discard(request_id)
        return self.waiting.pop(request_id, None)

    def _never_cache_cut_blocks(self, request_id: str, held: int, end: int) -> None:
        """Keep a window's first block out of the prefix cache if the load fills only its end.

        vLLM would cache it as whole, and a later hit a few tokens short of `end` would attend to
        its zeros. A manager caches only the blocks past its count of cached ones.
        """
        managers = self._manager.coordinator.single_type_managers
        for group, manager in zip(self._groups, managers, strict=True):
            whole, cut = divmod(group.live_tokens(held, end).start, group.block_size)
            if cut and not group.recurrent:
                counts = manager.num_cached_block
                counts[request_id] = max(counts.get(request_id, 0), whole + 1)

    def finish(self, request_id: str) -> None:
        """An aborted load is not ended here: its blocks and its hold wait for the workers."""
        if (decode := self._stop_waiting(request_id)) and decode.hold:
            self.lease_client.release(decode.hold)

    def step(self, orders: SchedulerMetadata) -> None:
        orders.loads, self._loads = self._loads, []
        orders.refusals, self._refusals = self._refusals, []

    def update(
        self, reports: Iterable[LoadReport], settled: Iterable[str], finished: Iterable[str]
    ) -> None:
        """Runs before vLLM frees the blocks of the `finished` loads that failed."""
        pool = self._manager.block_pool
        for report in reports:
            decode = self._loading[report.request_id]
            decode.reports.append(report)
            decode.failure = decode.failure or report.failure
            if report.unsettled:
                # The request can now fail, while our reference keeps its blocks from reuse.
                quarantine = self.quarantined.setdefault(report.request_id, _Quarantine())
                pool.touch(decode.targets)
                quarantine.blocks += decode.targets
                quarantine.ranks += 1
        for request_id in settled:
            self.quarantined[request_id].ranks -= 1
            if not self.quarantined[request_id].ranks:
                pool.free_blocks(self.quarantined.pop(request_id).blocks)
        for request_id in finished:
            if request_id in self._loading:
                decode = self._loading.pop(request_id)
                is_void = any(report.is_taken_back for report in decode.reports)
                if decode.failure is None and decode.hold:
                    # D's own weights may have changed during the load.
                    decode.failure = self._mismatch(decode, decode.hold)
                    is_void = decode.failure is not None
                self._conclude(request_id, decode)
                if is_void:
                    self._take_back(decode.request)

    def _take_back(self, request: "Request") -> None:
        """Has a request start afresh, although vLLM has heard that its load is done."""
        if not request.is_finished():
            request.num_computed_tokens = 0
            self._manager.free(request)

    def _conclude(self, request_id: str, decode: Decode) -> None:
        if decode.hold:
            self.lease_client.release(decode.hold)
        if failure := decode.failure:
            self._tally.failed(failure.cause)
            log = logger.info if failure.cause is Cause.LEASE_SPENT else logger.warning
            log("HybridKVConnector refused the state of request %s (%s)", request_id, failure)
        elif decode.reports:
            self._tally.loaded(decode.reports)
